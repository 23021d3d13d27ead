"""The public functions that prepare a matrix of weights for many products."""

from typing import Any

from anygemm.ops.matmul import packing
from anygemm.ops.quantised import weights
from anygemm.ops.quantised.weights import Quantized, WeightFormat


def pack(b: Any) -> Any:
    """A snapshot of `b`, laid out once for its device's kernels. It is accepted wherever `b` is."""
    return b if isinstance(b, Quantized) else packing.pack(b)


def quantize(weight: Any, format: WeightFormat, group: int = 128) -> Quantized:
    """Rounds a matrix (N, K) to "int8", "int4" or "nf4", with a scale for each `group` weights along K."""
    return weights.rounded(weight, format, group)
