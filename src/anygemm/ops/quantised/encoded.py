"""Defines `Encoded`, the intermediate form of quantised weights, and helpers for the functions that make one.

The weights are a matrix (N, K), and the terms are those of core/encoding.py. A *line* is one row of that matrix, a
*code* is the small integer stored for one weight, and a *group* is the weights of a line that share a scale. A *band*
is a range of lines. Weights are converted one band at a time, which keeps the temporary arrays small.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from anygemm.core.encoding import Coding
from anygemm.ops.quantised.either_library import Values


class Encoded(NamedTuple):
    """Quantised weights that can be unpacked one band at a time, still in their source format's groups."""

    coding: Coding  # its `group` is only an upper limit: `layout.Grouping` decides the size that is stored
    shape: tuple[int, int]  # (N, K)
    groups: Values  # for each position along K, the number of its group
    # Unpacks a band into arrays with one row for each line. "codes" has a column for each weight, and "scales", "zeros"
    # and "minima" one for each group. A nested coding's "block_" fields have one for each BLOCK weights.
    band: Callable[[slice], dict[str, Values]]


def unpacked(packed: Values, bits: int, run: int = 1) -> Values:
    """Unpacks values of `bits` bits along the last axis, into one byte each.

    The bytes are taken `run` at a time. The lowest `bits` bits of those bytes hold `run` consecutive values, the next
    `bits` bits hold the following `run` values, and so on.
    """
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    runs = np.ascontiguousarray(packed).view(np.uint8).reshape(*packed.shape[:-1], -1, 1, run)
    return (runs >> shifts & (1 << bits) - 1).reshape(*packed.shape[:-1], -1)


def require(is_right: object, message: str) -> None:
    if not is_right:
        raise ValueError(message)


def check_whole(group: Any) -> None:
    if isinstance(group, bool) or not hasattr(group, "__index__"):
        raise TypeError(f"group must be a whole number of weights, not {group!r}")


def float8_bytes(values: Values, name: str) -> Values:
    """Returns the bytes of float8 e4m3 values, after checking that none is NaN, which the kernels do not decode."""
    content = values.view(np.uint8)
    require(not (content & 0x7F == 0x7F).any(), f"{name} holds NaN")
    return content
