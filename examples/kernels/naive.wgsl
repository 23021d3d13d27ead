// C = A @ B for row-major matrices, with one thread for each element of C.
// anygemm: --grid=N/16,M/16
struct Sizes { M: u32, N: u32, K: u32 }
@group(0) @binding(0) var<uniform> sizes: Sizes;
@group(0) @binding(1) var<storage, read> A: array<f32>;
@group(0) @binding(2) var<storage, read> B: array<f32>;
@group(0) @binding(3) var<storage, read_write> C: array<f32>;

@compute @workgroup_size(16, 16)
fn naive(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = id.y;
    let column = id.x;
    if (row >= sizes.M || column >= sizes.N) { return; }
    var sum = 0.0;
    for (var k = 0u; k < sizes.K; k++) {
        sum += A[row * sizes.K + k] * B[k * sizes.N + column];
    }
    C[row * sizes.N + column] = sum;
}
