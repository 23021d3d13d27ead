"""Sorts the arguments of `gemm` and its relatives into a `Call`, arrays and scalars.

A call's *terms* are the values that its epilogue reads: those in `TERM_NAMES`, and then the operands of the caller's
own epilogue function. Each is a number, an array or None. *Recording* traces the epilogue on the terms, to get a
`Formula`.
"""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anygemm import frameworks
from anygemm.call.cache import remember
from anygemm.call.operation import Call, first_equal
from anygemm.core.options import Options
from anygemm.core.slots import FIRST_OPERAND_SLOT
from anygemm.epilogue.fingerprints import UnknowableError, fingerprint, number_key
from anygemm.epilogue.formula import Formula
from anygemm.epilogue.tracing import NUMBERS, gemm_formula
from anygemm.ops.matmul.operation import Matmul

# The terms that every call has, in order.
TERM_NAMES = ("alpha", "scale_a", "scale_b", "beta", "c", "bias")
MAX_OPERANDS = 16  # the most operands that the caller's epilogue function may take

# The call, a function that picks the call's arrays out of (a, b, out, *terms), and the call's scalars.
Sorted = tuple[Call, Callable[[tuple[Any, ...]], tuple[Any, ...]], list[Any]]

_recorded: dict[tuple[Any, ...], Sorted] = {}  # the cache of `sort_arguments`


def _as_number(value: Any, name: str) -> Any:
    """Converts a host array of no dimensions to a number, which suits operands on any device. Other values stay."""
    if getattr(value, "ndim", 1) != 0 or isinstance(value, np.generic) or frameworks.is_deferred(value):
        return value
    array = frameworks.native(value, name)
    return frameworks.to_numpy(array)[()] if frameworks.adapter_of(array).runtime(array).device.is_host else value


def _form(term: Any) -> Any:
    """Returns a key for all that recording depends on in a term: a number's type and value, or `...` for an array.

    Raises UnknowableError for an array of no dimensions, which may have to be read as a number at every call.
    """
    if isinstance(term, NUMBERS):
        return number_key(term)
    if getattr(term, "ndim", 0) == 0:
        raise UnknowableError
    return ...


def layer_terms(bias: Any) -> tuple[Any, ...]:
    """Returns the terms of `a @ b + bias`, where `bias` may be None."""
    return 1, None, None, 1, None, bias


def terms_of(alpha: Any, scale_a: Any, scale_b: Any, beta: Any, c: Any, bias: Any, operands: Any) -> tuple[Any, ...]:
    """Checks `operands`, and returns `gemm`'s arguments as a tuple of terms."""
    if not isinstance(operands, (tuple, list)):
        raise TypeError(f"operands must be a tuple of arrays, not a {type(operands).__name__}; write operands=(x,)")
    if len(operands) > MAX_OPERANDS:
        raise ValueError(f"{len(operands)} operands were given; the limit is {MAX_OPERANDS}")
    return alpha, scale_a, scale_b, beta, c, bias, *operands


def sort_arguments(
    terms: Sequence[Any],
    activation: str | None,
    epilogue: Callable[..., Any] | None,
    options: Options,
    forms: Sequence[Any] = (),
) -> Sorted:
    """Returns the call, the function that picks its arrays, and its scalars, from a cache where possible.

    Recording takes longer than a small product, so it is not repeated while the function and the numbers are the same.
    A caller that has a quicker way than `_form` to tell its terms apart may pass its own key as `forms`.
    """
    try:
        forms = forms or [term if term is None or type(term) is int else _form(term) for term in terms]
        function = None if epilogue is None else fingerprint(epilogue)
        return _recorded[key := (activation, function, options, *forms)]
    except KeyError:
        is_repeatable = True
    except (UnknowableError, TypeError):  # an option that cannot be hashed gets its own error later
        is_repeatable = False
    if not is_repeatable:
        names = term_names(len(terms) - len(TERM_NAMES))
        return record_arguments(list(map(_as_number, terms, names)), activation, epilogue, options)
    recorded = record_arguments(terms, activation, epilogue, options)
    with contextlib.suppress(UnknowableError):
        # If tracing changed the fingerprint, the function assigns to what it reads, and must be traced at every call.
        if epilogue is None or fingerprint(epilogue) == function:
            remember(_recorded, key, recorded)
    return recorded


def record_arguments(
    terms: Sequence[Any], activation: str | None, epilogue: Callable[..., Any] | None, options: Options
) -> Sorted:
    """Does the work of `sort_arguments` without the cache. An array of no dimensions is not read as a number."""
    alpha, scale_a, scale_b, beta, c, bias, *operands = terms
    if alpha is None or beta is None:
        raise TypeError(f"{'alpha' if alpha is None else 'beta'} is None, and must be a number")
    if any(operand is None for operand in operands):
        raise TypeError("one of the operands is None; each must be a number or an array")
    formula, _, scalars = gemm_formula(alpha, scale_a, scale_b, beta, c, bias, activation, epilogue, operands)
    positions = [FIRST_OPERAND_SLOT + term_names(len(operands)).index(name) for name in formula.operand_names]
    return (
        first_equal(Call(Matmul(formula), options)),
        operator.itemgetter(*range(FIRST_OPERAND_SLOT), *positions),
        scalars,
    )


def term_names(operand_count: int) -> list[str]:
    return [*TERM_NAMES, *(f"operands[{index}]" for index in range(operand_count))]


def formula_of(call: Call) -> Formula:
    """The epilogue of a call that `sort_arguments` or `record_arguments` returned."""
    assert isinstance(call.operation, Matmul)
    return call.operation.formula
