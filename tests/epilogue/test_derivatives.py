"""The gradient of every function that an epilogue may call, against central differences."""

import numpy as np
import pytest

from anygemm.core.options import Options
from anygemm.epilogue.derivatives import Pullback, Recording
from anygemm.epilogue.tracing import ACTIVATIONS, UFUNCS
from anygemm.ops.matmul.arguments import record_arguments
from tests.epilogue.test_tracing import INTEGER_ONLY, lowered, ufunc_named

X, Y = np.meshgrid([-2.3, -0.7, 0.4, 0.9, 1.6], [-1.2, 0.3, 2.1])
STEP = 1e-6


def check(function=None, activation=None):
    call, _, scalars = record_arguments(
        (1, None, None, 1, None, None, *[Y] * bool(function)), activation, function, Options()
    )
    forward = function or (lambda x, y: x._tape.apply(activation, x))
    for argument, (dx, dy) in enumerate([(STEP, 0), (0, STEP)][: 1 + bool(function)]):
        pullback = Pullback(Recording(call.operation.formula, tuple(scalars)), argument)
        expected = (lowered(forward, X + dx, Y + dy) - lowered(forward, X - dx, Y - dy)) / (2 * STEP)
        found = lowered(lambda x, y: pullback(x, *[y] * bool(function), 3.0), X, Y)  # noqa: B023
        is_defined = np.isfinite(expected)
        assert is_defined.any()
        np.testing.assert_allclose(found[is_defined], 3 * expected[is_defined], rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", sorted(UFUNCS - INTEGER_ONLY))
def test_each_ufunc(name):
    ufunc = ufunc_named(name)
    check(lambda x, y: ufunc(*(x, y)[: ufunc.nin]))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation(activation):
    check(activation=activation)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x**3 * y**-2 + x**0 + abs(x) ** 1.5 + 2**y,
        lambda x, y: np.where(x > y, x * x, np.sin(x) * y) + np.clip(x * y, -1, y),
        lambda x, y: x.astype(np.float64) * x.astype(np.int32) + np.round(y, 0),
        lambda x, y: 4,
    ],
)
def test_compound_forms(function):
    check(function)
