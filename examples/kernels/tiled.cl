// C = A @ B for row-major matrices. A workgroup copies square tiles of A and B to local memory, and multiplies those.
// anygemm: --block=TILE,TILE --grid=N/TILE,M/TILE
#define TILE 16

__kernel void tiled(int M, int N, int K, __global const float* A, __global const float* B, __global float* C) {
    __local float a_tile[TILE][TILE], b_tile[TILE][TILE];
    const int x = get_local_id(0), y = get_local_id(1);
    const int column = get_global_id(0), row = get_global_id(1);
    float sum = 0;
    for (int start = 0; start < K; start += TILE) {
        a_tile[y][x] = row < M && start + x < K ? A[row * K + start + x] : 0;
        b_tile[y][x] = column < N && start + y < K ? B[(start + y) * N + column] : 0;
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < TILE; ++k) sum += a_tile[y][k] * b_tile[k][x];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (row < M && column < N) C[row * N + column] = sum;
}
