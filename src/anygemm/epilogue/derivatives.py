"""Reverse-mode differentiation of a formula.

The gradient is itself an epilogue function, a `Pullback`, which is traced and fused like any other. It replays the
formula to get the value of each term, and then applies the chain rule to the terms in reverse order.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from anygemm.epilogue.fingerprints import fingerprint, number_key
from anygemm.epilogue.formula import Formula, Term
from anygemm.epilogue.tracing import NUMBERS, Tape, Traced
from anygemm.support import dtypes

_GROWTH = 12  # a gradient needs several terms for each of the formula's, so its limit is this many times MAX_TERMS


def _call(op: str, *inputs: Any) -> Traced:
    """Records an operation on the tape of the first input that is traced."""
    return next(each for each in inputs if type(each) is Traced)._tape.apply(op, *inputs)


def _where(condition: Traced, chosen: Any, other: Any) -> Traced:
    return _call("where", condition, chosen, other)


def _tanh_gelu_slope(x: Traced, _: Traced) -> Traced:
    """Returns the derivative of GELU's tanh approximation, whose constants `composites._gelu_tanh` explains."""
    scale = 2 * math.sqrt(2 / math.pi)
    weight = _call("expit", x * (scale + 0.044715 * scale * x * x))
    return weight + weight * (1 - weight) * x * (scale + 3 * 0.044715 * scale * x * x)


# The derivative of each function of one input, in terms of its input x and its result y.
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


def _extremum_rule(loses: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Makes the rule for maximum or minimum: the gradient goes to the input that was chosen.

    `loses(own, other)` tells whether `own` was passed over. As in PyTorch and JAX, each input gets half at a tie.
    """
    return lambda g, _, x, y: [
        _where(loses(own, other), 0, _where(own == other, g / 2, g)) for own, other in ((x, y), (y, x))
    ]


def _fmin_fmax_rule(g: Traced, result: Traced, x: Traced, y: Traced) -> Any:
    """Passes the gradient to x if the result equals x, and otherwise to y."""
    return _where(result == x, g, 0), _where(result == x, 0, g)


def _power_rule(g: Traced, result: Traced, x: Traced, y: Traced) -> Any:
    return _where(y == 0, 0, g * y * _call("power", x, y - 1)), _where(x == 0, 0, g * result * np.log(x))


# The rules for the other operations. Each takes the result's gradient g, the result and the inputs, and returns a
# gradient for each input, or None where no gradient flows.
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("positive", "as_real"), lambda g, _, x: [g]),
    "negative": lambda g, _, x: [-g],
    "conjugate": lambda g, _, x: [g.conj()],
    "add": lambda g, _, x, y: (g, g),
    "subtract": lambda g, _, x, y: (g, -g),
    "multiply": lambda g, _, x, y: (g * y.conj(), g * x.conj()),
    "weigh": lambda g, _, x, weight: (_call("weigh", g, weight.conj()), g * x.conj()),
    "divide": lambda g, result, x, y: (g / y.conj(), -g * (result / y).conj()),
    "power": _power_rule,
    "where": lambda g, _, condition, x, y: (None, _where(condition, g, 0), _where(condition, 0, g)),
    "relu": lambda g, _, x: [_where(x <= 0, 0, g)],
    "maximum": _extremum_rule(np.less),
    "minimum": _extremum_rule(np.greater),
    "at_least": lambda g, _, x, limit: (_where(x < limit, 0, g), _where(x < limit, g, 0)),
    "at_most": lambda g, _, x, limit: (_where(x > limit, 0, g), _where(x > limit, g, 0)),
    "fmax": _fmin_fmax_rule,
    "fmin": _fmin_fmax_rule,
    "hypot": lambda g, result, x, y: (g * x / result, g * y / result),
    "arctan2": lambda g, _, y, x: (g * x / (x * x + y * y), -g * y / (x * x + y * y)),
    "logaddexp": lambda g, _, x, y: (g * _call("expit", x - y), g * _call("expit", y - x)),
    "logaddexp2": lambda g, result, x, y: (g * np.exp2(x - result), g * np.exp2(y - result)),
    "copysign": lambda g, result, x, y: (g * np.sign(x) * np.sign(result), None),
    "heaviside": lambda g, _, x, y: (None, _where(x == 0, g, 0)),
}


def _input_gradients(term: Term, gradient: Traced, result: Traced, inputs: list[Traced]) -> Any:
    """Returns the gradient of each of a term's inputs, given the gradient of its result.

    A piecewise constant operation, such as floor or a comparison, gives None for every input.
    """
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
    """A formula with the values of its scalars. It can be called as an epilogue function, on the sum and the arrays."""

    formula: Formula
    scalars: tuple[Any, ...]

    def _anygemm_fingerprint(self) -> Any:
        return self.formula, *map(number_key, self.scalars)

    def __call__(self, total: Traced, *arrays: Any) -> Traced:
        return self.replay(total, *arrays)[self.formula.result]

    def replay(self, total: Traced, *arrays: Any) -> list[Traced]:
        """Records the formula again on the tape of `total`, and returns the value of each term."""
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
    """Returns an operand as a traced value. An array of no dimensions arrives as a number, and is recorded here."""
    return tape.apply("positive", array) if isinstance(array, NUMBERS) else array


@dataclass(frozen=True)
class Pullback:
    """An epilogue function that computes the gradient of one argument of a recording.

    It takes the recording's own arguments, followed by the gradient of the recording's result. Complex gradients follow
    PyTorch's convention. If the argument is real, its gradient is the real part of what is returned.
    """

    recording: Recording
    argument: int  # the argument to differentiate by: 0 for the sum, and 1 + i for the formula's array i

    def _anygemm_fingerprint(self) -> Any:
        return fingerprint(self.recording), self.argument

    def __call__(self, total: Traced, *others: Any) -> Any:
        formula, values = self.recording.formula, self.recording.replay(total, *others[:-1])
        terms, seed = formula.terms, _traced(total._tape, others[-1])
        # The positions of the argument and of every term that depends on it. The lowest is the argument's own.
        depends = {terms.index(Term("operand", (), self.argument - 1)) if self.argument else 0}
        for position, term in enumerate(terms):
            if not depends.isdisjoint(term.inputs):
                depends.add(position)

        def real_input(position: int) -> Traced:
            """Returns a term's value as a float, since integer arithmetic in a derivative might wrap.

            A scalar is recorded afresh, because each use of a scalar decides the type that it is passed in.
            """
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
        """Returns whether the gradient depends on the sum, and whether it is just the result's gradient, unchanged."""
        tape = Tape()
        stand_ins = [Traced(tape, tape.argument("", ...)) for _ in range(len(self.recording.formula.operand_names) + 1)]
        result = self(Traced(tape, 0), *stand_ins)
        needed = {getattr(result, "_position", -1)}
        for position in reversed(range(len(tape.terms))):
            needed.update(tape.terms[position].inputs * (position in needed))
        return 0 in needed, result is stand_ins[-1]
