"""Records `gemm`'s element-wise arguments as a `Formula`.

The caller's epilogue function is *traced*: it is run on `Traced` objects, each of which stands for one element of an
array and records every operation on it to a `Tape`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from anygemm.epilogue.formula import Formula, Term, interned
from anygemm.support import dtypes

MAX_TERMS = 256  # the most operations and numbers in one formula, which bounds the size of the generated code
MAX_EXPONENT = 64  # the largest magnitude of a constant exponent in `x ** n`
ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu")
# The ufuncs that an epilogue may call. erf, expit and logit are SciPy's, and the rest are NumPy's.
UFUNCS = frozenset(
    """add subtract multiply divide floor_divide remainder power negative positive absolute fabs sign square reciprocal
    conjugate minimum maximum fmin fmax exp exp2 expm1 log log2 log10 log1p sqrt tanh erf expit rint floor ceil trunc
    equal not_equal less less_equal greater greater_equal isnan isinf isfinite logical_and logical_or logical_xor
    logical_not bitwise_and bitwise_or bitwise_xor invert left_shift right_shift sin cos tan arcsin arccos arctan
    arctan2 sinh cosh arcsinh arccosh arctanh hypot deg2rad radians rad2deg degrees cbrt copysign signbit heaviside
    logaddexp logaddexp2 logit""".split()  # noqa: SIM905
)
# The NumPy functions other than ufuncs that an epilogue may call.
FUNCTIONS = ("where", "clip", "round", "around", "astype", "zeros_like", "ones_like")
NUMBERS = (bool, int, float, complex, np.generic)
_REALS = (int, float, np.integer, np.floating)


def scalar_kind(value: Any) -> str:
    """Returns the *kind* of a scalar, which is all that a formula records of it.

    A Python number takes the type of the other operand, and has the kind "any_int", "any_float" or "any_complex". The
    kind of a NumPy scalar, a bool, or an integer that needs 64 bits is the name of its dtype.
    """
    if isinstance(value, np.generic):
        if value.dtype not in dtypes.ALL:
            raise TypeError(f"a scalar of type {value.dtype} cannot be used in an epilogue")
        return value.dtype.name
    if isinstance(value, bool):
        return "bool"
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return "any_int" if -(2**31) <= value < 2**31 else "int64" if value < 2**63 else "uint64"
    return "any_complex" if isinstance(value, complex) else "any_float"


class Tape:
    """Records one formula, and collects the arrays and scalars that it reads. Term 0 is always the sum."""

    def __init__(self) -> None:
        self.terms = [Term("sum")]
        self.operands: list[Any] = []
        self.operand_names: list[str] = []
        self.scalars: list[Any] = []
        self.most_terms = MAX_TERMS

    def record(self, op: str, inputs: tuple[int, ...] = (), detail: Any = None) -> int:
        """Appends a term and returns its position."""
        if len(self.terms) >= self.most_terms:
            raise ValueError(f"the epilogue is too large: the limit is {MAX_TERMS} operations and numbers")
        self.terms.append(Term(op, inputs, detail))
        return len(self.terms) - 1

    def scalar(self, value: Any, kind: str) -> int:
        self.scalars.append(value)
        return self.record("scalar", (), (len(self.scalars) - 1, kind))

    def argument(self, name: str, value: Any) -> int:
        """Records a number or an array that was passed to `gemm`, and returns the position of its term."""
        if isinstance(value, NUMBERS):
            kind = scalar_kind(value)
            # A whole float gets the kind "any_whole", so that alpha=2.0 does not force an integer result through
            # floats.
            is_whole = type(value) is float and abs(value) < 2**31 and value.is_integer()
            return self.scalar(value, "any_whole" if is_whole else kind)
        self.operands.append(value)
        self.operand_names.append(name)
        return self.record("operand", (), len(self.operands) - 1)

    def apply(self, op: str, *inputs: Any, detail: Any = None) -> "Traced":
        return Traced(self, self.record(op, tuple([self._position(value) for value in inputs]), detail))

    def _position(self, value: Any) -> int:
        """Returns the position of a traced value's term. A plain number is first recorded as a new scalar."""
        if type(value) is Traced:
            if value._tape is not self:
                raise ValueError("the epilogue uses a value that it kept from an earlier call")
            return value._position
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        if not isinstance(value, NUMBERS):
            raise TypeError(
                f"the epilogue computes with a {type(value).__name__}; it may use its arguments and plain numbers, "
                "so pass arrays through operands=(...)"
            )
        return self.scalar(value, scalar_kind(value))

    def trace(self, function: Callable[..., Any], value: int, operands: Sequence[Any]) -> int:
        """Runs the caller's function on term number `value` and the operands, and returns its result's position."""
        stand_ins = [
            operand if isinstance(operand, NUMBERS) else Traced(self, self.argument(f"operands[{index}]", operand))
            for index, operand in enumerate(operands)
        ]
        try:
            result = function(Traced(self, value), *stand_ins)
        except TypeError as error:
            if Traced.__name__ not in str(error):  # the name of our class means nothing to the caller
                raise
            raise TypeError("an epilogue cannot pass its values to that function; use NumPy's ufuncs") from error
        if not isinstance(result, (Traced, *NUMBERS)):
            raise TypeError(f"the epilogue must return one value for the element, not a {type(result).__name__}")
        return self._position(result)

    def formula(self, result: int, is_traced: bool, skips_product: bool) -> Formula:
        return interned(tuple(self.terms), result, tuple(self.operand_names), is_traced, skips_product)


