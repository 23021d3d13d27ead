"""A linear layer on anygemm's kernels, and the function that gives a model such layers."""

import sys
import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

from anygemm.core.options import Options
from anygemm.core.problem import QUANTISED_PRECISIONS, Precision
from anygemm.ops.quantised.weights import WeightFormat
from anygemm.support.fork_safety import preparation
from anygemm.torch.expert_modules import is_experts
from anygemm.torch.layer import Layer
from anygemm.torch.parameters import watch
from anygemm.torch.quantising import globs_in, original_conv1d, quantise_layers, skipped_modules, warn_of_floats
from anygemm.torch.weight import is_packed

ModelT = TypeVar("ModelT", bound=nn.Module)


class Linear(Layer, nn.Linear):
    """A `torch.nn.Linear` that runs on anygemm's kernels, with the bias fused into the product.

    It has the same parameters and `state_dict`, and works with gradients, autocast and `torch.compile`. Assign a
    `Quantized` to its `weight` to make it a quantised layer.

    PyTorch's own `linear` still runs on sparse, jagged, meta and subclassed tensors, on devices other than the CPU and
    CUDA, under `torch.func` and in forward mode. A layer with `batch_invariant` raises NotImplementedError instead,
    unless its weight is on the meta device.

    Args:
        in_features, out_features, bias, device, dtype: As in `torch.nn.Linear`.
        precision, batch_invariant: As in `anygemm.matmul`. "int8" and "fp8" take effect only once the weight is
            quantised.

    Example:
        >>> import torch
        >>> from anygemm.torch import Linear
        >>> layer = Linear(2, 1)
        >>> _ = layer.load_state_dict({"weight": torch.tensor([[1.0, 2.0]]), "bias": torch.tensor([0.5])})
        >>> layer(torch.tensor([[3.0, 4.0]])).tolist()
        [[11.5]]
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        precision: Precision = "ieee",
        batch_invariant: bool = False,
    ) -> None:
        Options(precision=precision).checked()
        super().__init__(in_features, out_features, bias, device, dtype)
        self.precision, self.batch_invariant = precision, batch_invariant

    def extra_repr(self) -> str:
        """Returns the sizes and options that `repr` shows for the layer."""
        return f"{super().extra_repr()}, {self._options_text()}"


def swap_linears(
    model: ModelT,
    *,
    precision: Precision | None = None,
    batch_invariant: bool | None = None,
    weights: WeightFormat | None = None,
    group: int | None = None,
    skip: Iterable[str] = (),
) -> ModelT:
    """Turns every `torch.nn.Linear` of a model into a `Linear`, in place, and optionally quantises the weights.

    Hugging Face's `Conv1D`, as in GPT-2, is swapped too, and so are its models' experts. The layers stay the same
    objects, so tied weights, hooks and optimisers keep working. Subclasses keep their own `forward`, since they may
    compute something else. A warning names the layers whose products stay with PyTorch: `nn.MultiheadAttention`, and
    any whose `forward` was replaced.

    Args:
        model: Any module, which may itself be a linear layer.
        precision, batch_invariant: As in `anygemm.matmul`. If one is None, a layer that is already swapped keeps its
            value, and the others get the default of `Linear`.
        weights: A format of `anygemm.quantize`, such as "int8" or "int4". Each weight is quantised and frozen, and its
            floats are dropped. That includes the weights of subclasses. A language model's output layer keeps 8 bits,
            and a tied embedding shares them. The routers of experts and peft's adapters stay floats, as do the
            trainable layers of a model whose weights are mostly frozen. If most of the model's bytes stay floats, a
            warning names the modules that hold them. Weights that have turned into floats since an earlier swap, as
            they do when an adapter is merged, are packed again.
        group: With `weights`, the number of consecutive weights that share a scale. In a linear layer, the default is
            32 for "int4" and 64 for "nf4". For experts and for the other formats, it is that of `anygemm.quantize`.
        skip: Patterns of module names, such as "lm_head" or "*.down_proj". Those modules are left as they are.

    Returns:
        `model` itself.

    Raises:
        ValueError: `precision` or `weights` is unknown, `precision` is "int8" or "fp8" with no quantised weights, a
            pattern matches nothing, the weights are already quantised in another way, or one holds NaN or infinity.
            The model is then unchanged.
        TypeError: `model` is not a module, or a weight to be quantised is not a plain parameter.

    Example:
        >>> import torch
        >>> from anygemm.torch import Linear, swap_linears
        >>> model = torch.nn.Sequential(torch.nn.Linear(256, 16), torch.nn.ReLU())
        >>> type(swap_linears(model)[0]) is Linear
        True
        >>> model[0].weight.nbytes, swap_linears(model, weights="int4")[0].weight.nbytes
        (16384, 2432)
        >>> model(torch.ones(3, 256)).shape
        torch.Size([3, 16])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    Options(precision="ieee" if precision is None else precision).checked()
    skipped = skipped_modules(model, globs := globs_in(skip))
    if weights is not None:
        quantise_layers(model, weights, group, skipped)
    has_packed_weights = any(map(is_packed, model.parameters()))
    if precision in QUANTISED_PRECISIONS and weights is None and not has_packed_weights:
        raise ValueError(f"precision={precision!r} is for quantised weights; give weights= too")
    swap_classes(model, skipped, precision, batch_invariant)
    if has_packed_weights and "transformers.modeling_utils" in sys.modules:
        with preparation():
            from anygemm.torch import pretrained
        options = {"group": group, "skip": globs or None, "precision": precision, "batch_invariant": batch_invariant}
        pretrained.enable_saving(model, weights=weights, **options)
    if weights is not None:
        warn_of_floats(model, skipped)
        for layer in (module for module in model.modules() if isinstance(module, Layer)):
            layer.is_in_quantised_model = True
    if bypassed := [name or "the model" for name, layer in model.named_modules() if _is_bypassed(layer, skipped)]:
        more = f" and {len(bypassed) - 4} more" * (len(bypassed) > 4)
        warnings.warn(
            f"PyTorch's own kernels still run {', '.join(bypassed[:4])}{more}: nn.MultiheadAttention, and a layer "
            "whose forward was replaced, bypass the swap",
            stacklevel=2,
        )
    return model


