"""NumPy's rules, on every device and by every route."""

import functools
from fractions import Fraction

import numpy as np
import opt_einsum
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anygemm as ag
from anygemm.support import dtypes
from tests.support import Guarded, random_values, small_integers
from tests.support.einsum import check_guarded, exact_einsum, operands_of

NARROW_TYPES = [dtype for dtype in dtypes.ALL if dtype.itemsize <= 4]


@st.composite
def einsums(draw, device):
    """Subscripts, and operands with repeated indices, broadcast and empty axes, and any order, step and offset."""
    sizes = {index: draw(st.sampled_from([1, 2, 2, 3, 3, 4, 5, 8, 9, 0])) for index in "abcdef"}
    terms = draw(st.lists(st.text("abcdef", max_size=4), min_size=1, max_size=3))
    used = draw(st.permutations(sorted(set("".join(terms)))))
    output = "".join(index for index in used if draw(st.booleans()))
    common = draw(st.sampled_from(NARROW_TYPES if device == "webgpu" else dtypes.ALL))
    operands = []
    for seed, term in enumerate(terms):
        broadcast = {index for index in term if draw(st.integers(0, 11)) == 11}
        dtype = draw(st.sampled_from([common, common, common, dtypes.INT8 if common.kind != "u" else dtypes.BOOL]))
        order = draw(st.permutations(range(len(term))))
        shape = [1 if term[axis] in broadcast else sizes[term[axis]] for axis in order]
        steps = [draw(st.sampled_from([1, 1, 1, 2, -1])) for _ in term]
        stored = Guarded(small_integers(shape, dtype, seed), device, steps=steps, offset=draw(st.integers(0, 1)))
        select = functools.partial(np.transpose, axes=np.argsort(order).astype(int))
        operands.append((select(stored.host), stored.view(select)))
    return ",".join(terms) + "->" + output, *zip(*operands, strict=True)


@given(data=st.data())
@settings(max_examples=2 * settings().max_examples)
def test_subscripts_shapes_strides_and_types(device, data):
    subscripts, values, arrays = data.draw(einsums(device))
    dtype = functools.reduce(dtypes.promote, [x.dtype for x in values], values[0].dtype)
    if len(values) > 2 and dtype == dtypes.BFLOAT16:  # its intermediates would be rounded
        dtype, options = dtypes.FLOAT32, {"dtype": dtypes.FLOAT32}
    else:
        options = {}
    result = np.asarray(ag.einsum(subscripts, *arrays, **options))
    np.testing.assert_array_equal(result, exact_einsum(subscripts, values, dtype), strict=True)
    assert result.flags.c_contiguous


