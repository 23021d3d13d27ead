"""A linear layer on anygemm's kernels, and the function that gives a model such layers."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from anygemm import api
from anygemm.planning.recipe import Recipe
from anygemm.problem.problem import Precision
from anygemm.torch.routing import autocast

ModelT = TypeVar("ModelT", bound=nn.Module)


class Linear(nn.Linear):
    """`torch.nn.Linear`, with the same parameters and `state_dict`, and the bias fused into the product.

    Args:
        int8: Multiply in int8, with one scale for each row of the input and of the weight. For inference only.
        precision, batch_invariant: As in `anygemm.matmul`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        int8: bool = False,
        precision: Precision = "ieee",
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._configure(int8, precision, batch_invariant)

    def _configure(self, int8: bool, precision: Precision, batch_invariant: bool) -> None:
        self.int8, self.precision, self.batch_invariant = int8, precision, batch_invariant
        # The float weight stays the parameter. These are derived from it, so they stay out of the state_dict.
        self.register_buffer("_int8_weight", None, persistent=False)
        self.register_buffer("_weight_scale", None, persistent=False)
        if int8:
            self._quantise_weight()

    def forward(self, x: Tensor) -> Tensor:
        if self.int8:
            return self._int8_forward(x)
        weight, bias = self.weight.T, self.bias
        if bias is None:
            return api.matmul(x, weight, precision=self.precision, batch_invariant=self.batch_invariant)
        return api.gemm(x, weight, bias=bias, precision=self.precision, batch_invariant=self.batch_invariant)

    def _int8_forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() and (x.requires_grad or self.weight.requires_grad):
            raise RuntimeError(
                "an int8 Linear has no gradient; call it under torch.no_grad() or torch.inference_mode()"
            )
        if not torch.compiler.is_compiling() and self._quantised_from != self._weight_state():
            self._quantise_weight()
        rows, row_scale = _quantised(x)
        return api.gemm(
            rows,
            self._int8_weight.T,
            scale_a=row_scale,
            scale_b=self._weight_scale,
            bias=self.bias,
            dtype=autocast(x).dtype,
            batch_invariant=self.batch_invariant,
        )

    def _weight_state(self) -> tuple[Any, ...]:
        """Changes when the weight is replaced, moved, converted or updated in place."""
        weight = self.weight
        return weight.data_ptr(), weight.dtype, 0 if weight.is_inference() else weight._version

    def _quantise_weight(self) -> None:
        self._int8_weight, scale = _quantised(self.weight.detach())
        self._weight_scale = scale.squeeze(1)
        self._quantised_from = self._weight_state()

    # A compiled forward cannot notice by itself that the weight has changed, so these two tell it.
    def _apply(self, *args: Any, **kwargs: Any) -> "Linear":
        super()._apply(*args, **kwargs)
        if self.int8:
            self._quantise_weight()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.int8:
            self._quantise_weight()

    def extra_repr(self) -> str:
        options = f", int8={self.int8}, precision={self.precision!r}, batch_invariant={self.batch_invariant}"
        return super().extra_repr() + options


def _quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each row as int8, and its scale. A row that holds NaN or infinity gets such a scale, and so passes it on."""
    x = x.float()
    largest = x.abs().amax(-1, keepdim=True) if x.shape[-1] else x.sum(-1, keepdim=True)  # amax refuses empty rows
    scale = (largest / 127).clamp_min_(torch.finfo(torch.float32).tiny)
    return (x / scale).round_().to(torch.int8), scale


def swap_linears(
    model: ModelT, *, int8: bool = False, precision: Precision = "ieee", batch_invariant: bool = False
) -> ModelT:
    """Turns every `torch.nn.Linear` of a model into a `Linear` with these options, in place, and returns the model.

    The layers stay the same objects, so tied weights, hooks and optimisers keep working. Subclasses of
    `torch.nn.Linear` are left alone, since they may compute something else.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    Recipe(precision=precision).checked()
    for layer in model.modules():
        if type(layer) in (nn.Linear, Linear):
            layer.__class__ = Linear
            layer._configure(int8, precision, batch_invariant)
    return model
