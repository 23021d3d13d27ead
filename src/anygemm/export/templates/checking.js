// Returns a buffer for each array. An input repeats its pattern of bytes, which `data` holds in base 64.
function createArrays(device, sizes, data) {
    const usage = GPUBufferUsage.STORAGE | GPUBufferUsage.COPY_SRC | GPUBufferUsage.COPY_DST;
    return Object.fromEntries(Object.entries(sizes).map(([name, size]) => {
        const buffer = device.createBuffer({ size, usage });
        const bytes = new Uint8Array(size).fill(0xff);
        if (name in data.patterns) {
            const pattern = Uint8Array.from(atob(data.patterns[name]), (character) => character.charCodeAt(0));
            for (let at = 0; at < size; at += pattern.length) bytes.set(pattern.subarray(0, size - at), at);
        }
        device.queue.writeBuffer(buffer, 0, bytes);
        return [name, buffer];
    }));
}

async function download(device, buffer) {
    const staging = device.createBuffer({ size: buffer.size, usage: GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST });
    const encoder = device.createCommandEncoder();
    encoder.copyBufferToBuffer(buffer, 0, staging, 0, buffer.size);
    device.queue.submit([encoder.finish()]);
    await staging.mapAsync(GPUMapMode.READ);
    const bytes = staging.getMappedRange().slice(0);
    staging.destroy();
    return bytes;
}

// Reads one result. JavaScript has no floats narrower than 32 bits, so those are decoded here.
function resultAt(bytes, offset, { getter, floatFormat }) {
    const stored = new DataView(bytes)[getter](offset, true);
    if (!floatFormat) return stored;
    const [exponentBits, fractionBits] = floatFormat;
    const exponent = (stored >> fractionBits) % 2 ** exponentBits;
    const fraction = stored % 2 ** fractionBits / 2 ** fractionBits;
    const size = (fraction + (exponent ? 1 : 0)) * 2 ** ((exponent || 1) + 1 - 2 ** (exponentBits - 1));
    return stored >> (exponentBits + fractionBits) ? -size : size;
}

// Returns what is wrong with a result, or "" if each sample lies within the limits that a 64-bit reference gave for it.
function faultIn(bytes, data) {
    const wrong = data.samples.filter(([offset, lowest, highest]) => {
        const value = resultAt(bytes, offset, data);
        return !(value >= lowest && value <= highest);
    });
    if (!wrong.length) return "";
    const [offset, lowest] = wrong[0];
    const first = `at byte ${offset} there is ${resultAt(bytes, offset, data).toPrecision(6)}, not ${lowest.toPrecision(6)}`;
    return `${wrong.length} of ${data.samples.length} checked values are wrong; ${first}`;
}
