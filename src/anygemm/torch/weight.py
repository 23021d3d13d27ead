"""Defines `QuantizedWeight`, a quantised layer's `weight`: a tensor that looks like floats but holds packed bytes.

To PyTorch it is a strided view of a contiguous float matrix, which is never stored. Every operator on it arrives at
`__torch_dispatch__`, and is handled by kind:

    a matrix product    runs on the packed bytes
    an embedding        decodes only the rows that it looks up
    a view              is another `QuantizedWeight`, over the same `WeightStorage`
    a write             dequantises the matrix, changes it, and stores it as `WeightStorage.update` decides
    any other           sees the dequantised values
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from anygemm.core.options import DEFAULT_OPTIONS
from anygemm.frameworks.torch.autograd import is_recording
from anygemm.ops.matmul.torch.linear import run_linear
from anygemm.torch import operators
from anygemm.torch.weight_storage import WeightStorage

aten = torch.ops.aten
_PICKLE_FORMAT = 1

Geometry = tuple[Sequence[int], Sequence[int], int]  # a view's sizes, strides and offset, in elements


class QuantizedWeight(Tensor):
    """A frozen, quantised weight. It turns into floats to be trained, or to keep a write that rounding would lose."""

    held: WeightStorage  # the memory, which all views of the weight share

    @staticmethod
    def __new__(cls: Any, data: Any, requires_grad: bool = False) -> Any:
        """Acts as `torch.nn.Parameter` does, for libraries that rebuild a parameter by calling its class."""
        return torch.nn.Parameter(data, requires_grad)

    @staticmethod
    def over(held: WeightStorage, dtype: torch.dtype, geometry: Geometry | None = None) -> "QuantizedWeight":
        """Returns a weight over the storage: the view that `geometry` describes, or by default the whole matrix."""
        sizes, strides, offset = geometry or (held.shape, None, None)
        device = next(iter(held.tensors.values())).device
        weight = Tensor._make_wrapper_subclass(QuantizedWeight, sizes, strides, offset, dtype=dtype, device=device)
        weight.held = held
        return weight

    # PyTorch's compiler reads these four as attributes of the tensor.
    content = property(attrgetter("held.content"))
    floats = property(attrgetter("held.floats"))
    header = property(attrgetter("held.header"))
    is_transposed = property(attrgetter("held.is_transposed"))

    @property
    def geometry(self) -> Geometry:
        return tuple(self.shape), self.stride(), self.storage_offset()

    @property
    def is_whole(self) -> bool:
        """Whether this view is the whole stored matrix, and not a part or a transpose of it."""
        return self.shape == self.held.shape and self.is_contiguous()

    @property
    def nbytes(self) -> int:
        """The bytes of memory that the storage really takes, whatever the shape and dtype suggest."""
        return sum(each.nbytes for each in self.held.tensors.values())

    def dequantize(self) -> Tensor:
        """Returns the weight's values as a plain tensor."""
        return self.clone()

    def numpy(self, *, force: bool = False) -> Any:
        """Returns the values as a NumPy array, which is read-only because a write could not reach the weight."""
        array = self.clone().numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.clone().tolist()

    def __format__(self, specification: str) -> str:
        return format(self.clone() if self.ndim == 0 else repr(self), specification)

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError("a quantised weight has no floats to share; pass its .dequantize()")

    def share_memory_(self) -> "QuantizedWeight":
        for each in self.held.tensors.values():
            each.share_memory_()
        return self

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        kind = "floats" if self.content is None else "{}, group={}".format(*self.held.rounding)
        return f"QuantizedWeight({kind}, shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)

    @data.setter
    def data(self, values: Tensor) -> None:
        if (
            isinstance(values, QuantizedWeight)
            and values.is_whole
            and (values.content is None or not self.requires_grad)
        ):
            return self.become(values)
        values = _plain(values)
        is_edit = is_packed(self) and self.is_whole and values.shape == self.shape and values.is_floating_point()
        if not is_edit or self.is_meta or values.is_meta or is_recording(torch):
            return self.assign(values)
        with torch.inference_mode(False), torch.no_grad():  # as for any tensor, earlier views keep the old values
            edited = _converted(aten._to_copy.default, self, {"dtype": values.dtype, "device": values.device})
            edited.held.update(edited.held.values(), values, is_edit=True)
            self.become(edited)

    def assign(self, values: Tensor) -> None:
        """Takes new values of any shape, dtype and device. A packed weight quantises them, whatever that loses."""
        held, values = self.held, _plain(values).detach()
        with torch.inference_mode(False):
            if held.content is None or values.ndim not in (2, 3) or not values.is_floating_point():
                held = replace(held, content=None, floats=values.contiguous())
            else:  # floats that are kept must be a copy, or the caller could change them and not the bytes
                values = values if held.floats is None else values.clone()
                held = WeightStorage.of(values, held.rounding, held.is_transposed, held.floats is not None)
            self.become(QuantizedWeight.over(held, values.dtype))

    def become(self, other: "QuantizedWeight") -> None:
        """Takes over another weight's storage, shape, dtype and device, in place, so that tied layers stay tied."""
        if self.is_meta == other.is_meta:
            Tensor.data.__set__(self, other)
            self.held = other.held
            return
        twin = QuantizedWeight.over(other.held, other.dtype).requires_grad_(self.requires_grad)
        attributes, merged = self.__dict__, vars(self) | vars(twin)
        torch.utils.swap_tensors(self, twin)
        attributes.update(merged)
        self.__dict__ = attributes  # the object that a `WeightLink` holds

    def __setattr__(self, name: str, value: Any) -> None:
        """Empties the `__dict__` that a `WeightLink` holds, as `swap_tensors` starts to give it to another tensor."""
        if name == "__class__":
            known, self.__dict__ = self.__dict__, dict(vars(self))
            known.clear()
        super().__setattr__(name, value)

    @property
    def requires_grad(self) -> bool:
        return Tensor.requires_grad.__get__(self)

    @requires_grad.setter
    def requires_grad(self, is_wanted: bool) -> None:
        self.requires_grad_(is_wanted)

    def requires_grad_(self, requires_grad: bool = True) -> "QuantizedWeight":
        if requires_grad and self.content is not None:  # an optimiser's small steps would be rounded away
            with torch.inference_mode(False):
                self.held = replace(self.held, content=None, floats=self.held.values().to(self.dtype, copy=True))
        return super().requires_grad_(requires_grad)

    def __reduce_ex__(self, protocol: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        held, attributes = self.held, {name: value for name, value in vars(self).items() if name != "held"}
        parts = held.content, held.header, held.rounding, held.is_transposed, held.floats
        return restored_weight, (_PICKLE_FORMAT, parts, self.dtype, self.geometry, self.requires_grad, attributes)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedWeight":
        return restored_weight(*copy.deepcopy(self.__reduce_ex__(None)[1], memo))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        held = self.held  # a compiled graph calls this twice for each weight, in every step
        names = ["content"] if held.floats is None else list(held.tensors)
        return names, (held.header, held.rounding, held.is_transposed, self.dtype, self.storage_offset())

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], fields: Any, sizes: Any, strides: Any) -> "QuantizedWeight":
        header, rounding, is_transposed, dtype, offset = fields
        held = WeightStorage(tensors.get("content"), header, rounding, is_transposed, tensors.get("floats"))
        return QuantizedWeight.over(held, dtype, (sizes, strides, offset))

    def _stable_hash_for_caching(self) -> str:
        """Stands for the weight in the keys of the compiler's cache on disk."""
        layouts = {name: (each.shape, each.dtype, each.device) for name, each in self.held.tensors.items()}
        return repr((self.geometry, self.requires_grad, layouts, self.__tensor_flatten__()[1]))

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if operator in _SPECIAL and (result := _SPECIAL[operator](*arguments, **keywords)) is not NotImplemented:
            return result
        # In inference mode, composite operators such as `linear` and `to` arrive without having been decomposed.
        if (result := operator.decompose(*arguments, **keywords)) is not NotImplemented:
            return result
        if operator.is_view and isinstance(arguments[0], cls) and operator is not aten.view.dtype:
            return _view(operator, *arguments, **keywords)
        if written := _written_by(operator, arguments, keywords):
            return _write(operator, written, arguments, keywords)
        arguments, keywords = tree_map_only(cls, _plain, (arguments, keywords))
        return operator(*arguments, **keywords)


