"""Matrix multiplication with no slow cases, on CPUs, CUDA, OpenCL and WebGPU.

The functions take arrays of NumPy, PyTorch, CuPy, JAX and other libraries, and return the same kind of array.

    matmul, gemm, grouped_matmul    matrix products: plain, with a fused epilogue, and by groups of rows
    einsum, tensordot, dot          contractions of any axes, as in NumPy
    nearest, distances              nearest neighbours, and distances between rows
    pack, quantize                  prepare a matrix of weights for many products
    plan                            shows which kernel a product would run, and why
    devices, kernels                list the values of the options `device` and `kernel`
    to_device, synchronize          keep arrays on a device, and wait for its work
    accelerate                      runs NumPy's and PyTorch's own products on anygemm's kernels

`help(anygemm.matmul)` describes the options that all products share. `anygemm.torch` has layers for PyTorch models.
The examples in all docstrings assume `import numpy as np` and `import anygemm as ag`.

Example:
    >>> ag.matmul(np.array([[1, 2], [3, 4]]), np.array([10, 1])).tolist()
    [12, 34]
"""

from anygemm.api.devices import devices, kernels, synchronize, to_device
from anygemm.api.einsum import dot, einsum, tensordot, transpose  # noqa: F401  (opt_einsum calls `transpose`)
from anygemm.api.matmul import gemm, grouped_matmul, matmul
from anygemm.api.plan import Plan, plan
from anygemm.api.search import distances, nearest
from anygemm.api.weights import pack, quantize
from anygemm.frameworks.array import Array
from anygemm.ops.matmul.packing import Packed
from anygemm.ops.quantised.weights import Quantized
from anygemm.runtimes.cpu import threads as _threads  # noqa: F401  (registers our thread pool with threadpoolctl)
from anygemm.takeover.switch import accelerate, load_ipython_extension, unload_ipython_extension  # noqa: F401

__version__ = "0.1.0"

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
