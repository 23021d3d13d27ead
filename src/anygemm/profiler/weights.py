"""This module makes a benchmark's quantised weights.

anygemm is given the encoded bytes. The peers and the reference are given the same weights, dequantised.
"""

import functools
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np

from anygemm.core.encoding import LINES, Coded
from anygemm.core.views import View
from anygemm.ops.quantised import rounding
from anygemm.ops.quantised.weights import Quantized, laid_out, outline_of, view_from, view_of
from anygemm.profiler.check import Values
from anygemm.profiler.data import Distribution
from anygemm.support import dtypes

# Only this many columns of B are quantised, and later columns repeat them, because quantising them all would take
# longer than the benchmark. The encoding stores panels of LINES columns, so this is a whole, prime number of panels.
_PERIOD = 61 * LINES


def weights_view(name: str, group: int, n: int, k: int) -> View:
    """Returns the view of quantised N x K weights `w` as the K x N operand `w.T`, laid out as `quantize` does."""
    header, byte_count = outline_of((n, k), name, group)
    return view_of(cast(Coded, view_from(tuple(header), byte_count).coded), (n, k), is_sideways=False)


@dataclass(frozen=True)
class FixedBytes(Distribution):
    """A distribution that fills an operand by repeating the bytes of `content`."""

    kind: str = "sequential"  # not a periodic kind, so that every pool calls `memory`
    content: Any = field(default=None, compare=False)

    def memory(self, view: View, role: int) -> Values:
        return np.resize(self.content.reshape(-1).view(np.uint8), view.span[1])


@functools.lru_cache(maxsize=4)
def drawn(distribution: Distribution, name: str, group: int, lines: int, k: int) -> Quantized:
    """Returns `lines` x `k` weights of the distribution, quantised."""
    values = distribution.memory(View.dense(dtypes.FLOAT32, (lines, k)), 1).view(np.float32).reshape(lines, k)
    return laid_out(rounding.rounded(values, name, group), np.asarray)


def contents(distribution: Distribution, name: str, group: int, dense: View) -> dict[str, FixedBytes]:
    """Returns what fills the pool "codes" (the encoded weights) and the pool "b" (their dequantised values)."""
    weights = drawn(distribution, name, group, min(dense.shape[1], _PERIOD), dense.shape[0])
    return {
        "codes": FixedBytes(content=weights._content()),
        "b": FixedBytes(content=weights.dequantize().astype(dense.dtype)),
    }
