"""Carries out the conditions of C's preprocessor, where the source and some given macros settle them."""

import ast
import operator
import re
from collections.abc import Mapping

from anygemm.support import c_source
from anygemm.support.arithmetic import Operators, evaluate

_C_OPERATORS: Operators = {
    **{ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv},
    **{ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Gt: operator.gt, ast.GtE: operator.ge},
    **{ast.Lt: operator.lt, ast.LtE: operator.le, ast.Mod: operator.mod, ast.Not: operator.not_},
    **{ast.And: all, ast.Or: any, ast.RShift: operator.rshift},
    **{ast.LShift: lambda value, count: value << min(count, 64)},  # C defines no longer shift
}
_COMPILERS_OWN = ("_", "cl_", "cles_", "CL_", "CUDA")  # how the names of a compiler's own macros start


def evaluate_c(text: str, names: Mapping[str, int]) -> int:
    """Returns the value of integer arithmetic in C or WGSL. Anything else is a ValueError."""
    return evaluate(c_source.without_suffixes(text), names, _C_OPERATORS)


def active_lines(source: str, given: Mapping[str, object], is_whole: bool = False) -> str:
    """Returns the source without the branches that are off. A condition that is in doubt stays, with all its branches.

    The macros in `given` override the source's. If the source `is_whole`, any other macro that it does not define is
    taken to be undefined, unless a compiler may define it.
    """
    macros, lines = {name: str(value) for name, value in given.items()}, []
    # For each open #if: "on" in its chosen branch, "before" and "after" around that, and "unknown" if it is left in.
    states: list[str] = []
    for line, code in zip(source.split("\n"), c_source.bare(source).split("\n"), strict=True):
        parts = re.match(r"\s*#\s*(\w+)\s*(.*?)\s*$", code)
        directive, rest = parts.groups() if parts else ("", "")
        is_on = all(state in ("on", "unknown") for state in states)
        if directive in ("if", "ifdef", "ifndef"):
            condition = {"if": rest, "ifdef": f"defined {rest}", "ifndef": f"!defined {rest}"}[directive]
            states.append(_state_for(condition, macros, is_whole) if is_on else "after")
            is_on = states[-1] == "unknown"
        elif directive in ("elif", "else") and states:
            if states[-1] == "before":
                states[-1] = _state_for(rest if directive == "elif" else "1", macros, is_whole)
                line = line.replace("elif", "if", 1)
            elif states[-1] == "on":
                states[-1] = "after"
            is_on = states[-1] == "unknown"
        elif directive == "endif" and states:
            is_on = states.pop() == "unknown"
        elif directive == "define" and is_on and "unknown" not in states:
            name, value = re.findall(r"(\w*)\s*(.*)", rest)[0]
            macros[name] = str(given.get(name, value))
        if is_on:
            lines.append(line)
    return "\n".join(lines)


def _state_for(condition: str, macros: Mapping[str, str], is_whole: bool) -> str:
    def is_defined(name: str) -> bool:
        if name not in macros and (not is_whole or name.startswith(_COMPILERS_OWN)):
            raise ValueError(f"{name} is in doubt")
        return name in macros

    try:
        text = re.sub(r"\bdefined\s*(?:\(\s*(\w+)\s*\)|(\w+))", lambda at: f"{is_defined(at[1] or at[2]):d}", condition)
        text = re.sub(r"\b[A-Za-z_]\w*", lambda name: f"({macros[name[0]]})" if is_defined(name[0]) else "0", text)
        text = re.sub(r"!(?!=)", " not ", text).replace("&&", " and ").replace("||", " or ")
        return "on" if evaluate_c(text, {}) else "before"
    except ValueError:
        return "unknown"
