"""Epilogue functions: what they may do, what they are told when they may not, and what they cost."""

import math

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.promotion import decide_types
from anygemm.core.views import View
from anygemm.epilogue.tracing import MAX_TERMS, UFUNCS, gemm_formula

ONE = np.ones((1, 1), np.float32)
FLOATS = np.array([-np.inf, -130.5, -2.5, -1, -1e-9, 0, 1e-9, 0.5, 1, 1.5, 7, 40, np.inf, np.nan])
INTEGERS = np.array([-(2**31), -77, -8, -1, 0, 1, 2, 7, 31, 32, 300, 2**31 - 1], np.int32)
INTEGER_ONLY = {
    "floor_divide",
    "remainder",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "invert",
    "left_shift",
    "right_shift",
}
INTEGER_TOO = {"absolute", "sign", "square", "minimum", "fmax", "ceil", "trunc", "less", "logical_xor", "negative"}


def ufunc_named(name):
    return getattr(np, name, None) or getattr(pytest.importorskip("scipy.special"), name)


def lowered(function, x, y):
    """The function's value after lowering, with `x` as the sums and `y` as the operand."""
    formula, _, scalars = gemm_formula(1, None, None, 1, None, None, None, function, (y,))
    view = View.dense(x.dtype, (1, 1))
    expression = decide_types(view, view, None, [View.dense(y.dtype, y.shape)], formula, x.dtype, True).epilogue
    return expression.evaluate(x, [y], scalars)


@pytest.mark.parametrize("name", sorted(UFUNCS))
def test_each_ufunc_means_what_it_does_in_numpy(name):
    ufunc = ufunc_named(name)

    def function(x, y):
        return ufunc(*(x, y)[: ufunc.nin])

    for values in [INTEGERS] * (name in INTEGER_ONLY | INTEGER_TOO) + [FLOATS] * (name not in INTEGER_ONLY):
        x, y = np.meshgrid(values, values)
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(lowered(function, x, y), function(x, y).astype(x.dtype), rtol=1e-13)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x**3 + y**-2 + x**0,
        lambda x, y: abs(x) ** 1.5 + abs(y) ** 0.5 + np.power(2, x / 50),
        lambda x, y: np.round(x, 1) + round(2.6) + y.clip(max=3) + np.clip(x, a_min=0, a_max=None),
        lambda x, y: np.where(x > y, 1, 2.5) * np.float32(3) + np.ones_like(x),
        lambda x, y: (x > 0) * y + ((x > 0) + (y > 0)) - ~(x < 1),
        lambda x, y: x.astype(np.int32).astype(np.int8) + y.astype(np.int32).astype(np.uint16) + 0.0,
        lambda x, y: 4,
    ],
)
def test_compound_forms(function):
    x, y = np.meshgrid(FLOATS[1:-2], FLOATS[1:-2])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(lowered(function, x, y), function(x, y), rtol=1e-13)


@pytest.mark.parametrize(
    ("message", "function"),
    [
        ("branch.*np.where", lambda x: x if x > 0 else 0),
        ("branch.*np.maximum", lambda x: max(x, 0)),
        (r"use \.sum.*gemm's result", lambda x: x.sum()),
        ("np.mean.*gemm's result", lambda x: x - np.mean(x)),
        ("reduce with np.add.reduce", lambda x: np.add.reduce(x)),
        ("np.spacing.*gemm's result", lambda x: np.spacing(x)),
        (r"use \.tanh; use np.tanh$", lambda x: x.tanh()),
        (r"x - y \* np.floor", lambda x: x % 2),
        ("np.where in this form", lambda x: np.where(x)),
        ("math module.*ufuncs", lambda x: math.exp(x)),
        ("pass its values to that function", lambda x: divmod(x, 2)),
        ("index", lambda x: x[0]),
        ("ndarray.*operands=", lambda x: x + np.ones(3)),
        ("str.*operands=", lambda x: x + "1); evil("),
        ("return one value.*NoneType", lambda x: None),
        ("left_shift to float32", lambda x: x << 1),
        ("np.floor", lambda x: x // 2),
        ("integer to a computed power", lambda x: x.astype(int) ** x.astype(int)),
        ("sin to complex64", lambda x: np.sin(x * 1j)),
        ("out=", lambda x: np.exp(x, out=x)),
    ],
)
def test_untraceable_operations_are_named(message, function):
    with pytest.raises(TypeError, match=message) as caught:
        ag.gemm(ONE, ONE, epilogue=function)
    assert len(str(caught.value)) < 180


def test_pytorch_in_an_epilogue_is_told_what_to_write():
    torch = pytest.importorskip("torch")
    for message, function in [
        ("call torch.tanh; use np.tanh$", torch.tanh),
        (r"use 1 / \(1 \+ np.exp\(-x\)\)", torch.sigmoid),
        ("torch.lgamma; apply it to gemm's result", torch.lgamma),
        ("operands=", lambda x: torch.ones(1) * x),
        ("operands=", lambda x: torch.add(x, torch.ones(1))),
    ]:
        with pytest.raises(TypeError, match=message):
            ag.gemm(ONE, ONE, epilogue=function)


def test_an_endless_epilogue_is_stopped():
    def endless(x):
        while True:
            x = x + x

    with pytest.raises(ValueError, match=str(MAX_TERMS)):
        ag.gemm(ONE, ONE, epilogue=endless)


def test_a_value_from_an_earlier_call_is_refused():
    kept = []
    ag.gemm(ONE, ONE, epilogue=lambda x: kept.append(x) or x)
    with pytest.raises(ValueError, match="earlier call"):
        ag.gemm(ONE, ONE, epilogue=lambda x: x + kept[0])


def test_closure_values_change_the_result_but_not_the_plan():
    def scaled_by(secret_factor):
        return lambda x: x * secret_factor + 1

    assert [ag.gemm(ONE, ONE, epilogue=scaled_by(factor)).item() for factor in (2.0, 1234.5)] == [3, 1235.5]
    first, second = (ag.plan(ONE, ONE, epilogue=scaled_by(factor)) for factor in (2.0, 1234.5))
    assert first._planned is second._planned
    assert "secret" not in second.source and "1234.5" not in second.source
