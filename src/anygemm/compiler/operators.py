"""Defines the operators `anygemm::fused` and `anygemm::attention`, which only compiled graphs call.

They are put in after the backward pass has been derived, so they have no gradients. They are registered directly with
the dispatcher, as `torch.library.custom_op` would add more time than a small product takes. Even the dispatcher slows a
model that is bound by the host, so Inductor's generated Python goes past it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.select_algorithm import extern_kernels
from torch._inductor.virtualized import V

from anygemm.call import dispatch
from anygemm.call.operation import Call, first_equal
from anygemm.core.options import Options
from anygemm.core.slots import FIRST_OPERAND_SLOT, OUT_SLOT
from anygemm.frameworks.torch.adapter import empty_function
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


def _new_results(
    empty: Callable[..., Tensor], arrays: Sequence[Tensor], text: str, dtype: torch.dtype, precision: str, pads: bool
) -> list[Tensor]:
    """Allocates the results with `empty`, which takes a shape, strides and a type."""
    operation, _, weights, _ = _decoded(text, dtype, precision)
    pairs = zip(weights, operation.headers, strict=True)
    widths = [shape_in(header)[0] if header else arrays[position].shape[1] for position, header in pairs]
    m, n = arrays[0].shape[0], widths[0] if operation.gate else sum(widths)
    pitch = round_up(n, PITCH_BYTES // dtype.itemsize) if pads else n
    results = [empty((m, n), (pitch, 1), dtype) for _ in operation.results]
    if operation.has_records:
        segments, words = ceil_div(n, SOFTMAX_RECORDS.width), SOFTMAX_RECORDS.words
        results.append(empty((m, segments, words), (segments * words, words, 1), torch.float32))
    return results


def _fake_results(arrays: Sequence[Tensor], *others: Any) -> Tensor | list[Tensor]:
    def empty(shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> Tensor:
        return arrays[0].new_empty_strided(shape, strides, dtype=dtype)

    return _returned(_new_results(empty, arrays, *others))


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
    results = _new_results(empty_function(arrays[0].device), arrays, text, dtype, precision, pads)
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


def _write_direct_call(node: Any, _: Any) -> None:
    """Has Inductor's generated Python call the implementation of `anygemm::fused`, in place of the operator."""
    node.python_kernel_name = f"extern_kernels.anygemm_fused_{node.get_device().type}"
    V.graph.wrapper_code.generate_fallback_kernel(node)


for _device, _implementation in (("cuda", _fused), ("cpu", _fused_on_cpu)):
    setattr(extern_kernels, f"anygemm_fused_{_device}", _implementation)
    for _overload in (fused.default, fused.several):
        _library.impl(_overload, _implementation, _device.upper())
for _overload in (fused.default, fused.several):
    torch.library.register_fake(_overload, _fake_results, lib=_library)
    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{_overload}"] = CustomCodegen(python=_write_direct_call)
_library.impl("attention", _attention, "CPU")
