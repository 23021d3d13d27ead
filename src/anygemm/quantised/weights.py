"""Pickles and unpickles a `Quantized`. Stored pickles name `restored` by this module's path."""

import copyreg
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.ops.quantised.weights import Quantized, around, header_of, moved
from anygemm.runtimes.registry import runtime_for
from anygemm.support import dtypes
from anygemm.support.memory import aligned_zeros


def restored(header: Sequence[int], content: NDArray[np.uint8], device: str, is_sideways: bool) -> Quantized:
    """Rebuilds pickled weights on the device that they were saved from.

    `is_sideways` is true for weights of shape (N, K), and false for their transpose.
    """
    memory = aligned_zeros((content.size,), dtypes.UINT8)
    memory[:] = content
    weights = moved(around(memory, header), runtime_for(device))
    return weights if is_sideways else weights.mT


def _pickled(weights: Quantized) -> tuple[Any, ...]:
    return restored, (header_of(weights), weights._content(), weights.device, weights._coded.is_sideways)


copyreg.pickle(Quantized, _pickled)
