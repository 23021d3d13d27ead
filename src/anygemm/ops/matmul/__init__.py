"""`matmul` and `gemm`: a batch of products, with an epilogue. The other operations build on it."""
