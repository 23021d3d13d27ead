"""The types of the arguments that several public functions share.

Each product has two overloads. The first tells a type checker that NumPy arrays give a NumPy array, and the second
takes anything and gives `Any`. Both take their keywords from the TypedDicts here, which must therefore list the same
keywords as the functions themselves.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, TypeVar

from anygemm.core.problem import Precision
from anygemm.generators.family import Device, Family
from anygemm.ops.matmul.algebras import Semiring
from anygemm.ops.reduce.operation import ReduceName

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
DeviceLike = str | Device | None
KernelLike = str | Family[Any] | None

# In a second overload these stand for "anything". Plain `Any` will not do. An argument whose type contains `Any`, such
# as `NDArray[Any]`, matches both overloads, and mypy then gives `Any` unless the parameter has the same type in both.
# A type variable takes the argument's own type, and so makes the two the same. For that reason, too, the second
# overload repeats the other members of a union, as in `AnyB | Packed`.
AnyA = TypeVar("AnyA")
AnyB = TypeVar("AnyB")
AnyOut = TypeVar("AnyOut")


class OptionKeywords(TypedDict, total=False):
    """The six options that every product takes. `matmul` describes them."""

    dtype: Any
    device: DeviceLike
    kernel: KernelLike
    precision: Precision
    memory: int | None
    batch_invariant: bool


class MatmulKeywords(OptionKeywords, total=False):
    """The keywords of `matmul`, except `out`."""

    semiring: Semiring | None
    modulus: int | None


class GemmKeywords(OptionKeywords, total=False):
    """The keywords of `gemm`, except `out`, which affects the type of the result."""

    alpha: Any
    beta: Any
    scale_a: Any
    scale_b: Any
    bias: Any
    activation: Activation | None
    epilogue: Callable[..., Any] | None
    operands: Sequence[Any]
    reduce: ReduceName | None


def single_out(out: Any) -> Any:
    """Unwraps an `out` that is given as a tuple of one array, as NumPy's ufuncs allow."""
    return out[0] if type(out) is tuple and len(out) == 1 else out
