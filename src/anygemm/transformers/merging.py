"""Keeps quantised experts packed while they are merged.

Most checkpoints hold each expert's matrices apart. transformers stacks them as it loads, and then joins the gate's
stack to the other half of the first product. On quantised weights, PyTorch's `stack` and `cat` would give floats.
"""

import contextlib
import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import Concatenate, MergeModulelist

from anygemm.ops.quantised import stacks, stored
from anygemm.ops.quantised.stacks import Content
from anygemm.torch.weight import QuantizedWeight, is_packed
from anygemm.transformers.tensors import weight_of


def joined(gate: Tensor, up: Tensor, is_interleaved: bool = False) -> Tensor:
    """Joins two stacks (expert, output, ...) along their outputs. The result is packed if the two are packed alike."""
    if halves := _contents([gate, up]):
        with contextlib.suppress(ValueError):
            return weight_of(stacks.joined(halves[0], halves[1], is_interleaved)).to(gate.dtype)
    return torch.stack([gate, up], 2).flatten(1, 2) if is_interleaved else torch.cat([gate, up], 1)


def _stacked(experts: Sequence[Tensor]) -> Tensor:
    if matrices := _contents(experts):
        with contextlib.suppress(ValueError):
            return weight_of(stacks.stacked(matrices, len(matrices))).to(experts[0].dtype)
    return torch.stack(experts)


def _contents(tensors: Sequence[Any]) -> Any:
    """Returns the `Content` of each tensor, or None unless each is a whole packed weight."""
    if not all(is_packed(each) and each.is_whole and not each.is_transposed for each in tensors):
        return None
    return [Content(each.content.view(torch.uint8), *stored.described_by(each.header)) for each in tensors]


class _KeepingPacked(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (torch.stack, torch.cat) and isinstance((tensors := arguments[0])[0], QuantizedWeight):
            if (function, tensors[0].ndim, keywords) == (torch.stack, 2, {"dim": 0}):
                return _stacked(tensors)
            if (function, tensors[0].ndim, len(tensors), keywords) == (torch.cat, 3, 2, {"dim": 1}):
                return joined(*tensors)
        return function(*arguments, **keywords or {})


class _PackedStep:
    """Runs one step of a conversion, under `_KeepingPacked`."""

    def __init__(self, step: Any) -> None:
        self.step, self.reverse_op = step, step.reverse_op

    def convert(self, *arguments: Any, **keywords: Any) -> Any:
        with _KeepingPacked():
            return self.step.convert(*arguments, **keywords)


def keeping_packed(converter: Any) -> Any:
    """Returns a copy of transformers' `WeightConverter` whose merging keeps experts packed."""
    changed = copy.deepcopy(converter)
    changed.operations = [
        _PackedStep(step) if type(step) in (MergeModulelist, Concatenate) else step for step in changed.operations
    ]
    return changed
