"""Runs an einsum as its products, in turn. Which they are is worked out once for the operands' shapes and types."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygemm import dispatch, interop
from anygemm.errors import UnsupportedError
from anygemm.interop import ADAPTERS
from anygemm.interop.constants import beside, one_beside
from anygemm.interop.rearranging import as_matmul
from anygemm.planning import fallback
from anygemm.planning.cache import remember
from anygemm.preparation import import_whole, preparing
from anygemm.problem import dtypes
from anygemm.problem.dtypes import DType
from anygemm.problem.formula import PLAIN
from anygemm.problem.pairing import Pair, pairs_of
from anygemm.problem.recipe import DEFAULTS, Recipe, first_equal
from anygemm.problem.subscripts import parse
from anygemm.problem.views import Shape

Form = tuple[Shape, Any]  # of an array: its shape and its type
_MOST_BYTES = 1 << 56  # more than any machine can address


class PairStep(NamedTuple):
    a: int  # as in `Pair`
    b: int | None
    recipe: Recipe
    shape: Shape


_known: dict[tuple[Any, ...], list[PairStep]] = {}
sole_products: dict[str, Recipe] = {}  # by subscripts: the latest that was all of a call with no options


def run(subscripts: str, operands: Sequence[Any], out: Any, optimize: Any, options: tuple[Any, ...]) -> Any:
    """`options` follow the formula in a recipe."""
    forms, has_numbers = [], False
    for array in operands if out is None else (*operands, out):
        if type(array) not in ADAPTERS or array is None:
            return _run_guests(subscripts, operands, out, optimize, options)
        forms.append((shape := array.shape, array.dtype))
        has_numbers = has_numbers or not shape
    if not (steps := steps_for(subscripts, forms, out is not None, optimize, options)):
        return fallback.contraction(subscripts, operands, out, optimize, Recipe(PLAIN, *options).checked())
    if len(steps) == 1 and options == DEFAULTS[1 : len(options) + 1]:
        remember(sole_products, subscripts, steps[0].recipe)
    return run_steps(steps, beside(operands) if has_numbers else operands, _multiply, out)


def _multiply(recipe: Recipe, a: Any, b: Any, out: Any = None) -> Any:
    return dispatch.run(recipe, (a, one_beside(a) if b is None else b, out))


def run_steps(steps: Sequence[PairStep], operands: Sequence[Any], multiply: Callable[..., Any], out: Any = None) -> Any:
    """`multiply` takes a recipe, A, and B or None; and then `out`, if there is one."""
    values, last = list(operands), steps[-1]
    for step in steps:
        first, second, recipe, _ = step
        a, b, values[first] = values[first], None, None  # so that an intermediate is freed once it has been used
        if second is not None:
            b, values[second] = values[second], None
        if step is not last:
            try:
                values.append(multiply(recipe, a, b))
            except MemoryError:
                raise _too_large(step) from None
    return multiply(recipe, a, b) if out is None else multiply(recipe, a, b, out)


def _too_large(step: PairStep) -> MemoryError:
    size = math.prod(step.shape, start=step.recipe.dtype.itemsize)
    return MemoryError(
        f"there is no room for an intermediate result of shape {step.shape} and type {step.recipe.dtype}, which takes "
        f"{size} bytes ({size / 2**30:.3g} GiB); another order, given as optimize=, may need less"
    )


def steps_for(
    subscripts: str, forms: Sequence[Form], has_out: bool, optimize: Any, options: tuple[Any, ...]
) -> list[PairStep]:
    """`forms` ends with that of any `out`. There are no steps if the types are NumPy's to multiply."""
    key = subscripts, has_out, optimize is True or repr(optimize), options, *forms
    try:
        return _known[key]
    except (KeyError, TypeError):  # an option that cannot be hashed gets its own error below
        steps = _new_steps(subscripts, forms, has_out, optimize, Recipe(PLAIN, *options).checked())
    remember(_known, key, steps)
    return steps


@preparing()
def _new_steps(subscripts: str, forms: Sequence[Form], has_out: bool, optimize: Any, recipe: Recipe) -> list[PairStep]:
    shapes, types = [tuple(shape) for shape, _ in forms], [dtypes.parse(dtype) for _, dtype in forms]
    count = len(forms) - has_out
    equation = parse(subscripts, shapes[:count])
    if has_out and shapes[-1] != equation.shape:
        raise ValueError(f"out has shape {shapes[-1]}, but the result's is {equation.shape}")
    if fallback.has_its_types(types + [recipe.dtype] * (recipe.dtype is not None)):
        return []
    for number, dtype in enumerate(types[:count]):
        dtypes.require_number(dtype, f"operand {number}")
    is_fixed = recipe.batch_invariant and not isinstance(optimize, (list, tuple))  # sizes must not decide the order
    *earlier, last = pairs_of(equation, shapes[:count], False if is_fixed else optimize)

    def step(pair: Pair, dtype: DType | None) -> PairStep:
        return PairStep(pair.a, pair.b, first_equal(recipe._replace(dtype=dtype, indices=pair.indices)), pair.shape)

    common = functools.reduce(dtypes.promote, types[:count])
    asked = types[-1] if has_out and recipe.dtype is None else recipe.dtype
    steps = [step(pair, _intermediate_type(pair, common, asked, recipe.dtype is not None)) for pair in earlier]
    for each in steps:
        if math.prod(each.shape) > _MOST_BYTES:
            raise _too_large(each)
    return [*steps, step(last, common if earlier and asked is None else recipe.dtype)]


def _intermediate_type(pair: Pair, common: DType, asked: DType | None, is_explicit: bool) -> DType:
    """float16 has so little range that a value could overflow on its way. A plain sum is small, so it is kept wide."""
    dtype = common if asked is None else dtypes.promote(common, asked)
    is_widened = not dtypes.is_exact(dtype) and (pair.b is None or (dtype == dtypes.FLOAT16 and not is_explicit))
    return dtypes.working(dtype) if is_widened else dtype


def _run_guests(subscripts: str, operands: Sequence[Any], out: Any, optimize: Any, options: tuple[Any, ...]) -> Any:
    if deferred := [each for each in operands if interop.is_deferred(each)]:
        if out is not None:
            raise ValueError("out cannot be used with Dask arrays, or while JAX traces the call; use the result")
        library = import_whole("dask.array" if interop.is_lazy(deferred[0]) else "jax.numpy")
        arrays = list(map(library.asarray, operands))
        if not (steps := steps_for(subscripts, [(x.shape, x.dtype) for x in arrays], False, optimize, options)):
            raise UnsupportedError("object and longdouble contractions go to NumPy; compute the arrays first")
        return run_steps(steps, arrays, functools.partial(as_matmul, library, _multiply))
    guests = [interop.guest_of(each, f"operand {number}") for number, each in enumerate(operands)]
    target = None if out is None else interop.guest_of(out, "out").native
    result = run(subscripts, [guest.native for guest in guests], target, optimize, options)
    # As in NumPy, a subclass of its arrays does not wrap the result.
    kinds = [guest for guest, each in zip(guests, operands, strict=True) if not isinstance(each, np.ndarray)]
    return interop.in_leading_kind(result, kinds) if out is None else out
