import numpy as np
import pytest

import anygemm as ag

A, B = np.ones((2, 3)), np.ones((4, 5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("ij,jk->ik", A, B), r"index 'j' has size 3 in operand 0, of shape \(2, 3\), but 4 in operand 1"),
        ((A, [0, 7], B, [7, 2]), "index 7 has size 3 in operand 0"),
        (("i...,j...->ij...", A, B), r"an axis under '\.\.\.' has size 3 in operand 0.* 5 in operand 1"),
        (("ij,kk->ij", A, B), "operand 1 repeats index 'k', with sizes 4 and 5"),
        (("ijk,lm->ij", A, B), r"operand 0 has shape \(2, 3\), but 'ijk' names 3 axes"),
        (("ij,k->ij", A, B), "operand 1 has shape"),
        (("ij->ij", A, B), "those of 1 operands, but 2 were given"),
        (("ij,kl->iz", A, B), "the output's index 'z' is in no operand"),
        (("ij,kl->ii", A, B), "index 'i' appears in it more than once"),
        (("i1,kl->ik", A, B), "invalid subscript '1' for operand 0"),
        (("ij,k..->ik", A, B), r"invalid subscript '\.' for operand 1"),
        (("ij,kl->i->k", A, B), "invalid subscript '-' for the output"),
        (("i...,kl->ik", A, B), "operand 0 has axes under"),
        ((A, [0, 52]), "index 52 is not within the valid range"),
        (("ij->i", A), r"out has shape \(2, 5\), but the result's is \(2,\)"),
        (("ij",), "those of 1 operands, but 0 were given"),
    ],
)
def test_the_index_and_the_operands_are_named_and_nothing_is_written(arguments, message):
    out = np.full((2, 5), 7.0)
    with pytest.raises(ValueError, match=message):
        ag.einsum(*arguments, out=out)
    assert (out == 7).all()


def test_a_warm_call_is_checked_too():
    for _ in range(3):
        ag.einsum("ij,jk", A, A.T)
    for operands in ((A, B), (A,), (A, A.T, A), (A[0], A.T)):
        with pytest.raises(ValueError, match="operand"):
            ag.einsum("ij,jk", *operands)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ag.einsum("ij,j", A, None), TypeError, "operand 1 is None"),
        (lambda: ag.einsum("ij,j", A, np.array(list("abc"))), TypeError, "operand 1 has type <U1"),
        (lambda: ag.einsum(A, "ij"), TypeError, "holds integers"),
        (lambda: ag.einsum("ij,jk", np.ones((2, 64)), ag.pack(np.ones((64, 400)))), TypeError, "packed"),
        (lambda: ag.einsum("ij", A, out=np.empty((2, 3), int)), TypeError, "Cannot cast"),
        (lambda: ag.einsum("ij", A, optimize="best"), ValueError, "optimize is True"),
        (lambda: ag.einsum("ij,kl", A, B, optimize=["einsum_path", (0, 2)]), ValueError, "distinct operands"),
        (lambda: ag.einsum("ij,kl", A, B, optimize=["einsum_path"]), ValueError, "incomplete"),
        (lambda: ag.einsum("ij", A, precision=[]), ValueError, "unknown precision"),
        (lambda: ag.einsum("ijk,kji", *[np.ones((30,) * 3)] * 2, memory=1000), ValueError, "budget of 1000"),
        (lambda: ag.tensordot(A, B, 1), ValueError, "axis 1 of a.*axis 0 of b"),
        (lambda: ag.tensordot(A, A[:, :1], (1, 1)), ValueError, "size 3 is not 1"),
        (lambda: ag.tensordot(A, B, 3), ValueError, "axes is 3"),
        (lambda: ag.tensordot(A, A, ([0, 0], [0, 1])), ValueError, "distinct"),
        (lambda: ag.tensordot(A, A, ([0], [0, 1])), ValueError, "1 of a's, but 2 of b's"),
        (lambda: ag.dot(A, np.ones((2, 4, 5))), ValueError, "size 3 is not 4"),
    ],
)
def test_other_bad_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("side", [2**23, 2**40])
def test_an_intermediate_that_is_too_large_gives_its_size(side):
    x = np.broadcast_to(np.float32(1), side)
    with pytest.raises(MemoryError, match=f"{4 * side**2} bytes"):
        ag.einsum("i,j,i,j", x, x, x, x, optimize=False)
    assert ag.einsum("i,j,i,j", *[x[:9]] * 4, optimize=False) == 81


@pytest.mark.parametrize("dtype", [float, object])
@pytest.mark.parametrize(("optimize", "count"), [("optimal", 10), (("optimal", 10**6), 30), ("dp", 17)])
def test_a_search_that_would_not_end_is_refused(optimize, count, dtype):
    with pytest.raises(ValueError, match=rf"takes up to \d+ operands.* there are {count}"):
        ag.einsum(",".join(["ij"] * count), *[A.astype(dtype)] * count, optimize=optimize)


@pytest.mark.parametrize("limit", [-1, "many", None, float("nan")])
def test_a_bad_limit(limit):
    with pytest.raises(ValueError, match="a number of elements"):
        ag.einsum("ij,ij", A, A, optimize=("greedy", limit))
