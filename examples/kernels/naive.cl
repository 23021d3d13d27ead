// C = A @ B for row-major matrices, with one thread for each element of C.
// anygemm: --block=16,16 --grid=N/16,M/16
__kernel void naive(int M, int N, int K, __global const float* A, __global const float* B, __global float* C) {
    const int column = get_global_id(0), row = get_global_id(1);
    if (row >= M || column >= N) return;
    float sum = 0;
    for (int k = 0; k < K; ++k) sum += A[row * K + k] * B[k * N + column];
    C[row * N + column] = sum;
}
