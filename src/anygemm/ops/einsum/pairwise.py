"""Runs an einsum as a series of products of two operands. The series is cached for the operands' shapes and types.

An einsum whose intermediates would pass the caller's limit is cut into blocks along one index. Each block is an einsum
with the same subscripts. Its result is a part of the whole result, or a partial sum if the index is a summed one.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from anygemm import frameworks
from anygemm.call import dispatch, in_numpy
from anygemm.call.cache import remember
from anygemm.call.operation import Call, first_equal
from anygemm.core.options import Options
from anygemm.core.views import Shape, View
from anygemm.frameworks import ADAPTERS
from anygemm.frameworks.adapter import Adapter
from anygemm.frameworks.constants import beside, one_beside
from anygemm.frameworks.meaning import check_labels, labels_of, refuse_mask
from anygemm.ops.einsum.operation import Einsum
from anygemm.ops.einsum.pairing import BlockedEinsum, Pair, check_search, index_to_cut, is_path, limit_of, pairs_of
from anygemm.ops.einsum.rearranging import as_matmul
from anygemm.ops.einsum.subscripts import parse
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.errors import UnsupportedError
from anygemm.support.fork_safety import preparing

Form = tuple[Shape, Any]  # an array's shape and type
_MOST_BYTES = 1 << 56  # more than any machine can address


class PairStep(NamedTuple):
    """A `Pair`, with the call that computes it."""

    a: int  # `a` and `b` number the factors, as in `Pair`
    b: int | None
    call: Call
    shape: Shape


_SUM_OF_FIRST_AXIS = "z...->..."
_known: dict[tuple[Any, ...], list[PairStep] | BlockedEinsum] = {}  # the cache of `steps_for`


def run(subscripts: str, operands: Sequence[Any], out: Any, optimize: Any, options: Options) -> Any:
    """Computes an einsum directly. PyTorch's autograd and compiler do not see this call."""
    forms, has_numbers = [], False
    for array in operands if out is None else (*operands, out):
        if type(array) not in ADAPTERS or array is None:
            return _run_guests(subscripts, operands, out, optimize, options)
        forms.append((shape := array.shape, array.dtype))
        has_numbers = has_numbers or not shape
    if not (steps := steps_for(subscripts, forms, out is not None, optimize, options)):
        return _run_in_numpy(subscripts, operands, out, optimize, options.checked())
    operands = beside(operands) if has_numbers else operands
    if isinstance(steps, BlockedEinsum):
        return _run_blocks(steps, operands, out, optimize, options)
    return _run_steps(steps, operands, _multiply, out)


def _run_blocks(cut: BlockedEinsum, operands: Sequence[Any], out: Any, optimize: Any, options: Options) -> Any:
    """Runs a blocked einsum of arrays that have adapters. Each block writes a part of the result, or partial sums."""
    like, shape = max(operands, key=lambda each: frameworks.adapter_of(each).precedence), cut.equation.shape

    def part_of(array: Any, axis: int, place: slice | int) -> Any:
        return frameworks.adapter_of(array).part(array, axis, place)

    def empty(dtype: DType, shape: Shape) -> Any:
        return frameworks.adapter_of(like).allocator(like, View.dense(dtype, shape))(like)[0]

    if cut.axis < 0:
        sums = empty(cut.sum_type, (2, *shape))  # the total so far, and the latest block's sums
        wide = options._replace(dtype=cut.sum_type)
        for number, (_, block) in enumerate(cut.blocks(operands, part_of)):
            if number > 1:
                run(_SUM_OF_FIRST_AXIS, [sums], part_of(sums, 0, 0), True, wide)
            run(cut.subscripts, block, part_of(sums, 0, min(number, 1)), optimize, wide)
        return run(
            _SUM_OF_FIRST_AXIS, [sums], out, True, options if out is not None else options._replace(dtype=cut.dtype)
        )
    # A block must not overwrite what a later one reads, so `out` is written directly only if it overlaps no operand.
    is_apart = all(type(each) is type(out) is np.ndarray and not np.may_share_memory(each, out) for each in operands)
    result = out if is_apart else empty(cut.dtype, shape)
    for place, block in cut.blocks(operands, part_of):
        run(cut.subscripts, block, part_of(result, cut.axis, place), optimize, options)
    return result if out is None or is_apart else run("...", [result], out, True, options._replace(dtype=None))