def _refuse(what: str, instead: str) -> NoReturn:
    raise TypeError(f"an epilogue cannot {what}; {instead}")


# Advice for error messages.
_ELEMENTWISE = "it sees one element at a time, so apply that to gemm's result, or to the operand beforehand"
_UNFUSED = "apply it to gemm's result, or to the operand beforehand"
_POWER = "apply it to gemm's result, or for a positive x use np.exp(y * np.log(x))"
# What an epilogue should write in place of each PyTorch function or method.
_IN_NUMPY = {
    "abs": "abs(x)",
    "clamp": "np.clip",
    "relu": "np.maximum(x, 0)",
    "sigmoid": "1 / (1 + np.exp(-x))",
    "silu": "x / (1 + np.exp(-x))",
    "gelu": "activation='gelu'",
    **dict.fromkeys(("to", "float", "half", "int"), ".astype"),
    **{name: f"np.{name}" for name in (*UFUNCS, *FUNCTIONS) if hasattr(np, name)},
}


def _numpy_instead(name: str) -> str:
    return f"use {_IN_NUMPY[name]}" if name in _IN_NUMPY else _UNFUSED


def _operator(op: str, reflected: bool = False) -> Callable[..., "Traced"]:
    """Makes a method of `Traced` that records `op`. A reflected method, such as `__radd__`, swaps its inputs."""
    if reflected:
        return lambda self, other: self._tape.apply(op, other, self)
    return lambda self, *other: self._tape.apply(op, self, *other)


class Traced:
    """Stands for one element while the caller's epilogue runs. It records each operation, or refuses it with advice."""

    __slots__ = ("_position", "_tape")

    def __init__(self, tape: Tape, position: int) -> None:
        self._tape = tape
        self._position = position

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __pos__, __abs__ = _operator("negative"), _operator("positive"), _operator("absolute")
    __invert__, conj, conjugate = _operator("invert"), _operator("conjugate"), _operator("conjugate")

    def __pow__(self, exponent: Any) -> "Traced":
        if type(exponent) is Traced:
            return self._tape.apply("power", self, exponent)
        if not isinstance(exponent, _REALS) or not abs(float(exponent)) <= MAX_EXPONENT:
            _refuse(f"raise to a number that is not within ±{MAX_EXPONENT}", _POWER)
        if isinstance(exponent, int | np.integer):
            return self._tape.apply("raise_to", self, detail=int(exponent))
        real = self * 1.0
        if exponent == int(exponent):
            return real ** int(exponent)
        return self._tape.apply("sqrt", real) if exponent == 0.5 else self._tape.apply("power", real, float(exponent))

    def __rpow__(self, base: Any) -> "Traced":
        is_positive = isinstance(base, _REALS) and base > 0
        return self._tape.apply("power", float(base) if is_positive else base, self)

    def astype(self, dtype: Any, copy: bool = True) -> "Traced":
        target = dtypes.parse(dtype)
        if target not in dtypes.ALL:
            _refuse(f"cast to {target}", f"choose from {', '.join(dtypes.BY_NAME)}")
        return self._tape.apply("astype", self, detail=target.name)

    def clip(self, min: Any = None, max: Any = None) -> "Traced":
        raised = self if min is None else self._tape.apply("at_least", self, min)
        return raised if max is None else self._tape.apply("at_most", raised, max)

    def round(self, decimals: int = 0) -> "Traced":
        if decimals == 0:
            return self._tape.apply("rint", self)
        return self._tape.apply("rint", self * 10.0**decimals) / 10.0**decimals

    __round__ = round

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> "Traced":
        name = ufunc.__name__
        if method != "__call__" or ufunc.signature:
            _refuse(f"reduce with np.{name}" + f".{method}" * (method != "__call__"), _ELEMENTWISE)
        if name not in UFUNCS:
            _refuse(f"call np.{name}, which is not among the fused functions", _UNFUSED)
        if keywords:
            _refuse(f"pass {', '.join(keywords)}= to np.{name}", "use the value that it returns, and .astype")
        if name == "power":
            return self ** inputs[1] if inputs[0] is self else self.__rpow__(inputs[0])
        return self._tape.apply(name, *inputs)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        name = function.__name__
        if name == "where" and len(args) == 3:
            return self._tape.apply("where", *args)
        if name in ("zeros_like", "ones_like") and not keywords:
            return self._tape.apply("where", True, int(name == "ones_like"), self)
        if name in ("clip", "round", "around", "astype") and "out" not in keywords:
            value = self._tape.apply("positive", args[0])
            keywords = {keyword.removeprefix("a_"): argument for keyword, argument in keywords.items()}
            return getattr(value, name.replace("around", "round"))(*args[1:], **keywords)
        _refuse(f"call np.{name}" + " in this form" * (name in FUNCTIONS), _UNFUSED)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> NoReturn:
        if any(type(argument) is not cls and hasattr(argument, "__torch_function__") for argument in args):
            _refuse("capture a tensor", "pass it through operands=(...)")
        _refuse(f"call torch.{function.__name__}", _numpy_instead(function.__name__))

    def __bool__(self) -> NoReturn:
        _refuse("branch on a value (if, and, or, not, max, min)", "use np.where, np.maximum, np.minimum, & and |")

    def _not_a_number(self, *_: Any, **__: Any) -> NoReturn:
        _refuse(
            "convert a value with float(), int(), np.asarray() or the math module", "use .astype and NumPy's ufuncs"
        )

    def _not_an_array(self, *_: Any) -> NoReturn:
        _refuse("index, iterate over or multiply matrices", _ELEMENTWISE)

    __float__ = __int__ = __index__ = __complex__ = __array__ = _not_a_number
    __getitem__ = __setitem__ = __iter__ = __len__ = __matmul__ = __rmatmul__ = _not_an_array

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"use .{name}", _numpy_instead(name))