def is_packed(weight: Any) -> bool:
    """Whether `weight` is a `QuantizedWeight` that still has packed bytes, and has not turned into floats."""
    return isinstance(weight, QuantizedWeight) and weight.content is not None


def restored_weight(
    version: int, parts: Any, dtype: torch.dtype, geometry: Geometry, requires_grad: bool, attributes: dict[str, Any]
) -> QuantizedWeight:
    """Rebuilds a pickled weight. Stored pickles name this function, so it must not move."""
    if version != _PICKLE_FORMAT:
        raise ValueError(
            f"the weight has format version {version}, and this anygemm reads {_PICKLE_FORMAT}; upgrade it"
        )
    weight = QuantizedWeight.over(WeightStorage(*parts), dtype, geometry).requires_grad_(requires_grad)
    weight.__dict__.update(attributes)
    return weight


torch.serialization.add_safe_globals([restored_weight])


def _plain(tensor: Tensor) -> Tensor:
    """Returns a quantised weight's values as a plain tensor, and any other tensor as it is."""
    if not isinstance(tensor, QuantizedWeight):
        return tensor
    return _seen_in(tensor.held.values().to(tensor.dtype), tensor)


def _seen_in(matrix: Tensor, weight: QuantizedWeight) -> Tensor:
    """Returns the view of `matrix`, which stands for the whole stored matrix, that has the geometry of `weight`."""
    sizes, strides, offset = weight.geometry
    return matrix if weight.is_whole else matrix.as_strided(sizes, strides, matrix.storage_offset() + offset)


