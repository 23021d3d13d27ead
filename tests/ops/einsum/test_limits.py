"""With `optimize=(name, n)`, an einsum goes in blocks whose intermediates have at most n elements."""

import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm as ag
from anygemm.ops.einsum import pairing, pairwise
from tests.support import on, small_integers

MOMENTS, CHAIN = "ni,nj,nk->ijk", "ij,jk,kl->il"
CASES = [(MOMENTS, [(700, 5)] * 3), (CHAIN, [(90, 80), (80, 90), (90, 80)])]


@pytest.fixture
def intermediates(monkeypatch):
    """The number of elements of each that is made."""
    sizes, run_steps = [], pairwise._run_steps

    def recording(steps, *others):
        sizes.extend(math.prod(step.shape) for step in steps[:-1])
        return run_steps(steps, *others)

    monkeypatch.setattr(pairwise, "_run_steps", recording)
    return sizes


@given(data=st.data())
def test_any_einsum_keeps_to_its_limit(data, intermediates, monkeypatch):
    monkeypatch.setattr(pairing, "_LEAST_LIMIT", 1)
    monkeypatch.setattr(pairwise, "_known", {})
    sizes = {index: data.draw(st.integers(2, 4)) for index in "abcd"}
    terms = data.draw(st.lists(st.text("abcd", min_size=2, max_size=3), min_size=3, max_size=4))
    output = "".join(index for index in sorted(set("".join(terms))) if data.draw(st.booleans()))
    shapes = [
        [1 if (index, number) == ("a", 1) else sizes[index] for index in term] for number, term in enumerate(terms)
    ]
    dtype, limit = data.draw(st.sampled_from(["float32", "int32"])), data.draw(st.integers(2, 8))
    operands, subscripts = (
        [small_integers(shape, dtype, len(shape)) for shape in shapes],
        f"{','.join(terms)}->{output}",
    )
    intermediates.clear()
    result = ag.einsum(subscripts, *operands, optimize=("greedy", limit))
    np.testing.assert_array_equal(result, np.einsum(subscripts, *operands), strict=True)
    assert max(intermediates) <= limit


@pytest.mark.parametrize(("subscripts", "shapes"), CASES)
def test_blocks_on_every_device(device, subscripts, shapes, intermediates):
    operands = [small_integers(shape, "float32", seed) for seed, shape in enumerate(shapes)]
    result = ag.einsum(subscripts, *on(device, *operands), optimize=("greedy", 4096))
    np.testing.assert_array_equal(result.numpy(), np.einsum(subscripts, *operands, optimize=True), strict=True)
    assert len(intermediates) > 1 and max(intermediates) <= 4096


@pytest.mark.parametrize("dtype", ["bool", "int8", "float16"])
def test_partial_sums_keep_the_types_of_the_whole(dtype):
    x = np.ones((3001, 3), dtype)
    for options in ({}, {"dtype": "float64"}):
        expected = ag.einsum(MOMENTS, x, x, x, **options)
        np.testing.assert_array_equal(ag.einsum(MOMENTS, x, x, x, optimize=(True, 0), **options), expected, strict=True)


def test_out_may_be_an_operand():
    a = small_integers((100, 100), "float32")
    expected = a @ a @ a
    assert ag.einsum(CHAIN, a, a, a, out=a, optimize=("greedy", 4096)) is a and (a == expected).all()


def test_the_memory_does_not_grow_with_the_rows():
    x = np.ones((200_000, 8))
    ag.einsum(MOMENTS, x, x, x, optimize=("greedy", 50_000))
    tracemalloc.start()
    try:
        assert (ag.einsum(MOMENTS, x, x, x, optimize=("greedy", 50_000)) == len(x)).all()
        assert tracemalloc.get_traced_memory()[1] < 3 * 8 * 50_000
    finally:
        tracemalloc.stop()


def test_batch_invariance_does_not_let_a_sum_be_cut():
    x = np.ones((5000, 2))
    with pytest.raises(ValueError, match="raise the limit"):
        ag.einsum(MOMENTS, x, x, x, optimize=("greedy", 4096), batch_invariant=True)


@pytest.mark.parametrize(("subscripts", "shapes"), CASES)
def test_blocks_have_gradients(random, subscripts, shapes):
    torch, operands = pytest.importorskip("torch"), [random(*shape) for shape in shapes]
    results = ag.einsum(subscripts, *operands, optimize=("greedy", 4096)), torch.einsum(subscripts, *operands)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.square().sum(), operands)) for y in results))
    with torch.no_grad():
        torch.testing.assert_close(ag.einsum(subscripts, *operands, optimize=("greedy", 4096)), results[1])


@pytest.mark.parametrize(("subscripts", "shapes"), CASES)
def test_blocks_of_arrays_that_have_no_values_yet(subscripts, shapes):
    jax, da = pytest.importorskip("jax"), pytest.importorskip("dask.array")
    operands = [small_integers(shape, "float32") for shape in shapes]

    def contract(*arrays):
        return ag.einsum(subscripts, *arrays, optimize=("greedy", 4096))

    for result in (jax.jit(contract)(*operands), contract(*map(da.from_array, operands))):
        np.testing.assert_array_equal(np.asarray(result), np.einsum(subscripts, *operands, optimize=True), strict=True)
