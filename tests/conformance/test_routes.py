"""Every route gives the plain call's answer, for random types, shapes and epilogues.

The data are small integers or, in integer types, any values, so sums are exact in any order and only the epilogue
rounds. ANYGEMM_TEST_EXAMPLES makes the run longer.
"""

import os
import random
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pytest

import anygemm as ag
from anygemm.runtimes.registry import runtime_for
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError
from tests.support import Guarded, on_device, random_values, require, small_integers

pytestmark = pytest.mark.filterwarnings("ignore:a product of integers")

EXAMPLES = int(os.environ.get("ANYGEMM_TEST_EXAMPLES", "40"))
REALS = [dtype for dtype in dtypes.ALL if dtype.kind != "c"]
# Each keeps its error within a few roundings of its largest input, as none cancels or steps on an inexact value.
FUNCTIONS = {
    "ratio": lambda x, g: x / (abs(x) + 1),
    "gated": lambda x, g: x * g,
    "select": lambda x, g: np.where(x > 0, x, g),
    "square": lambda x, g: x * x,
    "halved": lambda x, g: x * 0.5,
    "saturating": lambda x, g: np.tanh(x / 16) * 100,
    "narrowed": lambda x, g: x.astype(np.int32).astype(np.int8) + g,
    "widened": lambda x, g: x.astype(np.float64) / 3,
    "shifted": lambda x, g: x >> 3,
    "sign": lambda x, g: x > 0,
    "operand alone": lambda x, g: g,
    "number alone": lambda x, g: (x * 3, 7)[1],
}


