// C = A @ B for row-major matrices, in three nested loops.
void naive(int M, int N, int K, const float* A, const float* B, float* C) {
    for (int row = 0; row < M; ++row) {
        for (int column = 0; column < N; ++column) {
            float sum = 0;
            for (int k = 0; k < K; ++k) sum += A[row * K + k] * B[k * N + column];
            C[row * N + column] = sum;
        }
    }
}
