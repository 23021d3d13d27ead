"""Runs products inside `jax.jit`, `grad` and `vmap`.

A product is traced as a callback, to which XLA later passes its buffers. Its gradients are more products of the same
kind.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from anygemm.call import dispatch
from anygemm.call.operation import Call, Operation
from anygemm.core.normalise import CallArrays, array_names, normalise_matmul
from anygemm.core.options import Options
from anygemm.core.slots import FIRST_OPERAND_SLOT, OUT_SLOT
from anygemm.core.views import FACTORS, View, scale_like_result
from anygemm.epilogue.derivatives import Pullback, Recording
from anygemm.epilogue.formula import PLAIN, Formula
from anygemm.epilogue.tracing import gemm_formula
from anygemm.frameworks import xla
from anygemm.frameworks.array import OwnArray
from anygemm.frameworks.meaning import check_product_labels, refuse_mask


def traced_product(
    matmul: Callable[[Formula], Operation],
    formula: Formula,
    options: Options,
    arrays: Sequence[Any],
    scalars: Sequence[Any],
) -> Any:
    """Returns the product of arrays that JAX is tracing. `matmul` makes the operation that the callbacks will run."""
    if arrays[OUT_SLOT] is not None:
        raise ValueError("out cannot be used while JAX traces the call; use the result")
    check_product_labels(arrays, array_names(formula))
    for name, array in zip(array_names(formula), arrays, strict=True):
        refuse_mask(array, name)
        if isinstance(array, OwnArray):
            raise TypeError(f"{name} is an anygemm.{type(array).__name__}, which JAX cannot trace; pass a JAX array")
    given = [jnp.asarray(each) for each in (*arrays[:OUT_SLOT], *arrays[FIRST_OPERAND_SLOT:])]
    return _product(_Constants(matmul, formula, options, tuple(scalars)), *(_varying_as(given, each) for each in given))


def _varying_as(arrays: Sequence[Any], value: Any) -> Any:
    """Inside `shard_map`, marks a value as differing between devices along every mesh axis that any of the arrays does.

    JAX then sums the gradient of a replicated weight over those axes, as it does for its own operators.
    """
    axes = frozenset().union(*map(_varying_axes, arrays)) - _varying_axes(value)
    return jax.lax.pcast(value, tuple(sorted(axes)), to="varying") if axes else value


def _varying_axes(array: Any) -> frozenset[str]:
    return getattr(getattr(jax.typeof(array), "mat", None), "varying", frozenset())


class _Constants(NamedTuple):
    """The parts of a product that JAX does not differentiate."""

    matmul: Callable[[Formula], Operation]
    formula: Formula
    options: Options
    scalars: tuple[Any, ...] = ()


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(constants: _Constants, a: Any, b: Any, *operands: Any) -> Any:
    matmul, formula, options, scalars = constants
    views = [View.dense(each.dtype, each.shape) for each in (a, b, *operands)]
    result = normalise_matmul(formula, options, CallArrays([*views[:OUT_SLOT], None, *views[OUT_SLOT:]])).result
    stored = jax.ShapeDtypeStruct(result.shape, jax.dtypes.canonicalize_dtype(result.dtype))
    if 0 in result.shape:
        return _varying_as([a], jnp.zeros(stored.shape, stored.dtype))
    typed = Call(matmul(formula), options._replace(dtype=result.dtype))

    def multiply(context: Any, out: Any, *buffers: Any) -> None:
        target, a, b, *operands = xla.arrays_of(context, (out, *buffers))
        dispatch.run(typed, (a, b, target, *operands), scalars)

    return _varying_as([a], buffer_callback(multiply, stored, vmap_method="sequential")(a, b, *operands))


def _forward(constants: _Constants, *arrays: Any) -> tuple[Any, tuple[Any, ...]]:
    return _product(constants, *arrays), arrays


def _backward(constants: _Constants, arrays: tuple[Any, ...], cotangent: Any) -> tuple[Any, ...]:
    """Returns the gradients of A, B and every operand. XLA drops those that nobody asked for.

    A `Pullback` follows PyTorch's convention for complex gradients, which are the conjugates of JAX's.
    """
    (matmul, formula, options, scalars), (a, b, *operands) = constants, arrays
    if not jnp.issubdtype(cotangent.dtype, jnp.inexact):
        return (None,) * len(arrays)
    options, names = options._replace(kernel=None), formula.operand_names
    # `stretched` holds the operands, in shapes that broadcast against the result.
    stretched = [
        scale_like_result(each, a, b) if name in FACTORS else each for name, each in zip(names, operands, strict=True)
    ]

    def through_formula(argument: int, is_summed: bool) -> Any:
        """Returns the gradient of one argument of the epilogue, in the result's shape.

        Argument 0 is `a @ b`, and the operands follow. `is_summed` says that the caller will sum the gradient over
        broadcast axes. The gradient is the epilogue of another product of A and B, whose alpha is 0 if `a @ b` is not
        needed.
        """
        function = Pullback(Recording(formula, scalars), argument)
        reads_sum, is_unchanged = function.reach()
        if is_unchanged:
            return cotangent
        # A narrow gradient is computed in float32. float16 and float8 have so little range that it could overflow or
        # vanish. bfloat16 has the range, and is kept unless the values are still to be summed.
        is_roomy = cotangent.dtype == jnp.bfloat16 and not is_summed
        dtype = cotangent.dtype if is_roomy or cotangent.dtype.itemsize >= 4 else np.dtype(np.float32)
        inputs = *stretched, cotangent.conj()
        inner, _, numbers = gemm_formula(int(reads_sum), None, None, 1, None, None, None, function, inputs)
        typed = _Constants(matmul, inner, options._replace(dtype=dtype), tuple(numbers))
        return _product(typed, a, b, *inputs).conj()

    gradient = through_formula(0, is_summed=False)
    # From here on a vector is a matrix of one row or column.
    lhs, rhs = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    gradient = gradient[..., None] if b.ndim == 1 else gradient
    gradient = gradient[..., None, :] if a.ndim == 1 else gradient
    plain = _Constants(matmul, PLAIN, options)
    found = [_summed_product(plain, gradient, rhs.mT, lhs), _summed_product(plain, lhs.mT, gradient, rhs)]
    for argument, like in enumerate(stretched, 1):
        whole = through_formula(argument, is_summed=like.shape != cotangent.shape)
        found.append(whole.sum(_broadcast_axes(like.shape, whole.shape)))
    return tuple(map(_as_gradient, found, arrays))


_product.defvjp(_forward, _backward)


def _broadcast_axes(shape: tuple[int, ...], whole: tuple[int, ...]) -> list[int]:
    """Returns the axes of `whole` along which an array of `shape` has length 1, or which it lacks."""
    return [axis for axis, size in enumerate((1,) * (len(whole) - len(shape)) + shape) if size == 1]


def _summed_product(plain: _Constants, left: Any, right: Any, like: Any) -> Any:
    """Returns `left @ right`, summed over the batch axes that `like` was broadcast along, as the gradient of `like`.

    Those axes are folded into K, so one product does the summing. Returns None if `like` holds integers or bools.
    """
    if not jnp.issubdtype(like.dtype, jnp.inexact):
        return None
    count = max(left.ndim, right.ndim) - 2
    left, right = (each[(None,) * (count + 2 - each.ndim)] for each in (left, right))
    summed = _broadcast_axes(like.shape[:-2], left.shape[:-2])
    kept = [axis for axis in range(count) if axis not in summed]
    left = jax.lax.collapse(left.transpose(*kept, count, *summed, count + 1), len(kept) + 1)
    right = jax.lax.collapse(right.transpose(*kept, *summed, count, count + 1), len(kept), -1)
    is_complex = jnp.iscomplexobj(left) or jnp.iscomplexobj(right)
    options = plain.options._replace(dtype=None if is_complex else like.dtype)
    return _product(plain._replace(options=options), left, right)


def _as_gradient(found: Any, like: Any) -> Any:
    """Gives a gradient the type and shape of `like`. Returns None if `like` holds integers or bools."""
    if not jnp.issubdtype(like.dtype, jnp.inexact):
        return None
    return (found if jnp.iscomplexobj(like) else found.real).astype(like.dtype).reshape(like.shape)