class Call(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    options: dict[str, Any]
    answer: np.ndarray

    def __str__(self):
        def brief(value):
            if isinstance(value, tuple):
                return [*map(brief, value)]
            names = [name for name, function in FUNCTIONS.items() if function is value]
            return f"{value.dtype}{value.shape}" if isinstance(value, np.ndarray) else names or value

        return f"{brief(self.a)} @ {brief(self.b)}, { ({name: brief(each) for name, each in self.options.items()}) }"


def draw_arguments(draw):
    def values(shape, dtype):
        return small_integers(shape, dtype, draw.randrange(99))

    def number_or_array(shape):
        return draw.choice([2, -1.0, 0.5, 0, np.float64(2), np.int8(3), *[values(shape, draw.choice(REALS))] * 6])

    a_type = draw.choice([*dtypes.ALL, *dtypes.INTEGERS[:5]])
    b_type = draw.choice([a_type, a_type, draw.choice(dtypes.ALL)])
    m, n, k = draw.choice([1, 5, 37]), draw.choice([1, 7, 40]), draw.choice([0, 1, 7, 90, 400])
    a = values(draw.choice([(m, k), (m, k), (2, m, k), (k,)]), a_type)
    b = values(draw.choice([(k, n), (k, n), (2, k, n), (k,)]), b_type)
    if all(dtype in dtypes.INTEGERS[:4] for dtype in (a_type, b_type)) and draw.random() < 0.5:
        a, b = random_values(a.shape, a_type), random_values(b.shape, b_type, 1)
    shape = np.matmul(np.zeros(a.shape), np.zeros(b.shape)).shape
    choices = {
        "dtype": draw.choice([*dtypes.ALL, dtypes.FLOAT64, dtypes.FLOAT32, dtypes.INT32]),
        "alpha": number_or_array((1,)),
        "scale_a": number_or_array((m if a.ndim > 1 else 1, 1)),
        "scale_b": number_or_array((n if b.ndim > 1 else 1,)),
        "c": number_or_array(shape),
        "beta": number_or_array((1,)),
        "bias": number_or_array(shape[-1:]),
        "activation": "relu",
    }
    options = {name: value for name, value in choices.items() if draw.random() < (0.5 if name == "dtype" else 0.2)}
    if draw.random() < 0.6:
        options |= {"epilogue": draw.choice([*FUNCTIONS.values()]), "operands": (number_or_array(shape),)}
    return a, b, options


def calls():
    draw, count = random.Random(0), 0
    while count < EXAMPLES:
        a, b, options = draw_arguments(draw)
        try:
            answer = np.asarray(ag.gemm(a, b, **options))
        except TypeError:  # types that do not go together, such as a shift of floats
            continue
        count += 1
        yield Call(a, b, options, answer)


def assert_same(result, call):
    result, answer = np.asarray(result), call.answer
    assert (result.dtype, result.shape) == (answer.dtype, answer.shape), str(call)
    if dtypes.is_exact(answer.dtype) and not rounds_on_the_way(call):
        np.testing.assert_array_equal(result, answer, str(call))
        return
    is_exact = dtypes.is_exact(answer.dtype)
    step = 2.0**-23 if is_exact else float(ml_dtypes.finfo(answer.dtype).eps)
    result, answer = result.astype(complex), answer.astype(complex)
    slack = 0 if not is_exact else 1  # the last bit of a float may decide which integer it rounds to
    size = np.abs(answer[np.isfinite(answer)]).max(initial=0)
    rtol = step if call.answer.itemsize < 4 else 8 * step
    np.testing.assert_allclose(result, answer, rtol, slack + size * min(rtol, 2.0**-20), err_msg=str(call))


def rounds_on_the_way(call):
    return call.options.get("epilogue") in [FUNCTIONS[name] for name in ("ratio", "saturating", "widened")]


def in_blocks(a, b, options):
    return ag.gemm(a, b, **options, memory=SMALL_BUDGET)


def by_dask(a, b, options):
    da = pytest.importorskip("dask.array")

    def chunked(x):
        """Uneven chunks after an empty one, as slicing leaves them."""
        if not isinstance(x, np.ndarray) or not x.ndim:
            return x
        return da.from_array(x, [(0, *np.diff([*range(0, size, 33), size]).tolist()) for size in x.shape])

    lazy = ag.gemm(chunked(a), chunked(b), **{name: chunked(value) for name, value in options.items()})
    return lazy.compute(scheduler="synchronous")


def packed(a, b, options):
    return ag.gemm(a, ag.pack(b), **options)


def packed_in_blocks(a, b, options):
    return in_blocks(a, ag.pack(b), options)


def planned(a, b, options):
    arrays = {name: value for name, value in options.items() if isinstance(value, np.ndarray | tuple)}
    return ag.plan(a, b, **options)(a, b, **arrays)


def into_out(a, b, options):
    answer = np.asarray(ag.gemm(a, b, **options))
    out = Guarded(answer, layout="col", pad=1, poisoned=True)
    ag.gemm(a, b, **options, out=out.array)
    return out.read()


SMALL_BUDGET = 24_000


@pytest.mark.parametrize("route", [in_blocks, by_dask, packed, packed_in_blocks, planned, into_out])
def test_routes_on_the_host(route):
    for call in calls():
        assert_same(route(call.a, call.b, call.options), call)


def is_refused_by_right(device, call):
    """Whether the call stores a type that the device lacks."""
    stored = {call.a.dtype, call.b.dtype, call.answer.dtype}
    lacking = [*runtime_for(device).device.lacking, *dtypes.COMPLEXES * (device == "webgpu")]
    return any(dtype in lacking for dtype in (*stored, dtypes.promote(call.a.dtype, call.b.dtype)))


@pytest.mark.parametrize("memory", [None, SMALL_BUDGET])
@pytest.mark.parametrize("device", ["cuda", "opencl", "webgpu"], indirect=True)
def test_host_operands_on_a_device(device, memory):
    for call in list(calls())[bool(memory) :: 2]:
        try:
            result = ag.gemm(call.a, call.b, **call.options, device=device, memory=memory)
        except UnsupportedError:
            assert is_refused_by_right(device, call), str(call)
        else:
            assert_same(result, call)


@pytest.mark.parametrize("device", ["cuda", "opencl"], indirect=True)
def test_operands_that_are_on_a_device(device):
    for call in list(calls())[::2]:
        options = {name: on_device(value, device) for name, value in call.options.items()}
        assert_same(ag.gemm(on_device(call.a, device), ag.pack(on_device(call.b, device)), **options), call)


@pytest.mark.parametrize("route", [{"memory": 1 << 20}, {"device": "opencl"}, {"device": "cuda"}], ids=str)
def test_an_integer_sum_is_divided_as_a_float(route):
    require(route.get("device", "cpu"))
    a, b = np.ones((2, 7), np.int8), np.ones((7, 2), np.int8)
    assert (ag.gemm(a, b, epilogue=lambda x: x / (x + 1), dtype=np.float64, **route) == 0.875).all()


def test_host_integers_keep_their_wide_types_on_a_device_without_them():
    options = {"device": require("webgpu"), "dtype": np.int32}
    a = np.full((2, 2001), 127, np.int8)
    assert (ag.gemm(a, a.T, alpha=np.float32(1), **options) == 2001 * 127**2).all()  # an odd number past 2^24
    a = np.full((2, 8), 2**15 - 1, np.int16)
    assert (ag.gemm(a, a.T, epilogue=lambda x: x / 8, **options) == (2**15 - 1) ** 2).all()
    assert "on the CPU: the sums need int64" in str(ag.plan(a, a.T, epilogue=lambda x: x / 8, **options))
