"""`matmul` with a semiring or a modulus, against every term computed in NumPy or in Python's integers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm as ag
from anygemm.core.algebra import Algebra
from anygemm.ops.wide import special_values
from anygemm.support import dtypes
from anygemm.support.dtypes import BFLOAT16
from anygemm.support.errors import UnsupportedError
from tests.support import LAYOUTS, Guarded, cpu, on, random_values

SEMIRINGS = ["min-plus", "max-plus", "max-min", "min-max", "max-times"]
UFUNCS = {"min": np.minimum, "max": np.maximum, "plus": np.add, "times": np.multiply}
MODULI = [2, 251, 256, 257, 65521, 2**23, 2**23 + 9, 2**31 - 1, 2**31, 2**32 + 15, 2**61 - 1, 2**63 - 1]


@np.errstate(all="ignore")
def in_semiring(a, b, semiring):
    (fold, pair), dtype = (UFUNCS[name] for name in semiring.split("-")), dtypes.promote(a.dtype, b.dtype)
    a, b = a[..., :, :, None].astype(dtype), b[..., None, :, :].astype(dtype)
    if dtype.kind not in "iu":
        terms = pair(a.astype("f8"), b.astype("f8")) if dtype.itemsize != 4 else pair(a, b)
        return fold.reduce(terms, axis=-2, initial=np.inf if fold is np.minimum else -np.inf).astype(dtype)
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    identity, terms = highest if fold is np.minimum else lowest, pair(a, b)
    if pair is np.add:
        terms = np.clip(a.astype(object) + b.astype(object), lowest, highest).astype(dtype)
        terms[((a == identity) | (b == identity)) & (dtype.kind == "i")] = identity
    return fold.reduce(terms, axis=-2, initial=identity)


def modulo(a, b, modulus):
    return a.astype(object) @ b.astype(object) % modulus


def factors(m, n, k, dtype):
    return random_values((m, k), dtype, 1), random_values((k, n), dtype, 2)


def guarded(a, b, device, dtype, layouts=("row", "row"), **options):
    lhs, rhs = (Guarded(x, device, layout) for x, layout in zip((a, b), layouts, strict=True))
    out = Guarded(np.empty((*a.shape[:-1], b.shape[-1]), dtype), device, poisoned=True)
    ag.matmul(lhs.array, rhs.array, out.array, **options)
    return out.read()


def assert_same(found, expected):
    found = np.asarray(found)
    assert found.dtype == expected.dtype
    wide = "f4" if found.dtype == BFLOAT16 else found.dtype
    np.testing.assert_array_equal(found.astype(wide), expected.astype(wide))


def skip_wide(device, *types):
    if device == "webgpu" and any(np.dtype(each).itemsize == 8 for each in types):
        pytest.skip("WebGPU has no 64-bit types")


@pytest.mark.parametrize("semiring", SEMIRINGS)
@pytest.mark.parametrize("dtype", ["f4", "i4"])
def test_each_semiring(device, semiring, dtype):
    a, b = factors(37, 70, 45, dtype)
    for shift in (0, 5, -5) if dtype == "f4" else (0,):  # so that no zero of padding could pass for a term
        assert_same(
            guarded(a + shift, b + shift, device, dtype, semiring=semiring), in_semiring(a + shift, b + shift, semiring)
        )


@pytest.mark.parametrize("dtype", ["f2", BFLOAT16, "f8", "i1", "u1", "i2", "u4", "i8", "u8"])
def test_each_type(device, dtype):
    skip_wide(device, dtype)
    a, b = factors(9, 21, 3, dtype)
    for semiring in SEMIRINGS if device == "cpu" else SEMIRINGS[:1]:
        assert_same(ag.matmul(*on(device, a, b), semiring=semiring), in_semiring(a, b, semiring))


@pytest.mark.parametrize("layouts", LAYOUTS[1:3])
@pytest.mark.parametrize("family", ["blocked", "direct"])
def test_each_gpu_kernel_pads_and_splits_k(gpu, family, layouts):
    a, b = (abs(each) + 1 for each in factors(8, 12, 76, "f4"))
    for kernel in (f"{gpu}.{family}:split_k=1", f"{gpu}.{family}:split_k=3"):
        found = guarded(a, b, gpu, "f4", layouts, semiring="min-plus", kernel=kernel)
        assert_same(found, in_semiring(a, b, "min-plus"))


@pytest.mark.parametrize("isa", cpu.CODE_PATHS)
@pytest.mark.parametrize(("m", "n", "k"), [(19, 70, 1100), (2, 37, 5), (1, 1, 70_001)])
def test_each_cpu_kernel(isa, m, n, k):
    a, b = (abs(each) + 1 for each in factors(m, n, k, "f4"))
    arrays = [cpu.at_page_edge(a), cpu.at_page_edge(b), out := np.empty((m, n), "f4")]
    problem = cpu.problem_of(arrays, dtypes.FLOAT32, algebra=Algebra("add", "minimum"))
    for family, config in cpu.choices(problem, isa):
        out[...] = np.nan
        cpu.launch(family, config, problem, arrays, threads=2)
        assert_same(out, in_semiring(a, b, "min-plus"))


@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_nan_propagates(device, semiring):
    a, b = factors(37, 70, 45, "f4")
    a[3, 0], b[44, 5], a[7, 20], b[20, 9], b[20, 11] = np.nan, np.nan, np.inf, -np.inf, 0
    expected = in_semiring(a, b, semiring)
    assert np.isnan(expected[3]).all() and np.isnan(expected[:, 5]).all()
    assert_same(ag.matmul(*on(device, a, b), semiring=semiring), expected)


@pytest.mark.parametrize("dtype", ["i1", "i4", "u4"])
def test_no_path_stays_no_path(device, dtype):
    none, step = np.iinfo(dtype).max, -3 if dtype != "u4" else 3
    a, b = np.array([[none, none - 1]], dtype), np.array([[step, none], [2, none]], dtype)
    assert np.asarray(ag.matmul(*on(device, a, b), semiring="min-plus")).tolist() == [[none, none]]


def test_an_empty_sum_is_the_identity(device):
    cases = [("min-plus", "f4", np.inf), ("max-times", "f2", -np.inf), ("min-max", "i1", 127), ("max-min", "u4", 0)]
    for semiring, dtype, identity in cases:
        found = ag.matmul(*on(device, *factors(2, 3, 0, dtype)), semiring=semiring)
        assert_same(found, np.full((2, 3), identity, dtype))
    assert_same(ag.matmul(*on(device, *factors(2, 3, 0, "i4")), modulus=7), np.zeros((2, 3), "i4"))


@given(data=st.data())
def test_the_quick_step_gives_the_careful_steps_result(data):
    semiring, dtype = data.draw(st.sampled_from(SEMIRINGS)), data.draw(st.sampled_from(["f4", "f4", "i4", "i1"]))
    a, b = factors(64, 70, 500, dtype)
    if dtype == "f4":
        specials = [np.nan, np.inf, -np.inf, 0, 3e38]
    else:
        a, b, specials = a & np.iinfo(dtype).max, b & np.iinfo(dtype).max, [np.iinfo(dtype).max, -1, 0]
    a[5, 7], b[7, 3] = (data.draw(st.sampled_from(specials)) for _ in range(2))
    careful = np.concatenate([ag.matmul(half, b, semiring=semiring) for half in np.split(a, 2)])
    assert len(a) // 2 < special_values._LEAST_SIDE <= len(a) and a.size * b.shape[1] >= special_values._LEAST_TERMS
    assert_same(ag.matmul(a, b, semiring=semiring), careful)


@pytest.mark.parametrize("modulus", MODULI)
def test_each_modulus(device, modulus):
    if device != "cpu" and modulus not in (251, 65521, 2**31 - 1, 2**63 - 1):
        pytest.skip("the GPUs compile slowly, and share the lowering")
    skip_wide(device, dtype := "i4" if modulus < 2**31 else "i8")
    a, b = factors(19, 35, 40, dtype)
    a[0], b[:, 0], a[1], b[:, 1] = -1, -1, np.iinfo(dtype).min, np.iinfo(dtype).max
    assert guarded(a, b, device, dtype, modulus=modulus).tolist() == modulo(a, b, modulus).tolist()


@given(data=st.data())
def test_any_types_and_layouts_with_a_modulus(data):
    modulus, types = data.draw(st.sampled_from([3, 65521, 2**61 - 1])), ["?", "i1", "u1", "u2", ">i4", "u4", "i8", "u8"]
    m, n, k = (data.draw(st.integers(1, 20)) for _ in range(3))
    a, b = (
        Guarded(random_values(shape, np.dtype(dtype).newbyteorder("=")).astype(dtype), layout=layout).host
        for shape in ((2, m, k), (k, n))
        for dtype, layout in [data.draw(st.tuples(st.sampled_from(types), st.sampled_from(["row", "col"])))]
    )
    expected = modulo(*(each.astype("u1") if each.dtype == bool else each for each in (a, b)), modulus)
    assert ag.matmul(a, b, modulus=modulus).tolist() == expected.tolist()


@pytest.mark.parametrize("modulus", [251, 2**31 - 1])
def test_a_modular_sum_never_wraps(device, modulus):
    a = np.full((1, k := 150_001), -1, "i4")
    assert np.asarray(ag.matmul(*on(device, a, a.T), modulus=modulus)).tolist() == [[k % modulus]]


def test_result_types():
    def type_of(a, b, **options):
        return ag.matmul(np.ones((2, 2), a), np.ones((2, 2), b), **options).dtype

    assert [type_of("u1", "u1", modulus=p) for p in (256, 257)] == ["u1", "i8"]
    assert [type_of("i1", "i1", modulus=p) for p in (128, 129)] == ["i1", "i8"]
    assert (type_of("i8", "u8", modulus=5), type_of("?", "?", modulus=2)) == ("i8", "?")
    assert (type_of("i1", "f4", semiring="min-plus"), type_of("?", "?", semiring="max-min")) == ("f4", "?")
    x = np.int8([[100]])
    assert [ag.matmul(x, x, semiring="max-plus", dtype=each).item() for each in ("i1", "i4", "f4")] == [127, 200, 200]
    x = np.tril(np.ones((200, 200), bool))
    assert_same(ag.matmul(x, x, semiring="max-min"), x)


ROUTES = [
    ({"semiring": "min-plus"}, "f4", lambda a, b: in_semiring(a, b, "min-plus")),
    ({"semiring": "max-min"}, "i2", lambda a, b: in_semiring(a, b, "max-min")),
    ({"modulus": 65521}, "i4", lambda a, b: modulo(a, b, 65521).astype("i4")),
]


@pytest.mark.parametrize(("options", "dtype", "reference"), ROUTES)
def test_batches_and_budgets(device, options, dtype, reference):
    a, b = random_values((2, 1, 20, 300), dtype, 1), random_values((3, 300, 24), dtype, 2)
    assert_same(ag.matmul(*on(device, a, b), **options), expected := reference(a, b))
    assert_same(ag.matmul(a, b, device=device, memory=9000, **options), expected)


@pytest.mark.parametrize(("options", "dtype", "reference"), ROUTES)
def test_other_routes(options, dtype, reference):
    a, b = factors(40, 40, 40, dtype)
    assert_same(ag.matmul(a, ag.pack(b), **options), expected := reference(a, b))
    assert_same(ag.matmul(a, a.T, **options), reference(a, a.T))
    assert ag.matmul(a[0], b[:, 0], **options) == expected[0, 0]
    assert_same(ag.matmul(a, b, out=a, **options), expected)


@pytest.mark.parametrize(("options", "dtype", "reference"), ROUTES)
def test_dask_arrays(options, dtype, reference):
    da, (a, b) = pytest.importorskip("dask.array"), factors(6, 5, 700, dtype)
    for depth in (700, 350, 20):  # the last is split between tasks
        lazy = ag.matmul(da.from_array(a, (4, depth)), da.from_array(b, (depth, 3)), **options)
        assert_same(lazy.compute(), reference(a, b))


def test_tensors(place):
    torch, (a, b) = pytest.importorskip("torch"), factors(37, 70, 45, "f4")
    x, y = (torch.from_numpy(each).to(place) for each in (a, b))
    with torch.autocast(place, torch.bfloat16):
        assert_same(ag.matmul(x, y, semiring="min-plus").cpu(), in_semiring(a, b, "min-plus"))
    with pytest.raises(RuntimeError, match="semiring or a modulus has no gradient"):
        ag.matmul(x.requires_grad_(), y, semiring="min-plus")


def test_a_kernel_that_only_multiplies_refuses():
    a, b = factors(8, 8, 8, "f4")
    with pytest.raises(UnsupportedError, match="not multiplied and added"):
        ag.matmul(a, b, semiring="min-plus", kernel="cpu.naive")


@pytest.mark.parametrize(
    ("dtype", "options", "message"),
    [
        ("f4", {"semiring": "tropical"}, "unknown semiring 'tropical'; choose from min-plus"),
        ("f4", {"semiring": ["min-plus"]}, "unknown semiring"),
        ("c8", {"semiring": "min-plus"}, "real numbers, but a is complex64"),
        ("f4", {"semiring": "min-plus", "dtype": "i4"}, "int32 cannot hold float32"),
        ("i4", {"semiring": "min-plus", "dtype": "i2"}, "int16 cannot hold int32"),
        ("O", {"semiring": "min-plus"}, "a has type object"),
        ("i4", {"semiring": "min-plus", "modulus": 5}, "not both"),
        ("i4", {"modulus": 1}, "from 2 to 2\\*\\*63 - 1, not 1"),
        ("i4", {"modulus": 0}, "not 0"),
        ("i4", {"modulus": 2**63}, "from 2 to"),
        ("i4", {"modulus": 7.0}, "must be an integer"),
        ("i4", {"modulus": np.array([7, 8])}, "modulus must be an integer"),
        ("f8", {"modulus": 7}, "takes integers, but a is float64"),
        ("i4", {"modulus": 7, "dtype": "f4"}, "takes integers, but dtype is float32"),
        ("i4", {"modulus": 257, "out": np.empty((2, 2), "u1")}, "uint8 cannot hold 256"),
    ],
)
def test_bad_calls(dtype, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ag.matmul(np.ones((2, 2), dtype), np.ones((2, 2), dtype), **options)
