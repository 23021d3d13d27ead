const ROUND_SECONDS = 0.05;  // a round is long enough for the page's coarse clock, and for the cost of submitting it
const LONGEST_SECONDS = 2;  // a kernel gets no more rounds once they have taken this long
const PATIENCE_SECONDS = 30;  // how long the page waits for the GPU

const element = (id) => document.getElementById(id);
const figure = (value) => Number(value.toPrecision(3)).toLocaleString("en");
const outcomes = problems.map(() => []);  // for each problem, a kernel and its `seconds` or its `fault`
let gpu = null;  // the device and its name

async function openGpu() {
    const adapter = await navigator.gpu?.requestAdapter({ powerPreference: "high-performance" });
    if (!adapter) return null;
    // The ladder keeps to the default limits, but a pasted kernel may use all that the GPU has.
    const limits = ["InvocationsPerWorkgroup", "WorkgroupSizeX", "WorkgroupSizeY", "WorkgroupStorageSize"].map((name) => `maxCompute${name}`);
    const device = await adapter.requestDevice({
        requiredLimits: Object.fromEntries(limits.map((name) => [name, adapter.limits[name]])),
        requiredFeatures: ["shader-f16", "subgroups"].filter((name) => adapter.features.has(name)),
    });
    device.lost.then(() => { if (gpu?.device === device) gpu = null; });
    const { vendor, architecture, description, isFallbackAdapter } = adapter.info ?? {};
    return { device, name: description || [vendor, architecture].filter(Boolean).join(" ") || "an unnamed GPU", isFallbackAdapter };
}

// Runs a kernel some number of times, and returns the seconds that each took.
async function timeCalls(device, record, calls) {
    const encoder = device.createCommandEncoder();
    const pass = encoder.beginComputePass();
    for (let call = 0; call < calls; call++) record(pass);
    pass.end();
    const commands = encoder.finish();
    const start = performance.now();
    device.queue.submit([commands]);
    let timer;
    const impatience = new Promise((_, reject) => {
        timer = setTimeout(() => {
            device.destroy();
            reject(new Error(`It did not finish within ${PATIENCE_SECONDS} s. It may loop for ever, or need a smaller problem.`));
        }, 1000 * PATIENCE_SECONDS);
    });
    await Promise.race([device.queue.onSubmittedWorkDone(), impatience]).finally(() => clearTimeout(timer));
    return Math.max(performance.now() - start, 0.01) / 1000 / calls;
}

async function timing(device, record) {
    let calls = 1, seconds = await timeCalls(device, record, calls);
    while (seconds * calls < ROUND_SECONDS && calls < 2 ** 14) {
        calls = Math.min(Math.ceil(1.5 * ROUND_SECONDS / seconds), 16 * calls);
        seconds = await timeCalls(device, record, calls);
    }
    const rounds = [seconds];
    while (rounds.length < 5 && rounds.length * calls * seconds < LONGEST_SECONDS) rounds.push(await timeCalls(device, record, calls));
    const quantile = (share) => rounds.sort((x, y) => x - y)[Math.round(share * (rounds.length - 1))];
    return { seconds: quantile(0.5), spread: (quantile(0.75) - quantile(0.25)) / quantile(0.5) };
}

// Checks a kernel, and times it if it is right. `load` compiles it for some arrays, and returns what records it.
async function measure(problem, load) {
    gpu ??= await openGpu();
    if (!gpu) return { disposition: "failed", fault: "The GPU has stopped answering. Reload the page." };
    const { device } = gpu, arrays = createArrays(device, problem.kernels[0].configurations[0].plan.sizes, problem.data);
    device.pushErrorScope("validation");
    let outcome;
    try {
        // The result starts as a number that is far from any right one. NaN would spoil a kernel that adds beta * C.
        const start = new Float32Array(arrays.out.size / 4).fill(-1e30);
        device.queue.writeBuffer(arrays.out, 0, start);
        const record = await load(device, arrays);
        await timeCalls(device, record, 1);
        const bytes = await download(device, arrays.out);
        const unwritten = problem.values ? new Float32Array(bytes).reduce((count, value) => count + (value === start[0]), 0) : 0;
        const fault = unwritten ? `${unwritten} of the ${start.length} results are never written` : faultIn(bytes, problem.data);
        outcome = fault ? { disposition: "incorrect", fault } : { disposition: "passed", ...await timing(device, record) };
    } catch (error) {
        outcome = { disposition: "failed", fault: error.message };
    }
    const refusal = await device.popErrorScope().catch(() => null);
    for (const buffer of Object.values(arrays)) buffer.destroy();
    if (refusal && outcome.disposition !== "failed") outcome = { disposition: "failed", fault: refusal.message };
    return { ...outcome, deviceName: gpu?.name ?? null };
}

