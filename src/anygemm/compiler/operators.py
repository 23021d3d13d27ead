"""Defines the operators `anygemm::fused` and `anygemm::attention`, which only compiled graphs call.

They are put in after the backward pass has been derived, so they have no gradients. They are registered directly with
the dispatcher, as `torch.library.custom_op` would add more time than a small product takes.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anygemm.call import dispatch
from anygemm.call.operation import Call, first_equal
from anygemm.core.options import Options
from anygemm.core.slots import FIRST_OPERAND_SLOT, OUT_SLOT
from anygemm.ops.fused.operation import SOFTMAX_RECORDS, Fused
from anygemm.ops.quantised.stored import shape_in
from anygemm.support.sizes import ceil_div, round_up
from anygemm.takeover.torch_calls import within_torch_threads
from anygemm.takeover.torch_functions import attend

PITCH_BYTES = 128  # a padded result's rows start on cache lines

_library = torch.library.Library("anygemm", "FRAGMENT")
# `arrays` are those of a `Fused`, without its results, and `operation` is its text. With `pads`, the results' rows are
# padded in memory. The tag lets Inductor pass the arrays in whatever layout they have. Inductor's C++ wrapper cannot
# take a list of one tensor, so several results need an overload of their own.
_PARAMETERS = "Tensor[] arrays, str operation, ScalarType dtype, str precision, bool pads"
_library.define(f"fused({_PARAMETERS}) -> Tensor", tags=torch.Tag.flexible_layout)
_library.define(f"fused.several({_PARAMETERS}) -> Tensor[]", tags=torch.Tag.flexible_layout)
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale) -> Tensor",
    tags=torch.Tag.flexible_layout,
)
fused, attention = torch.ops.anygemm.fused, torch.ops.anygemm.attention.default


class _Decoded(NamedTuple):
    operation: Fused
    call: Call
    weights: tuple[int, ...]  # the position of each matrix of weights in `arrays`
    packed: tuple[int, ...]  # the positions of those that are quantised


@functools.lru_cache(maxsize=4096)
def _decoded(text: str, dtype: torch.dtype, precision: Any) -> _Decoded:
    operation = Fused.from_text(text)
    result_count = len(operation.results) + operation.has_records
    weights = tuple(slot - (slot > OUT_SLOT) * result_count for slot in operation.slots_of("b"))
    packed = tuple(position for position, header in zip(weights, operation.headers, strict=True) if header)
    return _Decoded(operation, first_equal(Call(operation, Options(dtype, precision=precision))), weights, packed)


def _new_results(arrays: Sequence[Tensor], text: str, dtype: torch.dtype, precision: str, pads: bool) -> list[Tensor]:
    operation, _, weights, _ = _decoded(text, dtype, precision)
    pairs = zip(weights, operation.headers, strict=True)
    widths = [shape_in(header)[0] if header else arrays[position].shape[1] for position, header in pairs]
    a, n = arrays[0], widths[0] if operation.gate else sum(widths)
    pitch = round_up(n, PITCH_BYTES // dtype.itemsize) if pads else n
    results = [a.new_empty_strided((a.shape[0], n), (pitch, 1), dtype=dtype) for _ in operation.results]
    if operation.has_records:
        segments = ceil_div(n, SOFTMAX_RECORDS.width)
        results.append(a.new_empty((a.shape[0], segments, SOFTMAX_RECORDS.words), dtype=torch.float32))
    return results


def _returned(results: list[Tensor]) -> Tensor | list[Tensor]:
    return results if results[1:] else results[0]


def _fused(arrays: list[Any], text: str, dtype: torch.dtype, precision: str, pads: bool) -> Any:
    operation, call, _, packed = _decoded(text, dtype, precision)
    for position in packed:
        if arrays[position].data_ptr() % 16:  # as the bytes of a memory-mapped file may be
            arrays[position] = arrays[position].clone()
    if not (pads or operation.has_records) and len(operation.results) == 1:
        arrays.insert(OUT_SLOT, None)
        return dispatch.run(call, tuple(arrays))
    results = _new_results(arrays, text, dtype, precision, pads)
    arrays.insert(OUT_SLOT, results[0])
    after_operands = FIRST_OPERAND_SLOT + operation.operand_count
    dispatch.run(call, (*arrays[:after_operands], *results[1:], *arrays[after_operands:]))
    return _returned(results)


def _fused_on_cpu(*arguments: Any) -> Any:
    with within_torch_threads():
        return _fused(*arguments)


def _attention(query: Tensor, key: Tensor, value: Tensor, mask: Any, is_causal: bool, scale: float | None) -> Tensor:
    query, key, value = map(_with_contiguous_rows, (query, key, value))
    return attend(query, key, value, mask, is_causal, scale)[0]


@torch.library.register_fake("anygemm::attention", lib=_library)
def _attention_result(query: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(_with_contiguous_rows(query))


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


for _name in ("fused", "fused.several"):
    torch.library.register_fake(f"anygemm::{_name}", lambda *given: _returned(_new_results(*given)), lib=_library)
    _library.impl(_name, _fused, "CUDA")
    _library.impl(_name, _fused_on_cpu, "CPU")
_library.impl("attention", _attention, "CPU")
