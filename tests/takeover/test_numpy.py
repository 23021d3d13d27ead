"""With the switch on, NumPy's calls give what they gave without it."""

import dataclasses
import functools
import operator
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy import dot as imported_earlier

import anygemm as ag
from anygemm.runtimes.registry import runtime_for
from anygemm.takeover import blas, ranges
from tests.support import random_values, small_integers

TYPES = ["?", "i1", "u1", "i4", "q", "f2", "f4", "f8", "c8"]
CALLS = {
    "@": operator.matmul,
    "matmul": np.matmul,
    "dot": imported_earlier,
    "method": lambda a, b: a.dot(b),
    "unbound": np.ndarray.dot,
    "inner": np.inner,
    "tensordot": functools.partial(np.tensordot, axes=1),
    "einsum": functools.partial(np.einsum, "ij,jk->ki"),
    "lists": lambda a, b: np.einsum(a, [0, 30], b, [30, 2]),
    "out": lambda a, b: np.dot(a, b, np.empty_like(a)),
    "dtype": lambda a, b: np.matmul(a, b, dtype=np.int64),
    "power": lambda a, _: np.linalg.matrix_power(a, 2),
}


def outcome(call):
    try:
        result = call()
    except (ValueError, TypeError) as error:
        return type(error), str(error)
    strides = [stride for size, stride in zip(result.shape, result.strides, strict=True) if size > 1 and result.size]
    return type(result), result.dtype.char, result.shape, strides, result.tolist()


def assert_unchanged(call):
    expected = outcome(call)
    with ag.accelerate() as run:
        assert outcome(call) == expected
    return run


@pytest.mark.parametrize("name", CALLS)
def test_each_way_of_asking_is_taken(name):
    a, b = (random_values((170, 170), "i4", seed) for seed in range(2))
    run = assert_unchanged(lambda: CALLS[name](a, b))
    assert (run.taken, run.left) == (1, 0)


@st.composite
def arrays(draw, shape, dtype):
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in shape]
    stored = small_integers([shape[axis] * abs(steps[axis]) for axis in order], dtype)
    return stored.transpose(np.argsort(order).astype(int))[(*(slice(None, None, step) for step in steps), ...)]


@given(data=st.data())
@settings(max_examples=4 * settings().max_examples)
def test_products_keep_numpys_types_strides_and_errors(greedy, data):
    function, k = data.draw(st.sampled_from([np.matmul, np.matmul, np.dot, np.inner])), data.draw(st.integers(1, 4))
    sizes, batch = st.sampled_from([1, 2, 3, 5]), data.draw(st.lists(st.integers(2, 4), max_size=3))

    def shape(core):
        kept = batch[data.draw(st.integers(0, len(batch))) :]
        return data.draw(
            st.sampled_from([[*(data.draw(st.sampled_from([n, n, n, 1])) for n in kept), *core]] * 4 + [[k]])
        )

    right = [data.draw(st.sampled_from([k] * 9 + [7])), data.draw(sizes)]
    shapes = shape([data.draw(sizes), k]), shape(right[::-1] if function is np.inner else right)
    dtype = data.draw(st.sampled_from(TYPES))
    a, b = (data.draw(arrays(each, data.draw(st.sampled_from([dtype, dtype, "i1"])))) for each in shapes)
    assert_unchanged(lambda: function(a, b))


@given(data=st.data())
@settings(max_examples=4 * settings().max_examples)
def test_einsums_keep_numpys_types_strides_and_errors(greedy, data):
    sizes = {index: data.draw(st.sampled_from([1, 2, 3, 5, 6])) for index in "abcde"}
    terms = data.draw(st.lists(st.text("abcde", min_size=1, max_size=4), min_size=2, max_size=3))
    output = "".join(
        index for index in data.draw(st.permutations(sorted(set("".join(terms))))) if data.draw(st.booleans())
    )
    dtype = data.draw(st.sampled_from(["?", "i1", "i4", "f4", "f8"]))
    operands = [data.draw(arrays([sizes[index] for index in term], dtype)) for term in terms]
    options = {"optimize": data.draw(st.booleans()), "order": data.draw(st.sampled_from("KKKCFA"))}
    assert_unchanged(lambda: np.einsum(f"{','.join(terms)}->{output}", *operands, **options))