// Draws a bar for each kernel. The visitor's own comes after the last one that is slower.
function draw() {
    const number = element("problem").selectedIndex, flops = problems[number].record.Flops;
    const rows = outcomes[number].filter((row) => !row.isPasted), pasted = outcomes[number].find((row) => row.isPasted);
    if (pasted) {
        rows.splice(rows.findLastIndex((row) => row.seconds > pasted.seconds) + 1, 0, pasted);
    }
    const fastest = Math.min(...rows.map((row) => row.seconds ?? Infinity));
    element("chart").replaceChildren(...rows.map((row) => {
        const add = (tag, className, textContent) => item.appendChild(Object.assign(document.createElement(tag), { className, textContent }));
        const item = document.createElement("li");
        item.className = row.fault ? "wrong" : row.isPasted ? "yours" : row.record.Rung === null ? "ours" : "";
        add("b", "", row.name);
        add("span", "speed", row.fault ? row.disposition : `${figure(flops / row.seconds / 1e9)} GFLOP/s`);
        if (!row.fault) add("div", "bar", "").style.width = `${Math.max(100 * fastest / row.seconds, 0.5)}%`;
        add("small", "", row.fault ?? `${figure(1000 * row.seconds)} ms: ${row.idea}`);
        return item;
    }));
    element("save").disabled = !outcomes.flat().length;
}

async function runLadder(number) {
    const problem = problems[number];
    outcomes[number] = outcomes[number].filter((row) => row.isPasted);
    for (const kernel of problem.kernels) {
        element("status").textContent = `Running ${kernel.name}…`;
        // The chart shows a kernel's fastest configuration. If any configuration is wrong, it shows that one instead.
        const tried = [];
        for (const { plan, record } of kernel.configurations) {
            let product;
            const load = async (device, arrays) => (product = await createProduct(device, plan, sources)).bind(arrays);
            tried.push({ ...kernel, record, ...await measure(problem, load) });
            product?.destroy();
        }
        outcomes[number].push(tried.sort((x, y) => (x.seconds ?? 0) - (y.seconds ?? 0))[0]);
        draw();
    }
}

async function tryPasted(number) {
    const problem = problems[number], source = element("source").value;
    element("verdict").textContent = "Running your kernel…";
    const outcome = await measure(problem, (device, arrays) => pastedKernel(device, source, problem.values, arrays));
    outcomes[number] = outcomes[number].filter((row) => !row.isPasted);
    if (!outcome.fault && !outcomes[number].length) await runLadder(number);
    const rungs = outcomes[number].filter((row) => row.seconds && row.record.Rung !== null);
    const best = outcomes[number].find((row) => row.seconds && row.record.Rung === null);
    outcomes[number].push({ name: "your kernel", idea: "the kernel that you pasted", record: problem.record, isPasted: true, ...outcome });
    element("verdict").className = outcome.fault ? "wrong" : "";
    element("verdict").textContent = outcome.fault
        ?? `It is right, and is faster than ${rungs.filter((row) => row.seconds > outcome.seconds).length} of the ${rungs.length} rungs.`
        + (best ? ` It runs at ${figure(100 * best.seconds / outcome.seconds)}% of the speed of anygemm's kernel.` : "");
    draw();
}

// Saves a line of JSON for each kernel, in the format of anygemm's result files.
function save() {
    const lines = outcomes.flatMap((rows, number) => rows.map(({ record, disposition, fault, seconds, spread, deviceName }) => {
        const speeds = seconds && { Runtime: 1000 * seconds, Spread: spread, GFLOPs: record.Flops / seconds / 1e9, "GB/s": record.Bytes / seconds / 1e9 };
        const outcome = { Problem: number + 1, DeviceName: deviceName, Disposition: disposition, Status: fault ?? "success" };
        return `${JSON.stringify({ ...record, ...outcome, ...speeds })}\n`;
    }));
    const href = URL.createObjectURL(new Blob(lines, { type: "application/jsonl" }));
    Object.assign(document.createElement("a"), { href, download: "results.jsonl" }).click();
}

function showGpu() {
    element("status").textContent = gpu
        ? `Your GPU is ${gpu.name}${gpu.isFallbackAdapter ? ", which is emulated on the CPU" : ""}.`
        : "This browser has no WebGPU, or offers no GPU through it. Try a recent Chrome, Edge, Safari or Firefox, and open the page over HTTPS or as a file.";
}

// Returns a handler that runs `work` on the chosen problem, with the controls disabled meanwhile.
const exclusive = (work) => async () => {
    element("all").disabled = true;
    await work(element("problem").selectedIndex).catch((error) => { element("verdict").textContent = error.message; });
    gpu ??= await openGpu().catch(() => null);
    showGpu();
    element("all").disabled = !gpu;
};

element("problem").append(...problems.map(({ title }) => new Option(title)));
element("problem").onchange = () => { element("verdict").textContent = ""; draw(); };
element("run").onclick = exclusive(runLadder);
element("try").onclick = exclusive(tryPasted);
element("save").onclick = save;
gpu = await openGpu().catch(() => null);
element("problem").selectedIndex = gpu?.isFallbackAdapter ? 0 : Math.floor(problems.length / 2);
showGpu();
element("all").disabled = !gpu;
