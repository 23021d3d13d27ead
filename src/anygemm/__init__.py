"""Matrix multiplication with no slow cases."""

from anygemm.accelerating.switch import accelerate
from anygemm.api import devices, gemm, grouped_matmul, kernels, matmul, pack, plan, synchronize, to_device
from anygemm.contractions import dot, einsum, tensordot, transpose  # noqa: F401  (the last is for opt_einsum)
from anygemm.interop.array import Array
from anygemm.packing import Packed
from anygemm.quantised.weights import Quantized, quantize
from anygemm.reusable import Plan
from anygemm.runtimes.cpu import threads as _threads  # noqa: F401  (threadpoolctl must know of us before any product)
from anygemm.searches import distances, nearest

__all__ = [
    "Array",
    "Packed",
    "Plan",
    "Quantized",
    "accelerate",
    "devices",
    "distances",
    "dot",
    "einsum",
    "gemm",
    "grouped_matmul",
    "kernels",
    "matmul",
    "nearest",
    "pack",
    "plan",
    "quantize",
    "synchronize",
    "tensordot",
    "to_device",
]
