"""A linear layer's product in int8, with a copy of the weight that follows every change to it.

A write through `weight.data` leaves no trace in the weight's version. So its storage is marked copy-on-write, though
nothing shares it: PyTorch clears that mark ahead of any write, and copies nothing.
"""

import contextlib
import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anygemm import api, dispatch, probing, shortcut
from anygemm.arguments import record_arguments
from anygemm.interop.autograd import is_recording
from anygemm.interop.torch import require_storage
from anygemm.problem.normalise import B_SLOT
from anygemm.problem.recipe import Recipe, first_equal
from anygemm.torch_ops.autocast import autocast_type

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_ROUNDING = first_equal(Recipe(rounds_rows=True))


@dataclass
class _Copy:
    values: Tensor
    scales: Tensor
    is_current: bool = False
    checksums: Tensor | None = None  # of the weight's rows, if its storage cannot be marked


_copies: weakref.WeakKeyDictionary[Any, dict[Any, _Copy]] = weakref.WeakKeyDictionary()  # by storage, then by view


@torch.inference_mode(False)
def _a_write_clears_a_mark() -> bool:
    torch._lazy_clone(sample := torch.zeros(1, device="cpu"))
    was_marked = torch._C._is_cow_tensor(sample)
    sample.data += 1
    return was_marked and not torch._C._is_cow_tensor(sample)


_MARKS_WORK = probing.holds(_a_write_clears_a_mark)


def _is_marked(weight: Tensor) -> bool:
    return _MARKS_WORK and torch._C._is_cow_tensor(weight)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, batch_invariant: bool) -> Tensor:
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        raise RuntimeError("an int8 Linear has no gradient; call it under torch.no_grad() or torch.inference_mode()")
    dtype = (torch._C._is_any_autocast_enabled() and autocast_type(x)) or x.dtype
    if is_recording(torch):
        return _operator(*_quantised(x), weight, bias, dtype, batch_invariant)
    return _product(*_rounded(x), weight, bias, dtype, batch_invariant)


def _rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """As `_quantised`, in one launch."""
    if x.dtype not in _FLOATS or not (x.ndim and x.numel()) or x.is_neg() or torch.version.hip:
        require_storage(x)
        return _quantised(x)
    if not x.is_contiguous():
        require_storage(x)
        x = x.contiguous()
    scales = x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    return dispatch.run(_ROUNDING, (x, scales, None)), scales


def adopt(weight: Tensor) -> None:
    """Moves a weight that lies in a mapped checkpoint, or the like, to memory whose writes PyTorch sees."""
    if weight.is_cpu and not weight.is_shared() and not weight.untyped_storage().resizable():
        with torch.inference_mode(weight.is_inference()):
            weight.data = weight.detach().clone()


def forget(weight: Tensor) -> None:
    _copies.pop(weight.untyped_storage(), None)


def _product(
    rows: Tensor, scales: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, batch_invariant: bool
) -> Tensor:
    copy = _copy_of(weight)
    if bias is None or not (bias.requires_grad and torch.is_grad_enabled()):
        arrays = (rows, copy.values, None, scales, copy.scales, *[bias] * (bias is not None))
        if (
            type(result := shortcut.call(_recipe(bias is not None, dtype, batch_invariant), arrays, (), B_SLOT))
            is not tuple
        ):
            return result
    return api.gemm(
        rows,
        copy.values.T,
        scale_a=scales,
        scale_b=copy.scales,
        bias=bias,
        dtype=dtype,
        batch_invariant=batch_invariant,
    )


@functools.lru_cache(maxsize=64)
def _recipe(has_bias: bool, dtype: torch.dtype, batch_invariant: bool) -> Recipe:
    terms = 1, ..., ..., 1, None, ... if has_bias else None
    return record_arguments(terms, None, None, (dtype, None, None, "ieee", None, batch_invariant))[0]


# A compiled graph calls this, so it too notices a change. A CUDA graph would replay it without looking.
_operator = torch.library.custom_op(
    "anygemm::int8_linear", _product, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)


@_operator.register_fake
def _result(rows: Tensor, scales: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, _: bool) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], weight.shape[0]), dtype=dtype)


_operator.register_autograd(lambda _, gradient: (None, None, None, gradient, None, None))  # autograd sums it to size


def _quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row as int8, and its scale. A row that holds NaN or infinity gets such a scale, and so passes it on."""
    x = x.float()
    largest = x.abs().amax(-1, keepdim=True) if x.shape[-1] else x.sum(-1, keepdim=True)  # amax refuses empty rows
    scale = (largest / 127).clamp_min_(torch.finfo(torch.float32).tiny)
    return (x / scale).round_().to(torch.int8), scale


def _copy_of(weight: Tensor) -> _Copy:
    storage, key = weight.untyped_storage(), (weight.storage_offset(), weight.shape, weight.stride(), weight.dtype)
    copies = _copies.setdefault(storage, {})
    if _is_marked(weight) and (copy := copies.get(key)) and copy.is_current:
        return copy
    require_storage(weight)
    with torch.inference_mode(False), torch.no_grad():
        if not _is_marked(weight):
            for each in list(copies.values()):
                each.is_current = False
        if key not in copies:
            values = torch.empty(weight.shape, dtype=torch.int8, device=weight.device)
            copies[key] = _Copy(values, torch.empty(len(weight), dtype=torch.float32, device=weight.device))
        _refresh(copies[key], weight)
    return copies[key]


def _refresh(copy: _Copy, weight: Tensor) -> None:
    """In place, as a captured graph may hold the copy's address."""
    is_marked = _mark(weight)
    checksums = _checksums(weight) if weight.is_cpu and not is_marked else None
    if checksums is None or copy.checksums is None or not torch.equal(checksums, copy.checksums):
        values, scales = _quantised(weight)
        copy.values.copy_(values)
        copy.scales.copy_(scales.squeeze(1))
    copy.checksums, copy.is_current = checksums, is_marked


def _mark(weight: Tensor) -> bool:
    """A storage that NumPy can write is no longer resizable, and one in shared memory refuses the mark."""
    if _MARKS_WORK and (storage := weight.untyped_storage()).resizable():
        with contextlib.suppress(RuntimeError):
            torch._lazy_clone(weight)
            storage.resize_ = functools.partial(_resize_unmarked, weakref.ref(storage))
    return _is_marked(weight)


def _resize_unmarked(reference: Any, size: int) -> Any:
    """PyTorch 2.13 spoils a marked storage if it is resized, as FSDP does. Taking its address clears the mark."""
    reference().data_ptr()
    return torch.UntypedStorage.resize_(reference(), size)


def _checksums(weight: Tensor) -> Tensor:
    """64 bits for each row, at the speed of memory: the exact product of its halfwords with random odd numbers."""
    halfwords = weight.detach().contiguous().view(torch.int16)
    return api.matmul(halfwords, _multipliers(halfwords.shape[1]).T, dtype=torch.int32)


@functools.lru_cache(maxsize=64)
def _multipliers(length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**15), 2**15, (2, length), generator=generator, dtype=torch.int16, device="cpu") | 1
