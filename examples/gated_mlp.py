"""A gated MLP, as in Llama, in three launches: the activation and the gating ride on the second product's store."""

import numpy as np

import anygemm as ag


def gated_mlp(x, gate_weight, up_weight, down_weight):
    """Takes NumPy, PyTorch, CuPy or JAX arrays, on any device."""
    up = ag.matmul(x, up_weight)
    hidden = ag.gemm(x, gate_weight, epilogue=lambda gate, up: gate / (1 + np.exp(-gate)) * up, operands=(up,))
    return ag.matmul(hidden, down_weight)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    shapes = (64, 256), (256, 688), (256, 688), (688, 256)
    x, gate_weight, up_weight, down_weight = (random.standard_normal(shape, np.float32) / 8 for shape in shapes)

    gate = x @ gate_weight
    expected = (gate / (1 + np.exp(-gate)) * (x @ up_weight)) @ down_weight
    error = np.abs(gated_mlp(x, gate_weight, up_weight, down_weight) - expected).max()
    print(f"largest difference from NumPy's unfused result: {error:.1e}")
