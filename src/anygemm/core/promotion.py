"""Decides the types of a call: the result's, the accumulator's, and the type of each step of the epilogue.

The rules extend NumPy's, and docs/reference/accuracy.md lists the accumulators. A type is *exact* if it is an integer
or bool. A formula is *traced* if it comes from a Python function that the caller gave as the epilogue.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anygemm.core.algebra import ORDINARY, Algebra
from anygemm.core.views import View
from anygemm.epilogue.builder import Symbol
from anygemm.epilogue.expression import Expression
from anygemm.epilogue.formula import Formula
from anygemm.epilogue.typed_formula import Element, build_formula
from anygemm.support import dtypes
from anygemm.support.dtypes import BOOL, COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, INT32, INT64, DType


class Types(NamedTuple):
    result: DType
    accumulator: DType
    epilogue: Expression
    operands_read: tuple[int, ...]  # for each operand that `epilogue` reads, its index among the formula's operands
    algebra: Algebra = ORDINARY

    def sums_only(self) -> "Types":
        """Returns the types for a part of the product that stores its raw sums, with no epilogue."""
        return Types(self.accumulator, self.accumulator, Expression.plain(self.accumulator), (), self.algebra)


def decide_types(
    a: View,
    b: View,
    out: View | None,
    operands: Sequence[View],
    formula: Formula,
    dtype: DType | None,
    has_float64: bool,
) -> Types:
    """Returns the types for `formula(a @ b)`. `dtype` is the result type that the caller asked for, if any."""
    # The only size that matters is K, and only through the bits that an integer sum may need. The cache is keyed by
    # those bits and not by shapes, so a call with a new shape usually finds its types there.
    magnitudes = (_magnitude(view.dtype) for view in (a, b))
    sum_bits = (math.prod(a.shape[-1:]) * math.prod(magnitudes)).bit_length()
    read = tuple(view.element for view in operands)
    # An array with no dimensions counts as a Python number, which takes on the type of what it is combined with.
    doubles = tuple(bool(view.shape) and dtypes.native(view.dtype) in (FLOAT64, COMPLEX128) for view in operands)
    stored = out.element if out else None
    return _decide(a.element, b.element, stored, read, formula, dtype, has_float64, sum_bits, doubles)


@functools.lru_cache(maxsize=1024)
def _decide(
    a: Element,
    b: Element,
    out: Element | None,
    operands: tuple[Element, ...],
    formula: Formula,
    dtype: DType | None,
    has_float64: bool,
    sum_bits: int,
    doubles: tuple[bool, ...],
) -> Types:
    """Does the work of `decide_types`, from arguments that can be hashed.

    `sum_bits` is the bits in the largest possible integer sum. `doubles` says of each operand of the epilogue whether
    it is an array of float64 or complex128.
    """
    named = zip(("a", "b", "out", *formula.operand_names), (a, b, out, *operands), strict=True)
    for name, given in [(name, view.dtype) for name, view in named if view] + [
        ("dtype", BOOL if dtype is None else dtype)
    ]:
        dtypes.require_number(given, name)
    stored = dtypes.native(out.dtype) if out else dtype
    requested = dtype if dtype is not None else stored
    promoted = dtypes.promote(a.dtype, b.dtype)
    is_exact = dtypes.is_exact(a.dtype) and dtypes.is_exact(b.dtype)
    wants_exact = requested is not None and dtypes.is_exact(requested)

    def value_with(accumulator: DType, real: DType, in_floats: bool = False) -> Symbol:
        negated = a.negate != b.negate
        return build_formula(
            formula, accumulator, operands, real, negated=negated, whole_is_int=wants_exact, in_floats=in_floats
        )

    # A first pass only finds out what kind of number the formula gives, and whether floats are involved on the way.
    draft = value_with(INT32 if is_exact else dtypes.working(promoted), FLOAT32)
    outline, operands_read = draft.build.expression(draft)
    uses_floats = any(not dtypes.is_exact(node.dtype) for node in outline.nodes)
    if requested is None and is_exact and not dtypes.is_exact(draft.dtype):
        # Integer sums that are combined with floats give float64, as in NumPy. But if A and B both have 8 bits, they
        # are taken to belong to a quantised model, and give float32 unless the epilogue reads a float64 array.
        is_wide = has_float64 and (any(doubles) or max(a.dtype.itemsize, b.dtype.itemsize) > 1)
        narrow = COMPLEX64 if draft.dtype.kind == "c" else FLOAT32
        requested = value_with(INT32, FLOAT64, in_floats=not formula.is_traced).dtype if is_wide else narrow
    elif requested is None:
        requested = promoted
    elif dtype is None:
        _check_cast(promoted if is_exact or draft.dtype != BOOL else BOOL, requested, formula)
    if requested == BOOL and BOOL not in (promoted, draft.dtype):
        raise TypeError(f"a product of {promoted} cannot have a bool result; compare it in an epilogue")

    is_double = requested in (FLOAT64, COMPLEX128) or promoted in (FLOAT64, COMPLEX128)
    # The epilogue does any float arithmetic in the type `real`.
    needs_float64 = any(doubles[index] for index in operands_read) or (is_exact and dtypes.is_exact(requested))
    real = FLOAT64 if is_double or (needs_float64 and has_float64) else FLOAT32
    stays_exact = is_exact and dtypes.is_exact(requested) and not uses_floats
    if not is_exact:
        accumulator = np.promote_types(dtypes.working(promoted), FLOAT64 if is_double else FLOAT32)
    elif stays_exact:
        accumulator = _integer_sums(a.dtype, b.dtype, requested)
    else:
        accumulator = _sums_for_floats(a.dtype, b.dtype, sum_bits, real, formula.is_traced, has_float64)

    value = value_with(accumulator, real, in_floats=not stays_exact and not formula.is_traced)
    build = value.build
    value = build.for_store(value, requested)
    if stored is not None and stored != requested:
        _check_cast(requested, stored, formula)
        value = build.for_store(build.astype(value, requested), stored)
    if out and out.conjugate:
        value = build.apply("conjugate", value)
    if out and out.negate:
        value = -value
    return Types(requested if stored is None else stored, accumulator, *build.expression(value))


def _check_cast(source: DType, target: DType, formula: Formula) -> None:
    """Raises NumPy's own TypeError if a cast breaks NumPy's "same_kind" rule.

    A cast from signed to unsigned is allowed after an epilogue, since the epilogue may well bring the sums into range.
    """
    loses_sign = source.kind == "i" and target.kind == "u" and len(formula.terms) == 1
    if dtypes.rank(source) > dtypes.rank(target) + (formula.is_traced and target == BOOL) or loses_sign:
        raise TypeError(
            f"Cannot cast ufunc 'matmul' output from {source} to out's {target} with casting rule 'same_kind'"
            + f"; pass dtype={target} to convert it" * (target in dtypes.INTEGERS and source.kind != "c")
        )


def _integer_sums(a: DType, b: DType, result: DType) -> DType:
    """Returns an integer accumulator that is wide enough for the sums to be exact, modulo the result type's range."""
    size = max(a.itemsize, b.itemsize, result.itemsize, 4)
    operands_unsigned = "i" not in (a.kind, b.kind) and max(a.itemsize, b.itemsize) > 1
    is_unsigned = operands_unsigned and any(each.kind == "u" and each.itemsize == size for each in (a, b, result))
    return np.dtype(f"{'u' if is_unsigned else 'i'}{size}")


def _sums_for_floats(a: DType, b: DType, sum_bits: int, real: DType, is_traced: bool, has_64_bits: bool) -> DType:
    """Returns the accumulator for integer sums that will be converted to floats, and so should not wrap or round."""
    if sum_bits < 32:
        return INT32
    if is_traced:
        # The caller's function may shift or mask the sum, so it stays an integer. BOOL asks for no more width than A
        # and B have.
        return _integer_sums(a, b, INT64 if has_64_bits else BOOL)
    if not has_64_bits:
        return real
    return INT64 if 53 < sum_bits < 64 else FLOAT64  # float64 is exact up to 53 bits, and never wraps


def _magnitude(dtype: DType) -> int:
    """Returns the largest magnitude of an integer type or of bool, and 0 for any other type."""
    bits = 8 * dtype.itemsize
    return {"b": 1, "i": 2 ** (bits - 1), "u": 2**bits - 1}[dtype.kind] if dtypes.is_exact(dtype) else 0
