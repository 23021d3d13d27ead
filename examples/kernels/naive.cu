// C = alpha * A @ B + beta * C for row-major matrices, with one thread for each element of C.
// anygemm: --block=32,8 --grid=N/32,M/8
__global__ void naive(int M, int N, int K, float alpha, const float* A, const float* B, float beta, float* C) {
    const int column = blockIdx.x * blockDim.x + threadIdx.x, row = blockIdx.y * blockDim.y + threadIdx.y;
    if (row >= M || column >= N) return;
    float sum = 0;
    for (int k = 0; k < K; ++k) sum += A[row * K + k] * B[k * N + column];
    C[row * N + column] = alpha * sum + beta * C[row * N + column];
}
