"""Tells when tracing a function again would record the same: its code, and all that it reads, are unchanged."""

import dis
import functools
import math
from collections.abc import Hashable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from anygemm.problem.derivatives import Pullback, Recording
from anygemm.problem.tracing import FUNCTIONS, NUMBERS

_MOST_NESTING = 4
_PURE = {abs, round, min, max, pow, len, range, bool, int, float, complex, *(getattr(np, name) for name in FUNCTIONS)}
_PURE |= {each for each in vars(math).values() if callable(each)} | {*np.sctypeDict.values(), None}
_METHODS = {"astype", "clip", "round", "conj", "conjugate"}  # of a traced value
_EFFECTS = ("STORE_", "DELETE_", "IMPORT_", "MAKE_FUNCTION", "LOAD_SUPER", "LOAD_BUILD_CLASS")


class UnknowableError(Exception):
    """A value could change unseen, or have an effect."""


class _Read(NamedTuple):
    """A name from outside the function, with the attributes that are taken of it at once."""

    name: str
    cell: int | None  # its place in the closure
    attributes: list[str]


def number_key(number: Any) -> object:
    """Tells 1 from 1.0, and 0.0 from -0.0."""
    return type(number), number if number and not isinstance(number, complex) else repr(number)


def fingerprint(value: Any, nesting: int = 0) -> object:
    """Equal for values that behave alike."""
    kind = type(value)
    if kind is FunctionType and nesting < _MOST_NESTING:
        return _of_function(value, nesting + 1, None)
    if kind is np.ufunc:
        return value
    if isinstance(value, NUMBERS):
        return number_key(value)
    if kind is MethodType and type(value.__func__) is FunctionType and nesting < _MOST_NESTING:
        return _of_function(value.__func__, nesting + 1, value.__self__)
    if kind is tuple:
        return tuple([fingerprint(item, nesting) for item in value])
    if kind is Pullback:
        return fingerprint(value.recording), value.argument
    if kind is Recording:
        return value.formula, fingerprint(value.scalars)
    if kind is str or isinstance(value, np.dtype) or (isinstance(value, Hashable) and value in _PURE):
        return kind, value
    raise UnknowableError


def _of_function(function: Any, nesting: int, owner: Any) -> object:
    code = function.__code__
    if (reads := _reads(code, owner is not None)) is None:
        raise UnknowableError
    parts: list[object] = [code]
    for name, cell, attributes in reads:
        try:
            if cell is None:
                value = function.__globals__[name] if name in function.__globals__ else function.__builtins__[name]
            else:
                value = owner if cell < 0 else function.__closure__[cell].cell_contents
            for attribute in attributes:
                holder, value = value, value.__dict__[attribute]
                if type(holder) is not ModuleType and getattr(holder, attribute) is not value:  # a property hides it
                    raise UnknowableError
        except (AttributeError, KeyError, ValueError):  # not assigned yet, or not stored as it is read
            raise UnknowableError from None
        parts.append(fingerprint(value, nesting))
    if function.__defaults__ or function.__kwdefaults__:
        parts.append(fingerprint((function.__defaults__, *(function.__kwdefaults__ or {}).items()), nesting))
    return tuple(parts)


@functools.lru_cache(maxsize=1024)
def _reads(code: CodeType, is_method: bool) -> list[_Read] | None:
    """None if the code may write to anything but its own variables, or read what this cannot follow.

    A method's `self` counts as cell -1.
    """
    reads: list[_Read] = []
    is_in_chain, owner = False, code.co_varnames[:is_method]
    for step in dis.get_instructions(code):
        op, name = step.opname, step.argval
        if op in ("LOAD_ATTR", "LOAD_METHOD"):
            if is_in_chain:
                reads[-1].attributes.append(name)
            elif name not in _METHODS:
                return None
            continue
        if op.startswith(_EFFECTS) and not op.startswith("STORE_FAST"):
            return None
        # Since Python 3.13 one instruction may name two variables, of which the second ends up on top.
        names = (name if type(name) is tuple else (name,)) if "_FAST" in op else ()
        reads += [_Read(each, -1, []) for each in names if each in owner]
        is_in_chain = op in ("LOAD_GLOBAL", "LOAD_DEREF") or bool(names and names[-1] in owner)
        if op == "LOAD_GLOBAL":
            reads.append(_Read(name, None, []))
        elif op == "LOAD_DEREF":
            if name not in code.co_freevars:
                return None
            reads.append(_Read(name, code.co_freevars.index(name), []))
    return reads
