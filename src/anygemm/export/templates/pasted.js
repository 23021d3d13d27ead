// Evaluates + - * / and brackets on whole numbers and `names`. A quotient is rounded up. Nothing is run as code.
function evaluate(text, names) {
    const tokens = text.match(/\w+|\S/g) ?? [];
    const refuse = () => { throw new Error(`"${text}" is not arithmetic on ${Object.keys(names).join(", ")}`); };
    function factor() {
        const token = tokens.shift() ?? refuse();
        if (token !== "(") return /^\d+$/.test(token) ? Number(token) : Object.hasOwn(names, token) ? names[token] : refuse();
        const value = sum();
        return tokens.shift() === ")" ? value : refuse();
    }
    function product() {
        let value = factor();
        while (["*", "/"].includes(tokens[0])) value = tokens.shift() === "*" ? value * factor() : Math.ceil(value / factor());
        return value;
    }
    function sum() {
        let value = product();
        while (["+", "-"].includes(tokens[0])) value += tokens.shift() === "+" ? product() : -product();
        return value;
    }
    const value = sum();
    return tokens.length || !(value >= 1 && value < 2 ** 32) ? refuse() : value;
}

// Returns the workgroups along each axis: those that the kernel's comment gives, or else enough for a thread per result.
function gridOf(source, code, values) {
    const names = { M: values.m, N: values.n, K: values.k };
    for (const [, name, number] of code.matchAll(/\b(?:const|override)\s+(\w+)[^=;]*=\s*(\d+)[ui]?\s*;/g)) names[name] ??= Number(number);
    const [x = 1, y = 1] = code.match(/@workgroup_size\(([^)]*)\)/)?.[1].replace(/\b(\d+)[ui]\b/g, "$1").split(",") ?? [];
    const grid = source.match(/anygemm:.*--grid[= ]["']?([^"'\n]+?)(?:["']|\s+--|\s*$)/m)?.[1] ?? `N/(${x}),M/(${y})`;
    return grid.split(",").map((entry) => evaluate(entry, names));
}

// Returns a buffer for each of a kernel's bindings, as [group, binding, buffer, its type in a layout].
function bindingsOf(device, code, values, arrays) {
    const unknown = (name) => new Error(`"${name}" cannot be bound. The names that can are A, B, C, M, N, K, alpha, beta, lda, ldb and ldc.`);
    const declaration = /((?:@\w+\s*\([^)]*\)\s*)+)var\s*<\s*(uniform|storage)([^>]*)>\s*(\w+)\s*:\s*([^;]+?)\s*;/g;
    return [...code.matchAll(declaration)].map(([, attributes, space, access, name, type]) => {
        const place = ["group", "binding"].map((word) => Number(attributes.match(RegExp(`@${word}\\s*\\(\\s*(\\d+)`))?.[1]));
        const layout = space === "uniform" ? "uniform" : access.includes("write") ? "storage" : "read-only-storage";
        const matrix = ["a", "b", "out"][["a", "b", "c"].indexOf(name.toLowerCase())];
        if (matrix) return [...place, arrays[matrix], layout];
        const members = code.match(RegExp(`\\bstruct\\s+${type.match(/\w+/)}\\s*\\{([^}]*)`))?.[1] ?? `${name}: ${type}`;
        const fields = [...members.matchAll(/(\w+)\s*:\s*([^,;\s]+)/g)];
        const bytes = new DataView(new ArrayBuffer(Math.ceil(fields.length / 4) * 16));
        fields.forEach(([, field, scalar], index) => {
            const setter = { u32: "setUint32", i32: "setInt32", f32: "setFloat32" }[scalar];
            const isPadding = /^(_|pad)/i.test(field);
            if (!isPadding && !Object.hasOwn(values, field.toLowerCase())) throw unknown(field);
            if (!setter) throw new Error(`"${field}" must be a u32, an i32 or an f32.`);
            bytes[setter](4 * index, isPadding ? 0 : values[field.toLowerCase()], true);
        });
        const usage = GPUBufferUsage.UNIFORM | GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_DST;
        const buffer = device.createBuffer({ size: bytes.byteLength, usage });
        device.queue.writeBuffer(buffer, 0, bytes);
        return [...place, buffer, layout];
    });
}

// Compiles a visitor's kernel, and returns a function that adds it to a compute pass.
async function pastedKernel(device, source, values, arrays) {
    if (!values) throw new Error("A pasted kernel can run only a plain product of row-major float32.");
    const module = device.createShaderModule({ code: source });
    const error = (await module.getCompilationInfo()).messages.find((message) => message.type === "error");
    if (error) throw new Error(`Line ${error.lineNum}: ${error.message}\n${source.split("\n")[error.lineNum - 1]?.trim() ?? ""}`);
    const code = source.replace(/\/\/.*|\/\*[^]*?\*\//g, " ");
    const bindings = bindingsOf(device, code, values, arrays);
    const grid = gridOf(source, code, values);
    const groups = Array.from({ length: Math.max(0, ...bindings.map(([group]) => group)) + 1 }, (_, number) => {
        const members = bindings.filter(([group]) => group === number);
        const layout = device.createBindGroupLayout({
            entries: members.map(([, binding, , type]) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } })),
        });
        const entries = members.map(([, binding, buffer]) => ({ binding, resource: { buffer } }));
        return { layout, group: device.createBindGroup({ layout, entries }) };
    });
    const layout = device.createPipelineLayout({ bindGroupLayouts: groups.map((each) => each.layout) });
    const pipeline = await device.createComputePipelineAsync({ layout, compute: { module } });
    return (pass) => {
        pass.setPipeline(pipeline);
        groups.forEach(({ group }, number) => pass.setBindGroup(number, group));
        pass.dispatchWorkgroups(...grid);
    };
}