def test_calls_that_gain_nothing_are_left_and_counted_exactly(run):
    tiny, large = np.ones((4, 4)), np.ones((300, 300))
    for _ in range(20_000):
        tiny @ tiny
    large @ large
    assert (run.taken, run.left) == (0, 20_001)
    rows = {line.split()[0]: line for line in str(run).splitlines()}
    assert "float64[4, 4] float64[4, 4]" in rows["20,000"] and "too small" in rows["20,000"]
    assert "float64[300, 300]" in rows["1"] and "as fast" in rows["1"]


def test_shapes_that_never_repeat_share_a_row(run):
    vector = np.ones(5000)
    assert [vector[:length] @ vector[:length] for length in range(5000)] == list(range(5000))
    assert run.left == 5000 and "of other shapes" in str(run)


def test_a_call_that_was_left_does_not_decide_for_its_neighbours(run):
    a = np.ones((200, 200), "i4")
    for _ in range(3):
        np.matmul(a, a, dtype=float), np.matmul(a, a, dtype=int), a.astype(float) @ a, a @ a
    assert (run.taken, run.left) == (6, 6)


@pytest.mark.parametrize(
    "call",
    [
        lambda a: np.matmul(a, a, out=np.empty(a.shape, float)),
        lambda a: np.matmul(a, a, dtype=np.int8, casting="unsafe"),
        lambda a: np.matmul(a, a, axes=[(1, 0), (0, 1), (0, 1)]),
        lambda a: np.matmul(a, a, out=np.broadcast_to(a.copy(), a.shape)),
        lambda a: np.matmul(copy := a.copy(), a, out=copy),
        lambda a: np.dot(a, a, np.empty_like(a).T),
        lambda a: np.dot(a, a[1:]),
        lambda a: np.dot(a.tolist(), a),
        lambda a: np.dot(a, 2),
        lambda a: np.dot(a),
        lambda a: np.ma.array(a, mask=a > 0).dot(a).filled(0),
        lambda a: a.astype(">i2") @ a,
        lambda a: a.astype("m8[s]") @ a,
        lambda a: np.einsum("ij,jk->iz", a, a),
        lambda a: np.einsum(a, [0, 99], a, [99, 1]),
        lambda a: np.einsum(),
    ],
)
def test_unusual_calls_are_numpys(call):
    a = random_values((100, 100), "i2")
    assert_unchanged(lambda: call(a))


def test_einsum_still_gives_views(run):
    a = np.ones((3000, 3000), "i1")
    assert np.einsum("ij->ji", a).base is a


def test_other_libraries_still_know_the_functions(run):
    class Duck:
        def __array_function__(self, function, *_):
            return function

    assert np.dot(Duck(), 1) is imported_earlier


@pytest.mark.parametrize(("left", "right"), [(300, 300), (np.inf, 0), (np.inf, 1), (np.nan, 1), (1, 1)])
@pytest.mark.parametrize("odd_one", [1, np.nan, -np.inf])
@pytest.mark.parametrize("name", ["@", "dot", "inner"])
def test_floating_point_faults_warn_as_numpys_do(left, right, odd_one, name):
    a, b = np.full((64, 64), left, "f2"), np.full((64, 64), right, "f2")
    a[3, 5] = odd_one

    def messages():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            result = CALLS[name](a, b)
        return [(str(each.message), each.filename, each.lineno) for each in caught], np.nan_to_num(result).tolist()

    expected = messages()
    with ag.accelerate() as run:
        assert messages() == expected
    assert run.taken == 1


@pytest.mark.parametrize(("dtype", "shape", "large"), [("f2", (64, 64), 100), ("f4", (600, 3, 3), 1e30)])
def test_an_overflow_beside_a_nan_raises(run, dtype, shape, large):
    a = np.full(shape, large, dtype)
    a.flat[0] = np.nan
    with np.errstate(over="raise"), pytest.raises(FloatingPointError, match="overflow"):
        a @ a