def gemm_formula(
    alpha: Any,
    scale_a: Any,
    scale_b: Any,
    beta: Any,
    c: Any,
    bias: Any,
    activation: str | None,
    epilogue: Callable[..., Any] | None,
    operands: Sequence[Any],
) -> tuple[Formula, list[Any], list[Any]]:
    """Returns the formula for `gemm`'s arguments, and the arrays and scalars that the formula reads.

    epilogue(activation(sum * scale_a * scale_b * alpha + c * beta + bias), *operands)
    """
    tape, value = Tape(), 0
    # An alpha or beta of 0 must discard even a NaN. If the factor is an array, only the kernel can see whether it is 0,
    # so the formula uses "weigh": a multiplication that gives 0 whenever the factor is 0.
    skips_product = isinstance(alpha, NUMBERS) and bool(alpha == 0)
    may_vanish = skips_product or not isinstance(alpha, NUMBERS)
    for name, factor in (("scale_a", scale_a), ("scale_b", scale_b), ("alpha", alpha)):
        if factor is not None and not (type(factor) is int and factor == 1):
            op = "weigh" if name == "alpha" and may_vanish else "multiply"
            value = tape.record(op, (value, tape.argument(name, factor)))
    if c is not None:
        addend = tape.argument("c", c)  # recorded even when it is not read, so that its shape is checked
        if not isinstance(beta, NUMBERS):
            weight = tape.argument("beta", beta)
            addend = tape.record("weigh", (addend, weight))
            value = tape.record("add", (value, addend))
        elif beta != 0:
            if not (type(beta) is int and beta == 1):
                addend = tape.record("multiply", (addend, tape.argument("beta", beta)))
            value = tape.record("add", (value, addend))
    if bias is not None:
        value = tape.record("add", (value, tape.argument("bias", bias)))
    if activation is not None:
        if not isinstance(activation, str) or activation not in ACTIVATIONS:
            raise ValueError(f"unknown activation {activation!r}; choose from {', '.join(ACTIVATIONS)}")
        value = tape.record(activation, (value,))
    if epilogue is not None:
        if not callable(epilogue):
            raise TypeError(f"epilogue must be a function, not a {type(epilogue).__name__}")
        value = tape.trace(epilogue, value, operands)
    elif operands:
        raise ValueError("operands were given, but no epilogue to pass them to")
    return (
        tape.formula(value, epilogue is not None, skips_product),
        tape.operands,
        tape.scalars,
    )
