"""Removes from a GPU kernel's source the preprocessor branches that are off, and the definitions that nothing uses."""

import ast
import contextlib
import operator
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from anygemm.support import c_source
from anygemm.support.arithmetic import Operators, evaluate

# The operators that the kernels' #if lines use. A condition that has any other is left to the compiler.
_OPERATORS: Operators = {
    ast.Not: operator.not_,
    ast.Mult: operator.mul,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_TEMPLATE_HEAD = re.compile(r"\A\s*template <[^\n]*?>(?=\s+(?:__device__|DEVICE|struct|using|constexpr)\b)")
_TYPE_DEFINITION = re.compile(
    r"\A\s*(?:(?:struct(?: alignas\(.*?\))?|enum class|using|alias) (\w+)|typedef (?s:.*)\b(\w+);\s*\Z)"
)
_MACRO = re.compile(r"\A\s*#define (\w+)")
_FUNCTION = re.compile(r"\A[^=({;#@]*?\b(?!static_assert)(\w+)(?:<[^()]*>)?\(([^{]*)\{")
_ENTRY = re.compile(r"__global__|__kernel|@compute")


class _Piece(NamedTuple):
    """A top-level piece of source."""

    text: str
    defines: set[str]  # if this is empty, the piece is always kept
    uses: set[str]
    signature: set[str]  # the names in a function's result type and parameters


def pruned(source: str, macros: Mapping[str, int] | None = None) -> str:
    """Returns source that compiles to the same kernel. `macros` are those that the compiler defines."""
    pieces = [_read(text) for text in c_source.top_level(_resolved(source, dict(macros or {})))]
    kept = _reachable(pieces)
    text = "".join(piece.text if index in kept else _spacing(piece.text) for index, piece in enumerate(pieces))
    text = re.sub(r"^#if.*\n(#pragma.*\n)?\s*#endif\n", "", text, flags=re.MULTILINE)
    return re.sub(r"\n{3,}", "\n\n", text).strip() + "\n"


def _spacing(text: str) -> str:
    """Returns what stays of a piece that is removed: a blank line, if one set the piece apart."""
    return "\n" * text.startswith("\n")


def _resolved(source: str, macros: dict[str, int]) -> str:
    """Carries out each #if whose condition depends only on `macros` and on numbers that the source defines."""
    lines: list[str] = []
    # For each open #if: "on" in its chosen branch, "before" and "after" around that, and "unknown" if it is left in.
    states: list[str] = []
    for line in source.splitlines(keepends=True):
        directive, _, condition = line.partition("//")[0].strip().partition(" ")
        is_on = all(state in ("on", "unknown") for state in states)
        if directive.startswith("#if"):
            states.append("unknown" if is_on else "after")
            with contextlib.suppress(ValueError):
                if is_on and directive == "#if":
                    states[-1] = "on" if _holds(condition, macros) else "before"
        elif directive in ("#elif", "#else") and states[-1] != "unknown":
            is_chosen = states[-1] == "before" and (directive == "#else" or _holds(condition, macros))
            states[-1] = "on" if is_chosen else "before" if states[-1] == "before" else "after"
        elif is_on and (number := re.fullmatch(r"#define (\w+) (-?\d+)\s*", line)):
            macros[number[1]] = int(number[2])
        if directive.startswith(("#if", "#el", "#endif")):
            is_on = (states.pop() if directive == "#endif" else states[-1]) == "unknown"
        if is_on:
            lines.append(line)
    return "".join(lines)


def _holds(condition: str, macros: Mapping[str, int]) -> bool:
    return bool(evaluate(re.sub(r"!(?!=)", "not ", condition), macros, _OPERATORS))


def _names_in(code: str) -> set[str]:
    return set(re.findall(r"(?<![\w.])[A-Za-z_]\w*", code))


def _read(text: str) -> _Piece:
    code = c_source.bare(text)
    declaration, uses = _TEMPLATE_HEAD.sub("", code), _names_in(code)
    if _ENTRY.search(code):
        return _Piece(text, set(), uses, set())
    if found := _TYPE_DEFINITION.match(declaration) or _MACRO.match(declaration):
        return _Piece(text, set(filter(None, found.groups())), uses, set())
    if found := _FUNCTION.match(declaration):
        return _Piece(text, {found[1]}, uses, _names_in(found[0]) - {found[1]})
    is_constant = declaration.lstrip().startswith("constexpr ")
    return _Piece(text, set(re.findall(r"(\w+) =(?!=)", declaration)) if is_constant else set(), uses, set())


def _reachable(pieces: list[_Piece]) -> set[int]:
    """Returns the indices of the pieces that the entry point needs.

    Of a function's overloads, only those are needed whose types are in use. If that is none, a template may still name
    the function without calling it, so the first overload is kept.
    """
    definers = defaultdict[str, list[int]](list)
    for index, piece in enumerate(pieces):
        for name in piece.defines:
            definers[name].append(index)
    types = {name for piece in pieces if not piece.signature and "#define" not in piece.text for name in piece.defines}
    kept = {index for index, piece in enumerate(pieces) if not piece.defines}
    while True:
        used = set[str]().union(*(pieces[index].uses for index in kept))
        wanted = [definers[name] for name in used if name in definers]
        more = {index for indices in wanted for index in indices if pieces[index].signature & types <= used} - kept
        if not (more := more or {indices[0] for indices in wanted if kept.isdisjoint(indices)}):
            return kept
        kept |= more
