// Gives every WGSL file in a folder to Tint, the compiler of Chrome's WebGPU, which is stricter than wgpu's.
// Usage: node tint.mjs FOLDER, beside a node_modules that holds npm's `webgpu`. It needs no GPU.
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { create } from "webgpu";

const folder = process.argv[2];
const gpu = create(["backend=null"]);
const device = await (await gpu.requestAdapter()).requestDevice();

async function errorsIn(code) {
    device.pushErrorScope("validation");
    device.createShaderModule({ code });
    return (await device.popErrorScope())?.message;
}

const nonUniformBarrier = `@compute @workgroup_size(2)
fn main(@builtin(local_invocation_index) thread: u32) { if (thread == 0) { workgroupBarrier(); } }`;
if (!(await errorsIn(nonUniformBarrier))) throw new Error("Tint accepted a kernel that is known to be invalid");

const names = readdirSync(folder).filter((name) => name.endsWith(".wgsl"));
let refused = 0;
for (const name of names) {
    const errors = await errorsIn(readFileSync(join(folder, name), "utf8"));
    if (errors) {
        refused += 1;
        console.error(`${name}: ${errors}`);
    }
}
console.log(`Tint refused ${refused} of ${names.length} kernels`);
process.exit(refused || !names.length ? 1 : 0);
