"""Saves, loads and converts the modules that own a `QuantizedWeight`.

An *owner* may be a swapped layer, a subclass of `torch.nn.Linear` or a tied embedding. Its class need not be ours, so
`save`, `load` and `convert` are attached to it as hooks. Pickles of a model name those three, so they must not move.

In a `state_dict`, a linear layer's `weight` holds the packed bytes, as int8, and its `weight_format` holds the header
that describes them. Any other owner does likewise, unless the weight has kept its floats, in which case it saves those.
A frozen weight that has turned into floats saves them with an empty header, which keeps loading from quantising them.
"""

import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import _WrappedHook

from anygemm.ops.quantised import stored
from anygemm.torch.parameters import watch
from anygemm.torch.weight import QuantizedWeight, is_packed
from anygemm.torch.weight_storage import WeightStorage

PACKED = "_packed"  # ends the name of the entry that holds the bytes in a checkpoint: see pretrained.py


def frozen(held: WeightStorage, dtype: torch.dtype) -> QuantizedWeight:
    """Returns a parameter over the storage that needs no gradient, and is usable outside inference mode."""
    with torch.inference_mode(False):
        return nn.Parameter(QuantizedWeight.over(held, dtype), requires_grad=False)


def give(owner: Any, name: str, weight: QuantizedWeight, is_linear: bool) -> None:
    """Makes `weight` the owner's parameter `name`. The first time, it also attaches the hooks."""
    if "_saves_bytes" not in vars(owner):
        owner.register_state_dict_post_hook(save)
        owner.register_load_state_dict_pre_hook(load)
        owner._apply = _WrappedHook(convert, owner)  # this wrapper holds the module weakly, and can be pickled
    owner._saves_bytes = is_linear
    owner._parameters[name] = weight
    watch(owner)


def _weights_of(owner: nn.Module) -> dict[str, QuantizedWeight]:
    return {name: each for name, each in owner._parameters.items() if isinstance(each, QuantizedWeight)}


