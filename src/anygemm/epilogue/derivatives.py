"""The gradient of a formula, as one more epilogue function: it runs the formula again, and then its terms backward."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm.epilogue.formula import Formula, Term
from anygemm.epilogue.tracing import NUMBERS, Tape, Traced
from anygemm.support import dtypes

_GROWTH = 12  # a gradient may have this many times the terms that a caller's function may


def _call(op: str, *inputs: Any) -> Traced:
    return next(each for each in inputs if type(each) is Traced)._tape.apply(op, *inputs)


def _where(condition: Traced, chosen: Any, other: Any) -> Traced:
    return _call("where", condition, chosen, other)


def _tanh_gelu_slope(x: Traced, _: Traced) -> Traced:
    scale = 2 * math.sqrt(2 / math.pi)
    weight = _call("expit", x * (scale + 0.044715 * scale * x * x))
    return weight + weight * (1 - weight) * x * (scale + 3 * 0.044715 * scale * x * x)


# The derivatives of functions of one input, given the input and the result.
_SLOPES: dict[str, Callable[[Any, Any], Any]] = {
    "absolute": lambda x, y: np.sign(x),
    "fabs": lambda x, y: np.sign(x),
    "square": lambda x, y: 2 * x,
    "reciprocal": lambda x, y: -y * y,
    "sqrt": lambda x, y: 0.5 / y,
    "cbrt": lambda x, y: 1 / (3 * y * y),
    "exp": lambda x, y: y,
    "exp2": lambda x, y: y * math.log(2),
    "expm1": lambda x, y: np.exp(x),
    "log": lambda x, y: 1 / x,
    "log2": lambda x, y: 1 / math.log(2) / x,
    "log10": lambda x, y: 1 / math.log(10) / x,
    "log1p": lambda x, y: 1 / (1 + x),
    "sin": lambda x, y: np.cos(x),
    "cos": lambda x, y: -np.sin(x),
    "tan": lambda x, y: 1 + y * y,
    "arcsin": lambda x, y: 1 / np.sqrt((1 - x) * (1 + x)),
    "arccos": lambda x, y: -1 / np.sqrt((1 - x) * (1 + x)),
    "arctan": lambda x, y: 1 / (1 + x * x),
    "sinh": lambda x, y: np.cosh(x),
    "cosh": lambda x, y: np.sinh(x),
    "tanh": lambda x, y: 1 - y * y,
    "arcsinh": lambda x, y: 1 / np.hypot(x, 1),
    "arccosh": lambda x, y: 1 / (np.sqrt(x - 1) * np.sqrt(x + 1)),
    "arctanh": lambda x, y: 1 / ((1 - x) * (1 + x)),
    **dict.fromkeys(("deg2rad", "radians"), lambda x, y: math.pi / 180),
    **dict.fromkeys(("rad2deg", "degrees"), lambda x, y: 180 / math.pi),
    "erf": lambda x, y: 2 / math.sqrt(math.pi) * np.exp(-x * x),
    "expit": lambda x, y: y * (1 - y),
    "logit": lambda x, y: 1 / (x * (1 - x)),
    "gelu": lambda x, y: 0.5 + 0.5 * _call("erf", x * 0.5**0.5) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
    "gelu_tanh": _tanh_gelu_slope,
    "silu": lambda x, y: (weight := _call("expit", x)) + y * (1 - weight),
}


def _to_the_winner(loses: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """As in PyTorch and JAX, a tie is shared."""
    return lambda g, _, x, y: [
        _where(loses(own, other), 0, _where(own == other, g / 2, g)) for own, other in ((x, y), (y, x))
    ]


def _to_the_result(g: Traced, result: Traced, x: Traced, y: Traced) -> Any:
    return _where(result == x, g, 0), _where(result == x, 0, g)


def _of_power(g: Traced, result: Traced, x: Traced, y: Traced) -> Any:
    return _where(y == 0, 0, g * y * _call("power", x, y - 1)), _where(x == 0, 0, g * result * np.log(x))


# From the result's gradient, the result and the inputs, to the inputs' gradients.
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("positive", "as_real"), lambda g, _, x: [g]),
    "negative": lambda g, _, x: [-g],
    "conjugate": lambda g, _, x: [g.conj()],
    "add": lambda g, _, x, y: (g, g),
    "subtract": lambda g, _, x, y: (g, -g),
    "multiply": lambda g, _, x, y: (g * y.conj(), g * x.conj()),
    "weigh": lambda g, _, x, weight: (_call("weigh", g, weight.conj()), g * x.conj()),
    "divide": lambda g, result, x, y: (g / y.conj(), -g * (result / y).conj()),
    "power": _of_power,
    "where": lambda g, _, condition, x, y: (None, _where(condition, g, 0), _where(condition, 0, g)),
    "relu": lambda g, _, x: [_where(x <= 0, 0, g)],
    "maximum": _to_the_winner(np.less),
    "minimum": _to_the_winner(np.greater),
    "at_least": lambda g, _, x, limit: (_where(x < limit, 0, g), _where(x < limit, g, 0)),
    "at_most": lambda g, _, x, limit: (_where(x > limit, 0, g), _where(x > limit, g, 0)),
    "fmax": _to_the_result,
    "fmin": _to_the_result,
    "hypot": lambda g, result, x, y: (g * x / result, g * y / result),
    "arctan2": lambda g, _, y, x: (g * x / (x * x + y * y), -g * y / (x * x + y * y)),
    "logaddexp": lambda g, _, x, y: (g * _call("expit", x - y), g * _call("expit", y - x)),
    "logaddexp2": lambda g, result, x, y: (g * np.exp2(x - result), g * np.exp2(y - result)),
    "copysign": lambda g, result, x, y: (g * np.sign(x) * np.sign(result), None),
    "heaviside": lambda g, _, x, y: (None, _where(x == 0, g, 0)),
}


def _input_gradients(term: Term, gradient: Traced, result: Traced, inputs: list[Traced]) -> Any:
    """None for each input of a function that is flat wherever it is smooth."""
    if term.op in _RULES:
        return _RULES[term.op](gradient, result, *inputs)
    if term.op in _SLOPES:
        return [gradient * np.conjugate(_SLOPES[term.op](inputs[0], result))]
    if term.op == "raise_to" and term.detail:
        return [gradient * (term.detail * gradient._tape.apply("raise_to", *inputs, detail=term.detail - 1)).conj()]
    if term.op == "astype" and not dtypes.is_exact(dtypes.BY_NAME[term.detail]):
        return [gradient]
    return [None] * len(inputs)


@dataclass(frozen=True)
class Recording:
    """A formula with its numbers, as a function of the sum and the formula's arrays."""

    formula: Formula
    scalars: tuple[Any, ...]

    def __call__(self, total: Traced, *arrays: Any) -> Traced:
        return self.replay(total, *arrays)[self.formula.result]

    def replay(self, total: Traced, *arrays: Any) -> list[Traced]:
        """The value of each term."""
        tape, values = total._tape, list[Traced]()
        tape.most_terms *= _GROWTH
        for term in self.formula.terms:
            if term.op == "scalar":
                values.append(Traced(tape, tape.scalar(self.scalars[term.detail[0]], term.detail[1])))
            elif term.inputs:
                values.append(tape.apply(term.op, *(values[each] for each in term.inputs), detail=term.detail))
            else:
                values.append(total if term.op == "sum" else _traced(tape, arrays[term.detail]))
        return values


