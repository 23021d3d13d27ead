"""Decides when the trace of an epilogue function may be reused, so that the function need not run at every call.

Reuse is safe only if the function reads nothing but numbers, strings and stateless functions of NumPy and `math`. The
function's *fingerprint* is then its code together with those values. Any other function is traced at every call.
"""

import math
from collections.abc import Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from anygemm.epilogue.tracing import FUNCTIONS, UFUNCS
from anygemm.support import dtypes

# Types are matched exactly, since an instance of a subclass may have attributes that change.
_NUMBER_TYPES = frozenset({bool, int, float, complex, *(dtype.type for dtype in dtypes.ALL)})
_STATELESS = (
    *(None, np, math, abs, round, min, max, pow, range, *_NUMBER_TYPES),
    *(getattr(np, name) for name in (*FUNCTIONS, *UFUNCS) if hasattr(np, name)),
    *(each for name, each in vars(math).items() if callable(each) and not name.startswith("_")),
)
_STATELESS_IDS = frozenset(map(id, _STATELESS))
_METHODS = frozenset({"astype", "clip", "round", "conj", "conjugate"})  # the methods of `Traced`


class UnknowableError(Exception):
    """A function reads a value that could change unnoticed, or have side effects, so it has no fingerprint."""


def number_key(number: Any) -> object:
    """Returns a key for a number that, unlike the number itself, tells 1 from 1.0 and 0.0 from -0.0."""
    if isinstance(number, np.generic):
        return type(number), number.tobytes()
    return type(number), number if number and not isinstance(number, complex) else repr(number)


def fingerprint(function: Any) -> object:
    """Returns a key such that functions with equal keys have equal traces.

    Raises UnknowableError if the trace cannot be predicted without running the function.
    """
    kind = type(function)
    if kind is FunctionType:
        return function.__code__, *_keys(_values_read(function))
    if hasattr(kind, "_anygemm_fingerprint"):  # the functions of `derivatives.py`, which know their own
        return function._anygemm_fingerprint()
    return _keys([function])[0]


def is_constant(function: Any) -> bool:
    """Whether every trace of the function is the same, because it reads no number from outside its own code."""
    try:
        values = _values_read(function) if type(function) is FunctionType else [function]
        return _STATELESS_IDS.issuperset(map(id, values))
    except UnknowableError:
        return False


def _keys(values: Sequence[Any]) -> list[object]:
    keys: list[object] = []
    for value in values:
        if id(value) in _STATELESS_IDS:
            keys.append(value)
        elif type(value) in _NUMBER_TYPES or type(value) is str:
            keys.append(number_key(value))
        elif type(value) is np.ufunc and value.__name__ in UFUNCS:  # SciPy's ufuncs, such as erf
            keys.append(value)
        else:
            raise UnknowableError
    return keys


def _values_read(function: Any) -> list[Any]:
    """Returns a function's captured variables, its defaults, and whatever each name in its code could refer to.

    `co_names` lists globals and attributes together, so each name is looked up both as a global and as an attribute of
    every module that the function reads. A name that is neither, nor a method of `Traced`, raises UnknowableError.
    """
    code, scope, builtins = function.__code__, function.__globals__, function.__builtins__
    if CodeType in map(type, code.co_consts):  # an inner function, which has names of its own
        raise UnknowableError
    try:
        values = [cell.cell_contents for cell in function.__closure__] if function.__closure__ else []
    except ValueError:  # a variable that is not assigned yet
        raise UnknowableError from None
    if function.__defaults__ or function.__kwdefaults__:
        keywords = function.__kwdefaults__ or {}
        values += [*(function.__defaults__ or ()), *keywords, *keywords.values()]
    unexplained = []
    for name in code.co_names:
        if name in scope or name in builtins:
            values.append(scope[name] if name in scope else builtins[name])
        elif name not in _METHODS:
            unexplained.append(name)
    for module in [value for value in values if type(value) is ModuleType]:
        members = vars(module)
        values += [members[name] for name in code.co_names if name in members]
        unexplained = [name for name in unexplained if name not in members]
    if unexplained:
        raise UnknowableError
    return values
