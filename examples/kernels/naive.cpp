// C = A @ B for row-major matrices. The innermost loop runs along rows of B and C, so the compiler can vectorise it.
#include <algorithm>

void naive(int M, int N, int K, const float* A, const float* B, float* C) {
    std::fill_n(C, M * N, 0.0f);
    for (int row = 0; row < M; ++row) {
        for (int k = 0; k < K; ++k) {
            for (int column = 0; column < N; ++column) C[row * N + column] += A[row * K + k] * B[k * N + column];
        }
    }
}
