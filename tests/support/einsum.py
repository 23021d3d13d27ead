"""Operands for an einsum, and its exact result."""

import numpy as np

import anygemm as ag
from anygemm.support import dtypes
from tests.support import Guarded, small_integers


def operands_of(subscripts, sizes, dtype="f4"):
    terms = subscripts.partition("->")[0].split(",")
    return [small_integers([sizes[index] for index in term], dtype, seed) for seed, term in enumerate(terms)]


def exact_einsum(subscripts, operands, dtype):
    """For small integers in any type."""
    wide = complex if any(operand.dtype.kind == "c" for operand in operands) else float
    is_empty = any(operand.size == 0 for operand in operands)
    total = np.asarray(np.einsum(subscripts, *(x.astype(wide) for x in operands), optimize=not is_empty))
    return (total.astype(np.int64) if dtypes.is_exact(np.dtype(dtype)) else total).astype(dtype)


def check_guarded(subscripts, operands, device="cpu", dtype=None, **options):
    """On a device, into a poisoned and guarded `out`."""
    expected = exact_einsum(subscripts, operands, dtype or operands[0].dtype)
    out = Guarded(expected, device, poisoned=True)
    ag.einsum(subscripts, *(Guarded(x, device).array for x in operands), out=out.array, **options)
    np.testing.assert_array_equal(out.read(), expected)
