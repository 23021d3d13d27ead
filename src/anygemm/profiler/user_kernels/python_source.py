"""Reads the imports of a user's Python file, and applies defines to it. Nothing here runs the file."""

import ast
import contextlib
import dis
import types
from collections.abc import Iterator, Mapping
from typing import Any


def imported_names(text: str) -> set[str]:
    """Returns the dotted name of all that the text imports. A syntax error is left for the loader to report."""
    names: set[str] = set()
    with contextlib.suppress(SyntaxError):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                package = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names.update(package + each.name for each in node.names)
    return names


def value_of(text: str) -> Any:
    """Returns the number, boolean or word that a define's value stands for."""
    try:
        return ast.literal_eval(text.title() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


class DefineApplier(ast.NodeTransformer):
    """Assigns a define's value after each statement that stores its name, outside functions and classes."""

    def __init__(self, defines: Mapping[str, Any]) -> None:
        self.defines = defines

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef() | ast.expr():
                return node
            case ast.If(test) if ast.unparse(test) == "__name__ == '__main__'":
                node.body = [ast.Pass()]  # it never runs, so a name that it reads must not count as being used
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)) if name in self.defines:
                node.value = ast.Constant(self.defines[name])  # the file's own expression is not evaluated
                return node
        self.generic_visit(node)
        if not isinstance(node, ast.stmt):
            return node
        stored = {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
        stored |= {each.asname or each.name for each in ast.walk(node) if isinstance(each, ast.alias)}
        names = [name for name in self.defines if name in stored or "*" in stored]
        return [node, *(ast.Assign([ast.Name(name, ast.Store())], ast.Constant(self.defines[name])) for name in names)]


def definable_names(module: types.CodeType) -> set[str]:
    """Returns the global names that the module reads, and that none of its functions assigns."""
    read, assigned = _names_in(module, "LOAD_NAME", "LOAD_GLOBAL"), set[str]()
    for code in _nested_in(module):
        read |= _names_in(code, "LOAD_NAME", "LOAD_GLOBAL") - _names_in(code, "STORE_NAME")  # less a class's own
        assigned |= _names_in(code, "STORE_GLOBAL")
    return read - assigned


def _names_in(code: types.CodeType, *operations: str) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname in operations}


def _nested_in(code: types.CodeType) -> Iterator[types.CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from (constant, *_nested_in(constant))