def save(owner: Any, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """The `state_dict` hook, which replaces each quantised weight with its bytes and header, or with floats."""
    for name, weight in _weights_of(owner).items():
        if state.get(key := prefix + name, weight) is weight:  # with `keep_vars`, the parameter itself is wanted
            continue
        device = "cpu" if weight.is_meta else weight.device
        if weight.content is not None and (owner._saves_bytes or weight.floats is None):
            state[key], state[f"{key}_format"] = weight.content.detach(), torch.tensor(weight.header, device=device)
        else:
            state[key] = weight.held.values().to(weight.dtype).detach()
            if weight.content is None and not weight.requires_grad:
                state[f"{key}_format"] = torch.empty(0, dtype=torch.int64, device=device)


@torch.no_grad()
def load(
    owner: Any, state: dict[str, Any], prefix: str, metadata: Any, _: bool, missing: list[str], *others: Any
) -> None:
    """The hook that runs before `load_state_dict`, and loads each quantised weight from bytes or from floats.

    Saved bytes bring their own format, which replaces the layer's. The hook then puts the weight itself into `state`,
    so that PyTorch's own loading only copies the weight onto itself.
    """
    for name, weight in _weights_of(owner).items():
        saved, header = state.get(key := prefix + name), state.pop(f"{key}_format", None)
        if stays_floats := header is not None and not header.numel():
            header = None
        if (compact := state.pop(key + PACKED, None)) is not None and saved is not None:
            content = stored.expanded(compact.cpu().numpy(), saved.tolist())
            saved, header = torch.from_numpy(content).view(torch.int8).to(compact.device), saved
        elif isinstance(saved, QuantizedWeight):
            stays_floats = saved.content is None and not saved.requires_grad
            has_usable_bytes = saved.floats is None and saved.is_whole and saved.is_transposed == weight.is_transposed
            saved, header = (
                (saved.content, torch.tensor(saved.header)) if has_usable_bytes else (saved.dequantize(), None)
            )
        if not isinstance(saved, Tensor) or (
            header is None and saved.is_floating_point() and saved.shape != weight.shape
        ):
            continue  # PyTorch reports the missing or mismatched entry
        assigns = metadata.get("assign_to_params_buffers", False)
        earlier = weight.held.last_load
        if header is not None:
            loaded = _storage_of(saved, header, weight, key)
            if not owner._saves_bytes and weight.content is not None:
                weight.held.floats = None  # the entry is that of the module for which they were kept
            bias = state.get(f"{prefix}bias")
            dtype = bias.dtype if assigns and isinstance(bias, Tensor) else weight.dtype
            _load_bytes(weight, loaded, dtype, assigns)
        elif not saved.is_floating_point():
            missing.append(f"{key}_format")
            state[key] = weight
            continue
        elif assigns and stays_floats:
            weight.become(frozen(replace(weight.held, content=None, floats=saved.detach().contiguous()), saved.dtype))
        elif assigns:
            weight.assign(saved)
        elif weight.is_meta:
            continue  # PyTorch warns that nothing is loaded
        elif stays_floats and is_packed(weight):
            weight.held.unpack(saved.to(weight.device, weight.dtype))
        else:
            weight.held.write(saved)
        _keep_both_entries(weight, earlier, _Entry(missing, weakref.ref(saved), header))
        state[key] = weight


class _Entry(NamedTuple):
    """A `state_dict`'s entry that has been loaded into a weight."""

    call: object  # identifies the call of `load_state_dict`
    tensor: Callable[[], Any]  # a weak reference to the floats, or to the bytes if there is a header
    header: Tensor | None


def _keep_both_entries(weight: QuantizedWeight, earlier: _Entry | None, entry: _Entry) -> None:
    """Gives a shared weight both its floats and its bytes, if its owners' entries hold one each, so neither changes."""
    weight.held.last_load = entry
    if not earlier or earlier.call is not entry.call or (earlier.header is None) == (entry.header is None):
        return
    of_floats, of_bytes = (earlier, entry) if earlier.header is None else (entry, earlier)
    floats, content = of_floats.tensor(), of_bytes.tensor()
    if is_packed(weight) and floats is not None and content is not None:
        with torch.inference_mode(False):
            weight.held.take_bytes(_storage_of(content, of_bytes.header, weight, "the weight"))
            weight.held.floats = floats.clone(memory_format=torch.contiguous_format).to(weight.device, weight.dtype)


def _storage_of(content: Tensor, header: Tensor, like: Any, key: str) -> WeightStorage:
    """Returns the storage that a `state_dict`'s two entries describe. `like` is the weight that it must fit."""
    if content.dtype is not torch.int8:
        raise TypeError(f"{key} holds quantised weights, so it must be int8, not {content.dtype}")
    held = WeightStorage.around(content.detach(), header.tolist(), like.is_transposed)
    if held.shape != tuple(like.shape):
        raise ValueError(f"{key} has shape {held.shape}, but the layer's has {tuple(like.shape)}")
    return held


def _load_bytes(weight: QuantizedWeight, loaded: WeightStorage, dtype: torch.dtype, assigns: bool) -> None:
    """Loads packed bytes into a weight. `assigns` is the `assign` of `load_state_dict`.

    A shared weight keeps any floats, which its other owner loads from its own entry.
    """
    held = weight.held
    if held.content is None and assigns:
        weight.data = loaded.values().to(dtype)
    elif held.content is None:
        held.write(loaded.values())
    elif not assigns:
        held.take_bytes(loaded)
    else:
        if held.floats is not None:
            floats = loaded.values().to(dtype) if weight.is_meta else held.floats
            loaded, dtype = replace(loaded, floats=floats.to(loaded.tensors["content"].device)), floats.dtype
        rounding = held.rounding if loaded.header == held.header else loaded.rounding
        weight.become(frozen(replace(loaded, rounding=rounding), dtype))


def convert(owner: nn.Module, function: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """Replaces `Module._apply`, which `to`, `half` and similar methods call.

    PyTorch's own fails on a tensor subclass that has been compiled, so the quantised weights are hidden from it and
    converted here.
    """
    weights = _weights_of(owner)
    try:
        owner._parameters.update(dict.fromkeys(weights))
        type(owner)._apply(owner, function, recurse)
    finally:
        owner._parameters.update(weights)
    with torch.inference_mode(False), torch.no_grad():
        for weight in weights.values():
            gradient, weight.grad = weight.grad, None
            if not isinstance(converted := function(weight), QuantizedWeight):
                weight.assign(converted)
            elif converted is not weight:
                weight.data = converted
            weight.grad = None if gradient is None else function(gradient)
    return owner