def swap_classes(
    model: nn.Module, skipped: set[nn.Module], precision: Precision | None, batch_invariant: bool | None
) -> None:
    """Makes each linear layer and module of experts run on anygemm, with those of the options that are not None."""
    options = {"precision": precision, "batch_invariant": batch_invariant}
    given = {option: value for option, value in options.items() if value is not None}
    for layer in (module for module in model.modules() if module not in skipped):
        if swapped := _swapped_class(type(layer)):
            layer.__class__ = swapped
            vars(layer).update(given)
            watch(layer)
        elif is_experts(layer):
            with preparation():
                from anygemm.torch import experts
            experts.swap(layer, **given)
        elif (
            isinstance(layer, nn.TransformerEncoderLayer) and _call_the_layers not in layer._forward_pre_hooks.values()
        ):
            layer.register_forward_pre_hook(_call_the_layers)


def _swapped_class(cls: type) -> type | None:
    """Returns the class that a layer of class `cls` is to get, or None if the layer is not to be swapped."""
    if cls in (nn.Linear, Linear):
        return Linear
    original = original_conv1d()
    if not issubclass(cls, original):
        return None
    with preparation():
        from anygemm.torch.conv1d import Conv1D
    return Conv1D if cls in (original, Conv1D) else None


def _call_the_layers(*_: Any) -> None:
    """A hook that does nothing, but makes an `nn.TransformerEncoderLayer` call its linear layers.

    In eval mode, an encoder layer that has no hook passes their weights to one fused kernel of PyTorch's.
    """


def _is_bypassed(layer: nn.Module, skipped: set[nn.Module]) -> bool:
    if layer in skipped:
        return False
    return isinstance(layer, nn.MultiheadAttention) or (isinstance(layer, Layer) and "forward" in vars(layer))
