"""anygemm.matmul as a drop-in for numpy.matmul."""

import itertools
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy._core.tests import test_multiarray as numpy_tests

import anygemm as ag
from tests.support import small_integers


class TestAgainstNumpysOwnSuite(numpy_tests.TestMatmul):
    matmul = staticmethod(ag.matmul)

    @pytest.fixture(autouse=True, params=["beside", "replacing"])
    def numpy_matmul(self, request, monkeypatch):
        if request.param == "replacing":
            monkeypatch.setattr(np, "matmul", ag.matmul)


@pytest.mark.parametrize("first", "?bBhHiIlLefdFD")
def test_promotion_and_casting_to_out(first):
    a = np.ones((2, 2), first)
    for second in "?bBhHiIlLefdFD":
        b = np.ones((2, 2), second)
        assert ag.matmul(a[:0], b).dtype == (a @ b).dtype
        if np.can_cast(a.dtype, b.dtype, "same_kind"):
            ag.plan(a, a, out=b)
        else:
            with pytest.raises(TypeError, match="Cannot cast"):
                ag.plan(a, a, out=b)


@pytest.mark.parametrize(
    ("a", "b", "options", "expected"),
    [
        ("float8_e4m3fn", "float8_e5m2", {}, "bfloat16"),
        ("bfloat16", "float16", {}, "float32"),
        ("bfloat16", "int8", {}, "bfloat16"),
        ("float16", "float16", {"bias": np.ones(2)}, "float16"),
        ("int8", "int8", {"alpha": 2, "activation": "relu"}, "int8"),
        ("int8", "int8", {"alpha": 2.0}, "float32"),
        ("int64", "int64", {"bias": np.ones(2)}, "float64"),
        ("int8", "int8", {"activation": "gelu"}, "float32"),
        ("float32", "float32", {"dtype": ml_dtypes.bfloat16}, "bfloat16"),
        ("float32", "float32", {"dtype": bool, "epilogue": lambda x: x > 0}, "bool"),
    ],
)
def test_result_types(a, b, options, expected):
    assert ag.gemm(np.ones((2, 2), a), np.ones((2, 2), b), **options).dtype == expected


def test_integer_sums_do_not_wrap_on_their_way_to_floats():
    x = np.full((1, 40_000), 255, np.uint8)
    assert ag.gemm(x, x.T, alpha=0.5, dtype=np.float64).item() == 40_000 * 255**2 / 2
    assert ag.gemm(x, x.T, epilogue=lambda x: (x >> 4) * 1.0, dtype=np.float64).item() == 40_000 * 255**2 >> 4
    assert ag.matmul(np.int32([2**30]), np.int32([8]), dtype=np.float32) == 2.0**33


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint32, np.uint64])
def test_integer_terms_do_not_wrap_on_their_way_to_floats(dtype):
    one = np.ones((1, 1), dtype)
    assert ag.gemm(one, one, one, alpha=0.5, beta=-2).item() == -1.5
    assert ag.gemm(one, one * 4, one * 2, alpha=2**30, beta=-(2**30), dtype=np.float32).item() == 2**31
    assert ag.gemm(*[np.ones((1, 1))] * 2, one, beta=-3).item() == -2


def test_beta_as_an_array():
    one = np.ones((1, 1), np.complex64)
    assert ag.gemm(one, one, 2 * one, beta=np.array([1j])).item() == 1 + 2j
    assert ag.gemm(one, one, np.nan * one, beta=np.zeros(1)).item() == 1


def test_whole_float_factors_keep_integers_exact():
    big = np.array([[2**60 + 1]])
    assert ag.gemm(big, [[1]], big, alpha=2.0, beta=-1.0, dtype=np.int64).item() == 2**60 + 1


def test_dtype_rounds_before_a_wider_out():
    assert ag.matmul(np.float32([[2049]]), np.float32([[1]]), np.zeros((1, 1)), dtype=np.float16).item() == 2048


def test_as_many_axes_as_numpy_has():
    assert ag.matmul(np.ones((1,) * 62 + (2, 2)), np.ones((3, 2, 2))).shape == (1,) * 61 + (3, 2, 2)


def test_out_may_add_batch_axes_and_come_in_a_tuple():
    out = np.zeros((3, 2, 2))
    assert ag.matmul(np.eye(2), [[1, 2], [3, 4]], out=(out,)) is out
    assert out.tolist() == [[[1, 2], [3, 4]]] * 3


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "c8"])
def test_byte_swapped_and_unaligned_arrays(dtype):
    values = small_integers((9, 9), dtype)
    field = np.zeros((9, 9), [("pad", "u1"), ("value", dtype)])["value"]
    field[...] = values
    forms = [values, values.astype(values.dtype.newbyteorder()), field]
    for a, b in itertools.product(forms, forms[1:]):
        assert (ag.gemm(a, b, b) == values @ values + values).all()
    for out in forms[1:]:
        assert (ag.matmul(values, values, out=out) == values @ values).all()


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_subclasses_wrap_the_result_as_in_numpy(tmp_path):
    class Tagged(np.ndarray):
        pass

    x = np.arange(4.0).reshape(2, 2)
    mapped = np.memmap(tmp_path / "x", x.dtype, "w+", shape=x.shape)
    mapped[...] = x
    for a, b in itertools.product([x, x.view(Tagged), np.matrix(x), mapped, x.tolist()], repeat=2):
        result = ag.matmul(a, b)
        assert type(result) is type(np.matmul(a, b))
        assert (result == x @ x).all()


def test_vectors_with_an_epilogue():
    matrix, vector = small_integers((3, 4), float), small_integers(4, float, 1)
    rows = np.arange(3.0)
    assert (ag.gemm(matrix, vector, bias=rows, scale_a=rows[:, None]) == matrix @ vector * rows + rows).all()
    assert (ag.gemm(vector, matrix.T, bias=rows, scale_b=rows) == matrix @ vector * rows + rows).all()
    assert ag.gemm(vector, vector, 1.5, alpha=np.array(2.0)) == 2 * vector @ vector + 1.5


@pytest.mark.parametrize("shapes", [((3,), (3, 4)), ((2, 3), (3,)), ((3,), (3,)), ((5, 2, 3), (3,))])
@pytest.mark.parametrize("is_one_number", [False, True])
def test_objects_take_the_scales_of_a_vector_product_as_floats_do(shapes, is_one_number):
    a, b = (np.arange(np.prod(shape)).reshape(shape) for shape in shapes)
    m, n = (1, 1) if is_one_number else ((1, *a.shape)[-2], (*b.shape, 1)[1])
    arrays = {"a": a, "b": b, "scale_a": np.arange(2, 2 + m).reshape(m, 1), "scale_b": np.arange(3, 3 + n)[None]}
    expected, found = (ag.gemm(**{name: x.astype(t) for name, x in arrays.items()}) for t in (float, object))
    np.testing.assert_array_equal(np.asarray(found, float), expected, strict=True)


def test_object_and_longdouble_go_to_numpy():
    thirds = np.full((2, 2), Fraction(1, 3))
    assert "NumPy" in str(ag.plan(thirds, thirds))
    assert ag.gemm(thirds, thirds, thirds, alpha=3, activation="relu").tolist() == [[1, 1], [1, 1]]
    long = np.ones((2, 2), np.longdouble)
    assert ag.matmul(long, long).dtype == np.longdouble
