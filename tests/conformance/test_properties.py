"""Random calls on every device, against NumPy. ANYGEMM_TEST_EXAMPLES makes the run longer."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from ml_dtypes import bfloat16

import anygemm as ag
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError
from tests.support import Guarded, assert_product, exact_product, guarded_product, random_values, small_integers

# What every device must take. The others may be refused, by name, on OpenCL and WebGPU.
PORTABLE = (dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.INT32, dtypes.INT8, dtypes.UINT8)
sizes = st.one_of(st.integers(0, 9), st.integers(1, 70), st.sampled_from([64, 127, 128, 129, 257]))


@st.composite
def placed(draw, values, device, poisoned=False):
    steps = st.tuples(*[st.sampled_from([1, 1, 1, -1, 2])] * values.ndim)
    layout, pad, offset = (
        draw(st.sampled_from(["row", "col"])),
        draw(st.sampled_from([0, 1, 8])),
        draw(st.integers(0, 1)),
    )
    return Guarded(values, device, layout, pad=pad, offset=offset, steps=draw(steps), poisoned=poisoned)


@pytest.mark.parametrize("dtype", dtypes.ALL, ids=str)
def test_every_type(device, dtype):
    a, b = random_values((37, 50), dtype, 1), random_values((50, 29), dtype, 2)
    try:
        result = ag.matmul(ag.to_device(a, device), ag.to_device(b, device)).numpy()
    except UnsupportedError as error:
        assert device in ("opencl", "webgpu") and dtype not in PORTABLE and dtype.name in str(error)
    else:
        assert result.dtype == (bfloat16 if dtype in dtypes.FLOAT8S else dtype)
        assert_product(result, a, b)


@given(data=st.data())
def test_shapes_strides_types_and_broadcasting(device, data):
    draw = data.draw
    types = st.sampled_from(dtypes.ALL if device in ("cpu", "cuda") else PORTABLE)
    a_type = draw(types)
    b_type = draw(st.one_of(st.just(a_type), types))
    dtype = dtypes.promote(a_type, b_type)
    assume(device != "webgpu" or dtype.itemsize <= 4)
    m, n, k = draw(sizes), draw(sizes), draw(sizes)
    a_batch, b_batch = draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3)).input_shapes
    a = small_integers(draw(st.sampled_from([(*a_batch, m, k)] * 4 + [(k,)])), a_type, 1)
    b = small_integers(draw(st.sampled_from([(*b_batch, k, n)] * 4 + [(k,)])), b_type, 2)
    expected, extras = np.asarray(exact_product(a, b)), {}
    if draw(st.booleans()):
        c = small_integers(expected.shape[draw(st.integers(0, expected.ndim)) :], dtype, 3)
        expected, extras = 2 * expected + 3 * c.astype(expected.dtype), {"alpha": 2, "beta": 3}
        assume(dtype != dtypes.BOOL)
        extras["c"] = draw(placed(c, device)).array
    expected = np.asarray(expected.astype(np.int64) if dtypes.is_exact(dtype) else expected).astype(dtype)

    lhs, rhs = draw(placed(a, device)).array, draw(placed(b, device)).array
    if draw(st.booleans()):
        out = draw(placed(expected, device, poisoned=True))
        ag.gemm(lhs, rhs, out=out.array, **extras)
        result = out.read()
    else:
        result = np.asarray(ag.gemm(lhs, rhs, **extras))
    assert (result.dtype, result.shape) == (dtype, expected.shape)
    assert (result == expected).all()


@given(data=st.data())
def test_out_may_be_any_window_of_the_operands(device, data):
    size = data.draw(st.sampled_from([3, 40]))
    values = small_integers((2 * size, 2 * size), np.float32)
    whole = Guarded(values, device)

    def window():
        row, column, is_transposed = (data.draw(st.sampled_from(each)) for each in ([0, 1, size], [0, size], [0, 1]))
        return lambda x: (x.T if is_transposed else x)[row : row + size, column : column + size]

    a, b, c, out = window(), window(), window(), window()
    ag.gemm(whole.view(a), whole.view(b), whole.view(c), out=whole.view(out))
    out(values)[...] = a(values) @ b(values) + c(values)
    assert (whole.read() == values).all()


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
@pytest.mark.parametrize(("n", "k"), [(200, 1000), (5, 3000), (4, 4)])
def test_batch_invariant_rows_have_the_same_bits(device, dtype, n, k):
    x, w = random_values((700, k), dtype, 1), random_values((n, k), dtype, 2)
    rows, weights = Guarded(x, device), Guarded(w, device).array.T
    options = {"batch_invariant": True, "dtype": np.float32}
    whole = np.asarray(ag.matmul(rows.array, weights, **options))
    assert_product(whole, x, w.T)

    def some(count):
        return rows.view(lambda x: x[-count:])

    # Each size at which the kernel changes, with or without the option, and the size before it.
    kernels = [(ag.plan(some(m), weights).kernel, ag.plan(some(m), weights, **options).kernel) for m in range(1, 300)]
    changes = {m + shift for m in range(1, len(kernels)) if kernels[m] != kernels[m - 1] for shift in (0, 1)}
    for count in sorted(changes | {1, 2, 17, 129}):
        assert np.asarray(ag.matmul(some(count), weights, **options)).tobytes() == whole[-count:].tobytes(), count
    stacked = rows.view(lambda x: x.reshape(7, 100, k)[:, :3])
    assert np.asarray(ag.matmul(stacked, weights, **options)).tobytes() == whole.reshape(7, 100, n)[:, :3].tobytes()
    assert np.asarray(ag.matmul(rows.view(lambda x: x[5]), weights, **options)).tobytes() == whole[5].tobytes()


def grouped_reference(a, b, ends):
    expected, start = np.zeros((len(a), b.shape[-1])), 0
    for weights, end in zip(b, np.maximum.accumulate(np.clip(ends, 0, len(a))), strict=True):
        expected[start:end], start = exact_product(a[start:end], weights), end
    return expected


@pytest.mark.parametrize(("dtype", "layout"), [(np.float32, "row"), (bfloat16, "col"), (np.float16, "row")])
@given(lengths=st.lists(st.sampled_from([0, 0, 1, 5, 64, 130]), max_size=5), spare=st.sampled_from([0, 3, 140]))
def test_grouped_products(device, dtype, layout, lengths, spare):
    ends = np.cumsum(lengths, dtype=np.int32)
    a, b = small_integers((sum(lengths) + spare, 40), dtype, 1), small_integers((len(ends), 40, 72), dtype, 2)
    out = Guarded(np.empty((len(a), 72), dtype), device, poisoned=True)
    ag.grouped_matmul(Guarded(a, device).array, Guarded(b, device, layout).array, ends, out=out.array)
    assert (out.read() == grouped_reference(a, b, ends).astype(dtype)).all()


@pytest.mark.parametrize("device", ["cuda", "opencl", "webgpu"], indirect=True)
@pytest.mark.parametrize("ends", [[-5, 40, 10, 10**9], [2**31 - 1, -(2**31), 0, 7], [30, 20, 10, 0]])
@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_wild_offsets_on_a_device_stay_inside_the_operands(device, ends, dtype):
    a, b = small_integers((100, 40), dtype, 1), small_integers((4, 40, 72), dtype, 2)
    out = Guarded(np.empty((100, 72), dtype), device, poisoned=True)
    ag.grouped_matmul(*(Guarded(x, device).array for x in (a, b, np.array(ends, np.int32))), out=out.array)
    assert (out.read() == grouped_reference(a, b, ends).astype(dtype)).all()


@pytest.mark.parametrize("precision", ["split", "tf32"])
def test_precision_permits_but_does_not_require_a_faster_route(device, precision):
    a, b = random_values((130, 200), np.float32, 1), random_values((200, 140), np.float32, 2)
    assert_product(guarded_product(a, b, device, precision=precision), a, b, precision=precision)


def test_batch_invariance_holds_through_an_epilogue(device):
    """A compiler may fuse the multiplication with the addition in one kernel, and not in another."""
    x, w, bias = (random_values(shape, np.float32, seed) for seed, shape in enumerate([(300, 70), (70, 301), (301,)]))
    options = {"alpha": 0.3, "bias": bias, "batch_invariant": True, "device": device}
    whole = ag.gemm(x, w, **options)
    for count in (1, 15, 77):
        assert ag.gemm(x[:count], w, **options).tobytes() == whole[:count].tobytes(), count
