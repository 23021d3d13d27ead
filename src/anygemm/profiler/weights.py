"""A benchmark's quantised weights. The peers, and the reference, are given the values that those stand for."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from anygemm.core.encoding import LINES, Coded
from anygemm.core.views import View
from anygemm.ops.quantised import formats
from anygemm.ops.quantised.weights import Quantized, laid_out, view_of
from anygemm.profiler.check import Values
from anygemm.profiler.data import Distribution
from anygemm.support import dtypes

_PERIOD = 61 * LINES  # later lines repeat these, as quantising them all would take longer than the benchmark


def weights_view(name: str, group: int, n: int, k: int) -> View:
    """That of `w.T`."""
    coding = replace(formats.OWN[name][0], group=group)
    return view_of(Coded(coding, k), n, k, is_sideways=False)


@dataclass(frozen=True)
class Given(Distribution):
    """These very bytes, over and over."""

    kind: str = "sequential"
    content: Any = field(default=None, compare=False)

    def memory(self, view: View, role: int) -> Values:
        return np.resize(self.content.reshape(-1).view(np.uint8), view.span[1])


@functools.lru_cache(maxsize=4)
def _drawn(distribution: Distribution, name: str, group: int, lines: int, k: int) -> Quantized:
    values = distribution.memory(View.dense(dtypes.FLOAT32, (lines, k)), 1).view(np.float32).reshape(lines, k)
    encoded = formats.rounded(values, name, group)
    return laid_out(encoded._replace(coding=replace(encoded.coding, group=group)), np.asarray)


def contents(distribution: Distribution, name: str, group: int, dense: View) -> dict[str, Given]:
    """For the pools "codes" and "b"."""
    weights = _drawn(distribution, name, group, min(dense.shape[1], _PERIOD), dense.shape[0])
    return {"codes": Given(content=weights._content()), "b": Given(content=weights.dequantize().astype(dense.dtype))}
