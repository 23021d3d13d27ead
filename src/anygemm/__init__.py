"""Matrix multiplication with no slow cases."""

from anygemm.api.devices import devices, kernels, synchronize, to_device
from anygemm.api.einsum import dot, einsum, tensordot, transpose  # noqa: F401  (the last is for opt_einsum)
from anygemm.api.matmul import gemm, grouped_matmul, matmul
from anygemm.api.plan import Plan, plan
from anygemm.api.search import distances, nearest
from anygemm.api.weights import pack, quantize
from anygemm.frameworks.array import Array
from anygemm.ops.matmul.packing import Packed
from anygemm.ops.quantised.weights import Quantized
from anygemm.runtimes.cpu import threads as _threads  # noqa: F401  (threadpoolctl must know of us before any product)
from anygemm.takeover.switch import accelerate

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
