"""An epilogue is traced again whenever something that it reads has changed, or could have."""

import functools
import math
import types

import numpy as np
import pytest

import anygemm as ag
from anygemm.epilogue.tracing import Tape

ONE = np.ones((1, 1), np.float32)
FACTOR = 2


@pytest.fixture
def traces(monkeypatch):
    seen, trace = [], Tape.trace
    monkeypatch.setattr(Tape, "trace", lambda *call: seen.append(1) or trace(*call))
    return seen


def value(function, **named):
    return ag.gemm(ONE, ONE, epilogue=function, **named).item()


def scaled(x):
    return x * FACTOR


class Model:
    factor = 2

    def __init__(self):
        self.own, self.settings = 2, types.SimpleNamespace(factor=2)

    def method(self, x):
        return x * self.settings.factor

    @property
    def hidden(self):
        return self.own


def test_a_function_of_numbers_and_numpy_is_traced_once(traces):
    for turn in range(3):
        width, kind = math.sqrt(16.0 + turn * 0), np.float32
        assert value(lambda x, w=width: np.where(x > 0, np.tanh(x * 0) + w, math.pi)) == 4
        assert value(lambda x: abs(x).astype(kind) * width * FACTOR) == 8  # noqa: B023
    assert len(traces) == 2


def test_whatever_a_function_reads_may_change(monkeypatch):
    model, box, array, factor = Model(), [2], np.array(2.0), 2

    def with_default(x, factor=2):
        return x * factor

    def with_attribute(x):
        alias = scaled
        return x * alias.factor

    number, stateful = type("Number", (float,), {"factor": 2})(1), np.frompyfunc(lambda: box[0], 0, 1)
    monkeypatch.setattr(scaled, "factor", 2, raising=False)
    monkeypatch.setattr(np, "FACTOR", 2, raising=False)
    functions = [
        *(scaled, with_default, with_attribute, model.method, functools.partial(scaled)),
        lambda x: scaled(x),
        lambda x: x * (scaled if factor else with_default).factor,
        lambda x: x * [scaled][0].factor,
        lambda x: x * (model or None).own,
        lambda x: x * number.factor,
        lambda x: x * np.FACTOR,
        lambda x: x * stateful(),
        lambda x: x * factor,
        lambda x: x * box[0],
        lambda x: x * array,
        lambda x: x * model.own,
        lambda x: x * model.hidden,
        lambda x: x * model.factor,
        lambda x: x * Model.factor,
        lambda x: (lambda: x * factor)(),
        lambda x: x * globals()["FACTOR"],
    ]
    assert [value(function) for function in functions * 2] == [2] * 2 * len(functions)
    box[0] = array[()] = factor = model.own = model.settings.factor = scaled.factor = number.factor = np.FACTOR = 3
    with_default.__defaults__ = (3,)
    monkeypatch.setattr(Model, "factor", 3)
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert [value(function) for function in functions] == [3] * len(functions)


def test_a_function_with_an_effect_runs_at_every_call():
    count = 0

    def counting(x):
        nonlocal count
        count += 1
        return x * count

    numbers = iter(range(1, 9))
    assert [value(counting) for _ in range(3)] == [value(lambda x: x * next(numbers)) for _ in range(3)] == [1, 2, 3]
    count = 0
    assert [value(counting) for _ in range(3)] == [1, 2, 3]


def test_equal_numbers_that_behave_differently_are_told_apart():
    def over(number):
        return lambda x: x / number

    assert [value(over(zero)) for zero in (0.0, -0.0)] == [math.inf, -math.inf]
    assert [value(np.divide, operands=(zero,)) for zero in (0.0, -0.0)] == [math.inf, -math.inf]
    ints = ONE.astype(np.int32)
    assert [ag.gemm(ints, ints, alpha=two).dtype for two in (2, 2.0)] == [np.int32, np.float64]
    scale = np.array(2.0)
    for scale[()] in (2, 3):
        assert value(None, alpha=scale) == scale
