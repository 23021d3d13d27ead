"""Reads a checkpoint's tensors one at a time, and turns quantised ones into weights that transformers can place."""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch
from numpy.typing import NDArray
from torch import Tensor

from anygemm.ops.quantised import stored
from anygemm.ops.quantised.encoded import Encoded, require
from anygemm.ops.quantised.stacks import Content
from anygemm.support import dtypes
from anygemm.torch import owners
from anygemm.torch.weight import QuantizedWeight, is_packed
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

    def is_header(self, name: str) -> bool:
        """Whether there is such a tensor, and it has the type of the header that anygemm saves in place of a weight."""
        return name in self.files and self.files[name].get_slice(name).get_dtype() == "I64"

    def float_type(self) -> torch.dtype:
        """Returns the type of the first tensor of floats, or float32 if there is none."""
        types = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
        codes = (file.get_slice(name).get_dtype() for name, file in self.files.items())
        return next((types[code] for code in codes if code in types), torch.float32)

    def array(self, name: str) -> NDArray[Any]:
        tensor = self.tensor(name)
        return tensor.reshape(-1).view(torch.uint8).numpy().view(dtypes.parse(tensor.dtype)).reshape(tensor.shape)


def read_json(path: str | Path) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from None
    require(isinstance(content, dict), f"{path} is damaged: it holds no JSON object")
    return content


def shard_names(index: str | Path) -> list[str]:
    """Returns the names of the files that a sharded checkpoint's index lists."""
    files = read_json(index).get("weight_map")
    if not files or not isinstance(files, dict):
        raise ValueError(f"{index} is damaged: it has no weight_map")
    return sorted(set(map(str, files.values())))


@dataclass
class Deferred:
    """An entry of a `state_dict` that is made only when transformers comes to load it, by indexing it with `...`."""

    name: str  # for error messages
    make: Callable[..., Any]  # gives a tensor, an `Encoded`, or a list with one for each expert
    parts: Sequence["Deferred"] = ()  # `make` is given their tensors
    quantised_count: int = 0  # once the entry has been made, how many of its weights the checkpoint had quantised

    def __getitem__(self, _: Any) -> Tensor:
        parts = [part[...] for part in self.parts]
        try:
            made = self.make(*parts)
            tensor = weight_from(made) if isinstance(made, Encoded | list) else made
        except (TypeError, ValueError) as error:
            raise ValueError(f"cannot load {self.name}: {error}") from None
        self.quantised_count = sum(each.numel() for each in parts or [tensor] if is_packed(each))
        return tensor


def weight_from(encoded: Encoded | list[Encoded], is_transposed: bool = False) -> QuantizedWeight:
    return weight_of(Content.of(encoded, like=np.empty(0)), is_transposed)


def weight_of(content: Content, is_transposed: bool = False) -> QuantizedWeight:
    return weight_around(content.memory, stored.header_for(content.coded, content.shape), is_transposed)


def weight_around(content: Any, header: Sequence[int], is_transposed: bool = False) -> QuantizedWeight:
    """Returns a float32 weight that shares the memory of the packed bytes, which are an array or a tensor."""
    held = WeightStorage.around(torch.as_tensor(content).view(torch.int8), header, is_transposed)
    return owners.frozen(held, torch.float32)