def _run_in_numpy(subscripts: str, operands: Sequence[Any], out: Any, optimize: Any, options: Options) -> Any:
    """Hands an einsum of `object` or `longdouble` arrays, which no kernel takes, to NumPy."""
    in_numpy.check_options(options)
    equation = parse(subscripts, [operand.shape for operand in operands])
    numbers = [[list(equation.sizes).index(index) for index in term] for term in (*equation.inputs, equation.output)]
    arguments = [each for pair in zip(operands, numbers, strict=False) for each in pair]
    result = in_numpy.EINSUM(*arguments, numbers[-1], dtype=options.dtype, casting="same_kind", optimize=optimize)
    if out is not None:
        np.copyto(out, result)
    return out if out is not None else np.array(result, order="C") if equation.output else result


def run_in_library(
    library: Any,
    multiply: Callable[..., Any],
    subscripts: str,
    operands: Sequence[Any],
    optimize: Any,
    options: Options,
) -> Any:
    """Runs an einsum of arrays that `library` traces or differentiates. `multiply` takes a `Call`, A, and B or None."""
    # Under PyTorch's compiler a size may be a symbol. Its hint, an example value, is read instead, which does not tie
    # the graph to that size. That is safe because the products are valid for any sizes.
    forms = [(tuple(getattr(getattr(n, "node", n), "hint", n) for n in x.shape), x.dtype) for x in operands]
    if not (steps := steps_for(subscripts, forms, False, optimize, options)):
        raise UnsupportedError("object and longdouble contractions go to NumPy; compute the arrays first")
    if not isinstance(steps, BlockedEinsum):
        return _run_steps(steps, operands, multiply)
    contract = functools.partial(run_in_library, library, multiply)
    block_options = options._replace(dtype=steps.sum_type) if steps.axis < 0 else options
    blocks = steps.blocks(operands, Adapter.part)
    parts = [contract(steps.subscripts, block, optimize, block_options) for _, block in blocks]
    if steps.axis >= 0:
        return library.concatenate(parts, steps.axis)
    return contract("...", [functools.reduce(operator.add, parts)], True, options._replace(dtype=steps.dtype))


def _multiply(call: Call, a: Any, b: Any, out: Any = None) -> Any:
    return dispatch.run(call, (a, one_beside(a) if b is None else b, out))


def _run_steps(
    steps: Sequence[PairStep], operands: Sequence[Any], multiply: Callable[..., Any], out: Any = None
) -> Any:
    """Runs the steps in order, and returns the last one's result.

    `multiply` takes a `Call`, A, and B or None. For the last step it is also given `out`, if there is one.
    """
    values, last = list(operands), steps[-1]
    for step in steps:
        first, second, call, _ = step
        a, b, values[first] = values[first], None, None  # so that an intermediate is freed once it has been used
        if second is not None:
            b, values[second] = values[second], None
        if step is not last:
            try:
                values.append(multiply(call, a, b))
            except MemoryError:
                raise _too_large(step) from None
    return multiply(call, a, b) if out is None else multiply(call, a, b, out)


def _too_large(step: PairStep) -> MemoryError:
    dtype = step.call.options.dtype
    size = math.prod(step.shape, start=dtype.itemsize)
    return MemoryError(
        f"there is no room for an intermediate result of shape {step.shape} and type {dtype}, which takes "
        f"{size} bytes ({size / 2**30:.3g} GiB); another order, given as optimize=, may need less"
    )


def steps_for(
    subscripts: str, forms: Sequence[Form], has_out: bool, optimize: Any, options: Options
) -> list[PairStep] | BlockedEinsum:
    """Returns the steps of an einsum, or the way to cut it into blocks. The answer is cached.

    `forms` describes the operands, and then `out` if `has_out`. An empty list means that only NumPy can multiply these
    types.
    """
    key = subscripts, has_out, optimize is True or repr(optimize), options, *forms
    try:
        return _known[key]
    except (KeyError, TypeError):  # an option that cannot be hashed gets its own error below
        steps = _new_steps(subscripts, forms, has_out, optimize, options.checked())
    remember(_known, key, steps)
    return steps