@pytest.mark.parametrize(
    ("subscripts", "shapes"),
    [
        ("ij,jk", [(2, 3), (3, 4)]),
        ("ba,Ca", [(2, 3), (4, 3)]),
        (" i j , j -> i ", [(2, 3), (3,)]),
        ("ii", [(3, 3)]),
        ("iij->ji", [(3, 3, 2)]),
        ("...ij,...jk", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...j,j...->...i", [(2, 5, 4, 3), (3, 4)]),
        ("...,...", [(), (2, 3)]),
        ("ij->...ij", [(2, 3)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        (",ij,->ji", [(), (2, 3), ()]),
        ("", [()]),
        ("ab,bc,cd,de,ea", [(2, 3), (3, 4), (4, 2), (2, 3), (3, 2)]),
        ("abcdefghij,jihgf->edcba", [(2,) * 10, (2,) * 5]),
    ],
)
def test_notation(subscripts, shapes):
    operands = [small_integers(shape, "f8", seed) for seed, shape in enumerate(shapes)]
    expected = np.einsum(subscripts, *operands)
    for _ in range(3):  # the later calls take the shortcut
        result = ag.einsum(subscripts, *operands)
        np.testing.assert_array_equal(result, expected, strict=True)
        assert np.isscalar(result) == np.isscalar(expected) or subscripts == ""
        assert not any(np.shares_memory(result, operand) for operand in operands)


def test_the_form_with_lists():
    a, b = small_integers((5, 2, 3), "i8"), small_integers((3, 4), "i8")
    for arguments in [(a, [..., 30, 1], b, [1, 2]), (a, [0, 1, 2], b, (2, 51), [51, 0]), (b, np.arange(2), [])]:
        np.testing.assert_array_equal(ag.einsum(*arguments), np.einsum(*arguments), strict=True)


@pytest.mark.parametrize(
    "optimize", [False, True, "greedy", "optimal", ("greedy", 1000), ["einsum_path", (1, 2), (0, 1)]]
)
def test_any_order(optimize):
    operands = operands_of("ij,jk,kl", {"i": 2, "j": 30, "k": 4, "l": 5})
    np.testing.assert_array_equal(ag.einsum("ij,jk,kl", *operands, optimize=optimize), np.einsum("ij,jk,kl", *operands))


def test_lists_numbers_and_subclasses():
    assert ag.einsum("i,,i", [1, 2], 2.5, (3, 4)) == 27.5
    result = ag.einsum("ij,kl", *[np.ones((2, 2)).view(np.matrix)] * 2)
    assert type(result) is np.ndarray and result.shape == (2, 2, 2, 2)


def test_a_number_joins_operands_on_a_device(gpu):
    x = small_integers((3, 4), "f4")
    np.testing.assert_array_equal(ag.einsum(",ij->ji", np.float32(2), ag.to_device(x, gpu)), 2 * x.T)


def test_objects_and_long_doubles_go_to_numpy():
    thirds = np.full((2, 3), Fraction(1, 3))
    assert ag.einsum("ij,kj->ki", thirds, thirds).tolist() == [[Fraction(1, 3)] * 2] * 2
    long = np.ones((2, 3), np.longdouble)
    assert (result := ag.einsum("ij->ji", long)).dtype == np.longdouble and not np.shares_memory(result, long)


def test_a_copy_keeps_every_value(device):
    x = np.float32([[-0.0, np.inf, 1], [np.nan, 2, -np.inf]])
    assert np.asarray(ag.einsum("ij->ji", ag.to_device(x, device))).tobytes() == x.T.tobytes()
    z = np.complex64([[np.inf, 1j]])
    np.testing.assert_array_equal(ag.einsum("ij->ji", z), z.T)


def test_nothing_wraps_or_overflows_on_the_way():
    hundreds = np.full((3, 300), 100, np.int8)
    assert ag.einsum("ij,kj,k->", hundreds, hundreds, np.ones(3, "f4")) == 27e6
    assert ag.einsum("ij->", hundreds, dtype=np.int32) == 90_000
    assert (ag.einsum("ij,ij->ij", hundreds, hundreds, dtype=np.int32) == 10_000).all()
    large, small = np.full(2, 256, "f2"), np.float16(2**-10)
    assert ag.einsum("i,i,", large, large, small, optimize=False) == 128
    assert ag.einsum("i,j->j", np.ones(2**17, "f2"), np.full(2, small)).tolist() == [128, 128]


@pytest.mark.parametrize(("dtype", "large"), [("float16", 2048), ("bfloat16", 256), ("float8_e5m2", 256)])
def test_intermediates_of_narrow_floats_are_not_rounded(device, dtype, large):
    x, ones = np.array([[large, 1], [-large, 0]], dtype), np.ones(2, dtype)
    assert ag.einsum("ij,j,i->", x, ones, ones, optimize=False, device=device) == 1


def test_out_may_be_strided_or_an_operand(device):
    x = Guarded(values := small_integers((4, 4, 4), "f4"), device)
    ag.einsum("iab,bja->aji", x.array, x.array, out=x.view(np.transpose))
    np.testing.assert_array_equal(x.read().T, np.einsum("iab,bja->aji", values, values))
    ag.einsum("abc->cab", (y := Guarded(values, device)).array, out=y.array)
    np.testing.assert_array_equal(y.read(), values.transpose(2, 0, 1))


@pytest.mark.parametrize("options", [{"memory": 1 << 17}, {"batch_invariant": True}, {"kernel": "*.naive"}], ids=str)
@pytest.mark.parametrize("subscripts", ["ikac,kbcj->ijab", "ikc,jkc->ijc", "ika,jc->cajik"])
def test_options(device, subscripts, options):
    operands = operands_of(subscripts, {"i": 9, "j": 7, "k": 12, "a": 21, "b": 18, "c": 33})
    check_guarded(subscripts, operands, device, **options)
    result = ag.einsum(subscripts, *operands, device=device, **options)
    np.testing.assert_array_equal(result, np.einsum(subscripts, *operands), strict=True)


def test_batch_invariance(device):
    x, w = random_values((5, 8, 40, 24), "f4"), ag.to_device(random_values((24, 8, 50), "f4"), device)
    whole, part = (
        ag.einsum("bhsk,khd->bsd", ag.to_device(each, device), w, batch_invariant=True).numpy()
        for each in (x, x[:1, :, :1])
    )
    assert whole[:1, :1].tobytes() == part.tobytes()


def test_a_gram_matrix_is_exactly_symmetric():
    x = random_values((7, 50, 70), "f4")
    gram = ag.einsum("bti,btj->ij", x, x)
    assert (gram == gram.T).all()


@pytest.mark.parametrize(
    "axes", [0, 1, 2, np.int64(1), (2, 1), ([1, -1], [0, 1]), (np.array([2, 1]), np.array([1, 0]))]
)
def test_tensordot(axes):
    a, b = small_integers((2, 3, 3), "f4"), small_integers((3, 3, 4), "f4", 1)
    np.testing.assert_array_equal(ag.tensordot(a, b, axes), np.tensordot(a, b, axes), strict=True)


@pytest.mark.parametrize("left", [(), (3,), (2, 3), (4, 2, 3)])
@pytest.mark.parametrize("right", [(), (3,), (3, 5), (2, 6, 3, 5)])
def test_dot(left, right):
    a, b = small_integers(left, "i4"), small_integers(right, "i4", 1)
    np.testing.assert_array_equal(ag.dot(a, b.tolist()), np.dot(a, b.tolist()), strict=True)
    out = np.empty_like(expected := np.dot(a, b))
    assert ag.dot(a, b, out) is out and (out == expected).all()


@pytest.mark.parametrize("library", ["numpy", "torch", "anygemm"])
def test_as_a_backend_of_opt_einsum(library):
    subscripts = "pqrs,pi,qj,bjr->sbi"
    operands = operands_of(subscripts, {"p": 3, "q": 4, "r": 5, "s": 6, "i": 2, "j": 7, "b": 2})
    convert = (
        functools.partial(ag.to_device, device="cpu") if library == "anygemm" else pytest.importorskip(library).asarray
    )
    result = opt_einsum.contract(subscripts, *map(convert, operands), backend="anygemm")
    assert type(result) is type(convert(operands[0]))
    np.testing.assert_array_equal(result, np.einsum(subscripts, *operands))


@pytest.mark.parametrize("subscripts", ["ikac,kbcj->ijab", "iia,ab,c->bi", "ia->ai"])
def test_dask_and_jax(subscripts):
    operands = operands_of(subscripts, {"i": 3, "j": 4, "k": 2, "a": 5, "b": 6, "c": 2})
    expected, einsum = np.einsum(subscripts, *operands), functools.partial(ag.einsum, subscripts)
    dask, jax = pytest.importorskip("dask.array"), pytest.importorskip("jax")
    np.testing.assert_array_equal(einsum(*(dask.from_array(x, chunks=2) for x in operands)).compute(), expected)
    arrays = list(map(jax.numpy.asarray, operands))
    for result in (einsum(*arrays), jax.jit(einsum)(*arrays)):
        assert isinstance(result, jax.Array)
        np.testing.assert_array_equal(result, expected)
    ours, theirs = (
        jax.grad(lambda *xs, f=f: (f(*xs) ** 2).sum())(*arrays)
        for f in (einsum, functools.partial(jax.numpy.einsum, subscripts, precision="highest"))
    )
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