def test_a_nan_alone_does_not_cost_the_gain(run):
    a = np.ones((64, 64), "f2")
    a[0, 0] = np.nan
    assert np.isnan(a @ a).sum() == 127 and run.taken == 1 and "repeats" not in str(run)


@pytest.mark.parametrize("shapes", [((512, 0, 3), (512, 3, 3)), ((512, 3, 3), (512, 3, 0)), ((512, 3, 0), (512, 0, 3))])
@pytest.mark.parametrize("dtype", ["f2", "f4", "i4"])
def test_empty_products(shapes, dtype):
    assert_unchanged(lambda: np.matmul(*(np.ones(shape, dtype) for shape in shapes)))


@pytest.mark.parametrize(("weight", "value"), [(1e-25, 1e20), (1e30, 1e-25), (1e30, 1e10), (np.inf, 1), (0.5, 2)])
def test_an_einsum_keeps_the_range_of_numpys_order(weight, value):
    w, a = np.full((200, 200), weight, "f4"), np.full((200, 200), value, "f4")
    expected = np.einsum("ik,ij,jk->ik", w, a, a)
    with ag.accelerate() as run:
        np.testing.assert_allclose(np.einsum("ik,ij,jk->ik", w, a, a), expected, rtol=1e-5)
    assert run.taken == (value == 2)


def test_an_einsum_that_sums_one_operand_first_keeps_it_too():
    a, b = np.full((3000, 100), 1e37, "f4"), np.full(100, 1e-30, "f4")
    assert assert_unchanged(lambda: np.einsum("ij,k->ik", a.T.copy().T, b)).taken == 0


def test_an_einsum_takes_bounded_memory(run):
    x = np.ones((100_000, 24))
    np.einsum("ni,nj,nk->ijk", x[:50_000], x[:50_000], x[:50_000])
    tracemalloc.start()
    try:
        assert (np.einsum("ni,nj,nk->ijk", x, x, x) == len(x)).all()
        assert tracemalloc.get_traced_memory()[1] < 32 << 20 and run.taken == 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("types", [("?", "?", "i8"), ("i1", "i1", "i4"), ("u1", "i1", "f4"), ("?", "?", "?")])
def test_an_optimised_einsum_of_mixed_types_has_numpys_intermediates(types):
    operands = [np.ones(shape, dtype) for shape, dtype in zip([(32,) * 4, (32,) * 4, (32, 32)], types, strict=True)]
    assert_unchanged(lambda: np.einsum("abcd,abce,ef->df", *operands, optimize=True))


@pytest.mark.parametrize(("value", "fault"), [(300, "overflow"), (1e-6, "underflow")])
def test_errstate_raises(run, value, fault):
    a = np.full((64, 64), value, "f2")
    with np.errstate(all="raise"), pytest.raises(FloatingPointError, match=fault):
        a @ a


@pytest.mark.parametrize("function", [np.matmul, np.dot, lambda a, b: np.inner(a, b.T)])
def test_a_thin_float_product(function, monkeypatch):
    if not blas.openblas() or runtime_for("cpu").device.isa.has("neon"):
        pytest.skip("thin products are taken only from OpenBLAS on x86")
    monkeypatch.setattr(runtime_for("cpu"), "device", dataclasses.replace(runtime_for("cpu").device, cores=2))
    a, b = np.arange(1200 * 1000.0).reshape(1200, 1000) % 5, np.arange(8000.0).reshape(1000, 8) % 3
    with ag.accelerate() as run:
        found = function(a, b)
    assert run.taken == 1 and (found == function(a, b)).all()


@pytest.mark.parametrize("value", [1e30, np.inf, np.nan, 2.0])
def test_small_factors_tell_whether_a_large_product_is_finite(value):
    a = np.full((100, 2), value, "f4")
    with np.errstate(all="ignore"):
        assert ranges.is_finite_product(a @ a.T, (a, a.T), 2) == (value == 2)
