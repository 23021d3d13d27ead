"""Removes from a GPU kernel's source the preprocessor branches that are off, and the definitions that nothing uses."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from anygemm.support import c_source
from anygemm.support.preprocessor import active_lines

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
    pieces = [_read(text) for text in c_source.top_level(active_lines(source, macros or {}))]
    kept = _reachable(pieces)
    text = "".join(piece.text if index in kept else _spacing(piece.text) for index, piece in enumerate(pieces))
    text = re.sub(r"^#if.*\n(#pragma.*\n)?\s*#endif\n", "", text, flags=re.MULTILINE)
    return re.sub(r"\n{3,}", "\n\n", text).strip() + "\n"


def _spacing(text: str) -> str:
    """Returns what stays of a piece that is removed: a blank line, if one set the piece apart."""
    return "\n" * text.startswith("\n")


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