def _traced(tape: Tape, array: Any) -> Traced:
    """An array of no dimensions arrives as a number."""
    return tape.apply("positive", array) if isinstance(array, NUMBERS) else array


@dataclass(frozen=True)
class Pullback:
    """A function of a recording's arguments and its result's gradient, that gives the gradient of one argument.

    Complex gradients are PyTorch's. That of a real value is the real part of what this gives.
    """

    recording: Recording
    argument: int  # 0 for the sum, and from 1 on the arrays

    def __call__(self, total: Traced, *others: Any) -> Any:
        formula, values = self.recording.formula, self.recording.replay(total, *others[:-1])
        terms, seed = formula.terms, _traced(total._tape, others[-1])
        depends = {terms.index(Term("operand", (), self.argument - 1)) if self.argument else 0}
        for position, term in enumerate(terms):
            if not depends.isdisjoint(term.inputs):
                depends.add(position)

        def real_input(position: int) -> Traced:
            """A number is recorded again, as each use of one decides its type. Integers might wrap."""
            tape, term = total._tape, terms[position]
            is_number = term.op == "scalar"
            return tape.apply("as_real", self.recording.scalars[term.detail[0]] if is_number else values[position])

        gradients = {formula.result: seed}
        for position in sorted(depends, reverse=True):
            if position in gradients and (sources := terms[position].inputs):
                inputs = [real_input(source) for source in sources]
                parts = _input_gradients(terms[position], gradients[position], values[position], inputs)
                for source, part in zip(sources, parts, strict=True):
                    if part is not None and source in depends:
                        gradients[source] = gradients[source] + part if source in gradients else part
        return gradients.get(min(depends), 0)

    def reach(self) -> tuple[bool, bool]:
        """Whether the gradient depends on the sum, and whether it is just the result's."""
        tape = Tape()
        stand_ins = [Traced(tape, tape.argument("", ...)) for _ in range(len(self.recording.formula.operand_names) + 1)]
        result = self(Traced(tape, 0), *stand_ins)
        needed = {getattr(result, "_position", -1)}
        for position in reversed(range(len(tape.terms))):
            needed.update(tape.terms[position].inputs * (position in needed))
        return 0 in needed, result is stand_ins[-1]
