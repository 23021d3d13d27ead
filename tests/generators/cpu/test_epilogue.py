"""The vector printer of epilogues, operation by operation, against NumPy."""

import math

import mpmath
import numpy as np
import pytest

from anygemm.epilogue.expression import Expression, Node
from anygemm.support import dtypes
from tests.support.cpu import CODE_PATHS, apply_epilogue

every_path = pytest.mark.parametrize("isa", CODE_PATHS)


def operation(op, result, *input_types, detail=None):
    inputs = [Node("operand", dtypes.working(dtype), detail=number) for number, dtype in enumerate(input_types)]
    return Expression((*inputs, Node(op, result, tuple(range(len(inputs))), detail)))


def awkward_values(dtype):
    rng = np.random.default_rng(0)
    if dtype == dtypes.BOOL:
        return rng.integers(0, 2, 77).astype(bool)
    if dtypes.is_exact(dtype):
        limits = np.iinfo(dtype)
        spread = rng.integers(limits.min, limits.max, 70, dtype) >> rng.integers(0, 8 * dtype.itemsize, 70, dtype)
        return np.concatenate([np.array([0, 1, 2, 3, limits.min, limits.max, limits.max - 1], dtype), spread])
    edges = [0.0, -0.0, 0.5, 1.5, 2.5, -2.5, np.inf, -np.inf, np.nan, 2.0**31, -(2.0**31), 2.0**32, 2.0**63, 2.0**64]
    values = np.concatenate([edges, rng.standard_normal(63) * 10.0 ** rng.integers(-3, 20, 63)]).astype(dtype)
    return rng.standard_normal(154).view(complex).astype(dtype) if dtype.kind == "c" else values


def assert_matches(expression, operands, isa, rtol=0):
    expected = expression.evaluate(np.zeros(operands[0].shape), operands, ())
    result = apply_epilogue(expression, operands, expression.dtype, isa)
    if rtol:
        np.testing.assert_allclose(result, expected, rtol=rtol)
    else:
        np.testing.assert_array_equal(result, expected)


WORKING = sorted({dtypes.working(dtype) for dtype in dtypes.ALL}, key=str)
ARITHMETIC = ["add", "subtract", "multiply", "divide", "negative"]
ORDERED = ["absolute", "minimum", "maximum", "equal", "not_equal", "less", "less_equal"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor"]
OPERATIONS = {
    "b": BITWISE,
    "i": [*ARITHMETIC, *ORDERED, *BITWISE, "left_shift", "right_shift"],
    "f": [*ARITHMETIC, *ORDERED, "sqrt", "rint", "floor"],
    "c": [*ARITHMETIC, "conjugate"],
}


@every_path
@pytest.mark.parametrize("dtype", WORKING, ids=str)
def test_operations(dtype, isa):
    x = awkward_values(dtype)
    for op in OPERATIONS[dtype.kind.replace("u", "i")]:
        y = np.roll(x, 5)
        if op.endswith("shift"):
            y = (np.arange(x.size) % (8 * dtype.itemsize)).astype(dtype)
        elif op == "divide" and dtypes.is_exact(dtype):
            y = np.where((y == 0) | (y == ~dtype.type(0)), dtype.type(7), y)
        operands = [x, y][: getattr(np, op).nin]
        result = dtypes.BOOL if op in ORDERED[3:] else dtype
        rtol = 8 * np.finfo(dtype).eps if dtype.kind == "c" else 0
        assert_matches(operation(op, result, *[dtype] * len(operands)), operands, isa, rtol)
    assert_matches(operation("where", dtype, dtypes.BOOL, dtype, dtype), [awkward_values(dtypes.BOOL), x, x[::-1]], isa)


@every_path
@pytest.mark.parametrize("source", WORKING, ids=str)
def test_casts(source, isa):
    for target in WORKING:
        if source.kind != "c" or target.kind in "cb":
            assert_matches(operation("cast", target, source), [awkward_values(source)], isa)


@every_path
@pytest.mark.parametrize("dtype", [*dtypes.FLOAT8S, dtypes.FLOAT16, dtypes.BFLOAT16], ids=str)
def test_narrow_floats_widen_exactly_and_round_to_nearest_even(dtype, isa):
    every_value = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    copy = Expression((Node("operand", dtypes.FLOAT32, detail=0),))
    with np.errstate(all="ignore"):
        wide = every_value.astype(np.float32)
        np.testing.assert_array_equal(apply_epilogue(copy, [every_value], dtypes.FLOAT32, isa), wide)
        halfway = np.concatenate([wide[:-1] / 2 + wide[1:] / 2, wide * 1.03125, wide * 1.0625, wide * 1e3, wide])
        near = np.concatenate([halfway, np.nextafter(halfway, np.inf), np.nextafter(halfway, -np.inf)])
        expected = near.astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(apply_epilogue(copy, [near], dtype, isa).astype(np.float32), expected)
    assert_matches(operation("round_to", dtypes.FLOAT32, dtypes.FLOAT32, detail=dtype), [near], isa)


@every_path
@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.FLOAT64], ids=str)
@pytest.mark.parametrize("op", ["exp", "log", "tanh", "erf", "sin", "cos"])
def test_functions_are_within_three_ulp(op, dtype, isa):
    rng, info = np.random.default_rng(1), np.finfo(dtype)
    magnitudes = 2.0 ** rng.uniform(info.minexp - info.nmant, info.maxexp - 1, 200)
    x = np.concatenate([rng.uniform(-7, 7, 1500), rng.uniform(-1.1, 1, 300) * math.log(info.max), magnitudes])
    x = np.concatenate([x, rng.integers(1, 2 ** np.arange(2, 40)) * (math.pi / 2)])
    x = (np.abs(x) if op == "log" else x if op in ("sin", "cos") else x[x < math.log(info.max)]).astype(dtype)
    result = apply_epilogue(operation(op, dtype, dtype), [x], dtype, isa)
    with mpmath.workprec(80):
        exact = [getattr(mpmath, op)(float(each)) for each in x]
        ulps = [
            abs(float(got) - want) / float(np.spacing(dtype.type(abs(want))))
            for got, want in zip(result, exact, strict=True)
        ]
    assert max(ulps) <= 3
    special = np.array([0, -0.0, np.inf, -np.inf, np.nan, info.max, -info.max], dtype)
    assert_matches(operation(op, dtype, dtype), [special], isa, rtol=info.eps)