def _view(operator: Any, weight: QuantizedWeight, *arguments: Any, **keywords: Any) -> Any:
    """Applies a view operator. Running it on a meta tensor gives the sizes and strides of the result."""
    outline = _seen_in(torch.empty(weight.held.shape, dtype=weight.dtype, device="meta"), weight)
    return tree_map_only(Tensor, lambda view: _alias(weight, view), operator(outline, *arguments, **keywords))


def _alias(weight: QuantizedWeight, like: Tensor | None = None) -> QuantizedWeight:
    """Returns a new weight over the same storage, with the geometry of `like`, or by default the same geometry."""
    like = weight if like is None else like
    with torch.inference_mode(weight.is_inference()):  # autograd gives a view its base's version counter
        return QuantizedWeight.over(weight.held, weight.dtype, (like.shape, like.stride(), like.storage_offset()))


def _written_by(operator: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[QuantizedWeight]:
    """Returns the quantised weights among the arguments that an operator writes to."""
    if operator.namespace == "c10d":  # a collective, whose schema does not say that it writes its first argument
        written = [arguments[0]]
    else:
        parameters = operator._schema.arguments
        given = dict(zip((each.name for each in parameters), arguments, strict=False)) | keywords
        written = [given.get(each.name) for each in parameters if each.alias_info and each.alias_info.is_write]
    return [each for each in tree_leaves(written) if isinstance(each, QuantizedWeight)]


def _write(operator: Any, written: list[QuantizedWeight], arguments: Any, keywords: dict[str, Any]) -> Any:
    """Runs an operator that writes to weights: on their dequantised values, which are then stored."""
    if torch.Tag.inplace_view in operator.tags:
        raise NotImplementedError(f"{operator} would reshape a quantised weight in place; assign to its .data instead")
    before = {weight.held: weight.held.values() for weight in written}
    after = {weight.held: before[weight.held].to(weight.dtype, copy=weight.content is not None) for weight in written}
    stand_ins = {id(weight): _seen_in(after[weight.held], weight) for weight in written}
    arguments, keywords = tree_map_only(
        QuantizedWeight,
        lambda each: stand_ins[id(each)] if id(each) in stand_ins else _plain(each),
        (arguments, keywords),
    )
    result = operator(*arguments, **keywords)
    if operator.namespace == "c10d":
        torch.distributed.Work.unbox(tree_leaves(result)[-1]).wait()
    for held, weight in {weight.held: weight for weight in written}.items():
        if held.content is not None:
            held.update(before[held], after[held], _is_edit(operator, weight))
    originals = {id(stand_ins[id(weight)]): weight for weight in written}
    return tree_map_only(Tensor, lambda each: originals.get(id(each), each), result)


def _is_edit(operator: Any, weight: QuantizedWeight) -> bool:
    """Whether a write may adjust the weight, as opposed to receiving or initialising the whole of it.

    `copy_` counts as an edit, because peft merges an adapter into a copy of the weight and then copies that back.
    """
    initialises = operator.overloadpacket is aten.fill_ or torch.Tag.nondeterministic_seeded in operator.tags
    return not (operator.namespace == "c10d" or (initialises and weight.numel() == math.prod(weight.held.shape)))


def _copy_bytes(target: Any, source: Any, non_blocking: bool = False) -> Any:
    """Implements `copy_` between two whole weights by copying the bytes and their format, so no value changes."""
    if not all(isinstance(each, QuantizedWeight) and each.is_whole for each in (target, source)):
        return NotImplemented
    if target.held is source.held:
        return target
    is_alike = (target.shape, target.is_transposed) == (source.shape, source.is_transposed)
    if not is_alike or target.floats is not None or source.floats is not None:
        return NotImplemented
    target.held.take_bytes(source.held)
    return target


def _converted(convert: Callable[..., Tensor], weight: QuantizedWeight, keywords: dict[str, Any]) -> Any:
    """Returns a weight of another dtype or on another device, by applying `convert` to each stored tensor."""
    dtype, device = keywords.get("dtype") or weight.dtype, keywords.get("device") or weight.device
    if not (weight.is_whole or (weight.ndim > 1 and weight.mT.is_whole)) or not dtype.is_floating_point:
        return NotImplemented
    if keywords.get("memory_format") is torch.contiguous_format and not weight.is_whole:
        return NotImplemented
    types = {"content": torch.int8, "floats": dtype}
    tensors: Any = {name: convert(each, dtype=types[name], device=device) for name, each in weight.held.tensors.items()}
    return QuantizedWeight.over(replace(weight.held, **tensors), dtype, weight.geometry)


def _empty_elsewhere(weight: QuantizedWeight, **keywords: Any) -> Any:
    """Implements `empty_like` on another device, so that a layer stays quantised after `Module.to_empty`.

    Any other `empty_like` gives a plain tensor.
    """
    is_elsewhere = keywords.get("device") not in (None, weight.device)
    return _converted(torch.zeros_like, weight, keywords) if is_elsewhere else NotImplemented


def _sums_along_inputs(matrix: Any, other: Any) -> bool | None:
    """Returns True if `other @ matrix` sums along the layer's inputs, and False if it sums along the outputs.

    Returns None if the product cannot run on the packed bytes.
    """
    if not isinstance(matrix, QuantizedWeight) or matrix.floats is not None or matrix.storage_offset():
        return None
    if isinstance(other, QuantizedWeight) or other.layout != torch.strided or other.dtype != matrix.dtype:
        return None
    (*experts, rows, columns), (*batch, _, _) = matrix.held.shape, zip(matrix.shape, matrix.stride(), strict=True)
    if (
        experts
        or matrix.dtype.itemsize < 2
        or other.shape[:-2] != matrix.shape[:-2]
        or other.shape[-1] != matrix.shape[-2]
    ):
        return None
    if other.device != matrix.device or any(size > 1 and stride for size, stride in batch):
        return None
    layouts = {
        ((rows, columns), (columns, 1)): matrix.is_transposed,
        ((columns, rows), (1, columns)): not matrix.is_transposed,
    }
    return layouts.get((tuple(matrix.shape[-2:]), matrix.stride()[-2:]))


def _product(left: Tensor, right: Any, bias: Tensor | None = None) -> Any:
    """Returns `left @ right + bias` from the packed bytes of `right`, or NotImplemented if they cannot serve."""
    if (is_forward := _sums_along_inputs(right, left)) is None:
        return NotImplemented
    if type(left) is not Tensor or left.is_meta or is_recording(torch):
        return operators.linear(left, right.content, right.header, bias, not is_forward, "ieee", False)
    return run_linear(left, right.held.operand() if is_forward else right.held.operand().T, bias, DEFAULT_OPTIONS)


def _either_product(left: Tensor, right: Tensor) -> Any:
    """Implements `mm` and `bmm`. If the weight is on the left, it computes the transpose of the transposed product."""
    if isinstance(right, QuantizedWeight) or min(left.ndim, right.ndim) < 2:
        return _product(left, right) if left.ndim == right.ndim > 1 else NotImplemented
    turned = _product(right.mT, left.mT)
    return turned if turned is NotImplemented else turned.mT.contiguous()


def _product_with_bias(bias: Tensor, left: Tensor, right: Tensor, beta: Any = 1, alpha: Any = 1) -> Any:
    is_plain = beta == alpha == 1 and bias.ndim and left.ndim == right.ndim == 2
    return _product(left, right, _plain(bias)) if is_plain else NotImplemented


def _embedding(weight: Any, indices: Tensor, *_: Any, **__: Any) -> Any:
    """Implements `embedding`, whose other arguments concern only the gradient."""
    if not is_packed(weight) or weight.floats is not None or weight.is_transposed or not weight.is_whole:
        return NotImplemented
    if weight.ndim != 2 or indices.device != weight.device or indices.dtype not in (torch.int32, torch.int64):
        return NotImplemented
    return operators.embedding(weight.content, weight.header, indices).to(weight.dtype)


# The operators that have handlers of their own. One that returns NotImplemented falls back on the general rules.
_SPECIAL: dict[Any, Callable[..., Any]] = {
    aten.detach.default: _alias,
    aten.detach_.default: lambda weight: weight,
    aten.copy_.default: _copy_bytes,
    aten._to_copy.default: lambda weight, **keywords: _converted(aten._to_copy.default, weight, keywords),
    aten.empty_like.default: _empty_elsewhere,
    aten.embedding.default: _embedding,
    aten.mm.default: _either_product,
    aten.bmm.default: _either_product,
    aten.addmm.default: _product_with_bias,
}