@preparing
def _new_steps(
    subscripts: str, forms: Sequence[Form], has_out: bool, optimize: Any, options: Options
) -> list[PairStep] | BlockedEinsum:
    shapes, types = [tuple(shape) for shape, _ in forms], [dtypes.parse(dtype) for _, dtype in forms]
    count = len(forms) - has_out
    equation = parse(subscripts, shapes[:count])
    if has_out and shapes[-1] != equation.shape:
        raise ValueError(f"out has shape {shapes[-1]}, but the result's is {equation.shape}")
    check_search(optimize, count)
    if in_numpy.needs_numpy(types + [options.dtype] * (options.dtype is not None)):
        return []
    for number, dtype in enumerate(types[:count]):
        dtypes.require_number(dtype, f"operand {number}")
    is_fixed = options.batch_invariant and not is_path(optimize)  # sizes must not decide the order
    *earlier, last = pairs_of(equation, shapes[:count], False if is_fixed else optimize)

    def step(pair: Pair, dtype: DType | None) -> PairStep:
        return PairStep(
            pair.a, pair.b, first_equal(Call(Einsum(pair.indices), options._replace(dtype=dtype))), pair.shape
        )

    common = functools.reduce(dtypes.promote, types[:count])
    asked = types[-1] if has_out and options.dtype is None else options.dtype
    largest, limit = max(earlier, key=lambda pair: math.prod(pair.shape), default=None), limit_of(optimize)
    if largest and math.prod(largest.shape) > limit:
        index, length = index_to_cut(equation, largest, limit, may_cut_sums=not options.batch_invariant)
        dtype = types[-1] if has_out else common if asked is None else asked
        widest = common if asked is None else dtypes.promote(common, asked)
        return BlockedEinsum(
            equation, index, length, dtype, widest if dtypes.is_exact(widest) else dtypes.working(widest)
        )
    steps = [step(pair, _intermediate_type(pair, common, asked, options.dtype is not None)) for pair in earlier]
    for each in steps:
        if math.prod(each.shape) > _MOST_BYTES:
            raise _too_large(each)
    return [*steps, step(last, common if earlier and asked is None else options.dtype)]


def _intermediate_type(pair: Pair, common: DType, asked: DType | None, is_explicit: bool) -> DType:
    """Returns the type of an intermediate, which is normally the common type of the operands and the result.

    A float narrower than float32 is widened to float32, so that it neither overflows nor loses the bits that a later
    cancellation needs. It stays narrow if the caller gave `dtype` explicitly, except in a sum of one operand, which is
    small.
    """
    dtype = common if asked is None else dtypes.promote(common, asked)
    is_widened = not dtypes.is_exact(dtype) and (pair.b is None or not is_explicit)
    return dtypes.working(dtype) if is_widened else dtype


def _run_guests(subscripts: str, operands: Sequence[Any], out: Any, optimize: Any, options: Options) -> Any:
    """Runs an einsum in which some array has no adapter, such as a list or an array of Dask or JAX."""
    _check_labels(subscripts, operands)
    if deferred := [each for each in operands if frameworks.is_deferred(each)]:
        if out is not None:
            raise ValueError("out cannot be used with Dask arrays, or while JAX traces the call; use the result")
        for number, each in enumerate(operands):
            refuse_mask(each, f"operand {number}")
        library = _dask_or_jax(deferred[0])
        multiply = functools.partial(as_matmul, library, _multiply)
        return run_in_library(library, multiply, subscripts, list(map(library.asarray, operands)), optimize, options)
    guests = [
        frameworks.guest_of(each, f"operand {number}", follows_numpy=True) for number, each in enumerate(operands)
    ]
    target = None if out is None else frameworks.guest_of(out, "out").native
    result = run(subscripts, [guest.native for guest in guests], target, optimize, options)
    # As in `numpy.einsum`, an operand that is a subclass of ndarray does not give its class to the result.
    kinds = [guest for guest, each in zip(guests, operands, strict=True) if not isinstance(each, np.ndarray)]
    return frameworks.in_leading_kind(result, kinds) if out is None else out


@preparing
def _dask_or_jax(array: Any) -> Any:
    """The module of NumPy-like functions for an array that has no values yet."""
    if frameworks.is_lazy(array):
        import dask.array

        return dask.array
    import jax.numpy

    return jax.numpy


def _check_labels(subscripts: str, operands: Sequence[Any]) -> None:
    """Raises UnsupportedError if axes that share an index have labels, such as pandas's, that do not line up."""
    if any(map(labels_of, operands)):
        terms, output, sizes = parse(subscripts, [np.shape(each) for each in operands])
        axes = [(f"operand {number}", each, terms[number][::-1]) for number, each in enumerate(operands)]
        check_labels(axes, [index for index in sizes if sizes[index] == 1 and index not in output])
