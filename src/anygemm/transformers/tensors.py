"""Reads a checkpoint's tensors one at a time, and turns quantised ones into weights that transformers can place."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
import torch
from numpy.typing import NDArray
from torch import Tensor

from anygemm.ops.quantised import layout, stored
from anygemm.ops.quantised.encoded import Encoded
from anygemm.support import dtypes
from anygemm.torch import owners
from anygemm.torch.weight import QuantizedWeight
from anygemm.torch.weight_storage import WeightStorage


class Safetensors:
    """The tensors of some safetensors files.

    They are read and not mapped, because the pages of a mapped file would stay in memory beside the packed weights.
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self.files: dict[str, Any] = {}  # by the name of a tensor
        self.paths, self.byte_count = list(paths), 0
        for path in self.paths:
            try:
                file = safetensors.safe_open(path, "pt", backend="pread")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{path} is truncated or damaged: {error}") from None
            self.files |= dict.fromkeys(file.keys(), file)
            self.byte_count += os.path.getsize(path)

    def tensor(self, name: str) -> Tensor:
        if name not in self.files:
            raise ValueError(f"the checkpoint lacks the tensor {name}")
        return self.files[name].get_tensor(name)

    def array(self, name: str) -> NDArray[Any]:
        tensor = self.tensor(name)
        return tensor.reshape(-1).view(torch.uint8).numpy().view(dtypes.parse(tensor.dtype)).reshape(tensor.shape)


@dataclass(frozen=True)
class Deferred:
    """An entry of a `state_dict` that is made only when transformers comes to load it, by indexing it with `...`."""

    name: str  # for error messages
    make: Callable[[], Any]  # gives a tensor, or an `Encoded`
    is_quantised: bool = False

    def __getitem__(self, _: Any) -> Tensor:
        try:
            made = self.make()
            return weight_from(made) if isinstance(made, Encoded) else made
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load {self.name}: {error}") from None


def weight_from(encoded: Encoded) -> QuantizedWeight:
    content, coded = layout.packed(encoded, like=np.empty(0))
    return weight_around(content, stored.header_for(coded, *encoded.shape))


def weight_around(content: NDArray[np.uint8], header: Sequence[int]) -> QuantizedWeight:
    """Returns a float32 weight (outputs, inputs) that shares the memory of the packed bytes."""
    return owners.frozen(WeightStorage.around(torch.from_numpy(content.view(np.int8)), header, False), torch.float32)
