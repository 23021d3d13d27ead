// Compiles a plan's kernels, and allocates its scratch buffers.
async function createProduct(device, plan, sources) {
    const allocate = (size, usage) => device.createBuffer({ size, usage: usage | GPUBufferUsage.COPY_DST });
    const scratch = Object.fromEntries(
        Object.entries(plan.scratch).map(([name, size]) => [name, allocate(size, GPUBufferUsage.STORAGE)]),
    );
    // Binding 0 holds a dispatch's parameters, and its ranges of buffers follow.
    const dispatches = await Promise.all(plan.dispatches.map(async (dispatch) => {
        const types = ["uniform", ...dispatch.bindings.map((each) => (each.writable ? "storage" : "read-only-storage"))];
        const layout = device.createBindGroupLayout({
            entries: types.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } })),
        });
        const pipeline = await device.createComputePipelineAsync({
            layout: device.createPipelineLayout({ bindGroupLayouts: [layout] }),
            compute: { module: device.createShaderModule({ code: sources[dispatch.source] }), entryPoint: dispatch.entry },
        });
        const parameters = allocate(Math.ceil(dispatch.parameters.length / 4) * 16, GPUBufferUsage.UNIFORM);
        device.queue.writeBuffer(parameters, 0, new Int32Array(dispatch.parameters));
        return { ...dispatch, layout, pipeline, parameters };
    }));

    function bind(arrays) {
        for (const [name, size] of Object.entries(plan.sizes)) {
            if (!(arrays[name]?.size >= size)) throw new TypeError(`${name} must be a GPUBuffer of ${size} bytes or more`);
            if (name !== "out" && arrays[name] === arrays.out) throw new TypeError(`out must not be the buffer of ${name}`);
        }
        const buffers = { ...arrays, ...scratch };
        const groups = dispatches.map(({ layout, parameters, bindings }) => {
            const ranges = bindings.map(({ buffer, offset, size }) => ({ buffer: buffers[buffer], offset, size }));
            const entries = [{ buffer: parameters }, ...ranges].map((resource, binding) => ({ binding, resource }));
            return device.createBindGroup({ layout, entries });
        });
        return (pass) => dispatches.forEach(({ pipeline, grid }, index) => {
            pass.setPipeline(pipeline);
            pass.setBindGroup(0, groups[index]);
            pass.dispatchWorkgroups(...grid);
        });
    }

    function run(arrays) {
        const record = bind(arrays);
        const encoder = device.createCommandEncoder();
        const pass = encoder.beginComputePass();
        record(pass);
        pass.end();
        device.queue.submit([encoder.finish()]);
    }

    function destroy() {
        for (const buffer of [...Object.values(scratch), ...dispatches.map((each) => each.parameters)]) buffer.destroy();
    }

    return { bind, run, destroy };
}
