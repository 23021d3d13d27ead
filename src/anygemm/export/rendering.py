"""Renders the templates in `templates/`, and has the filters with which they print values as C or JavaScript."""

import functools
import json
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from anygemm.export.product import ExportedProduct
from anygemm.generators.dialects.dialect import templates

FOLDER = Path(__file__).with_name("templates")


def render(template: str, product: ExportedProduct | None, **values: Any) -> str:
    """Renders a template, which sees any product as `product`, and its name as `name` and, in capitals, as `NAME`."""
    names = {"product": product, "name": product.name, "NAME": product.name.upper()} if product else {}
    return _environment().get_template(template).render(names | values).rstrip() + "\n"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = templates(FOLDER)
    environment.filters |= {"comment": _comment, "numbers": _numbers, "c_lines": _c_lines}
    return environment


def _comment(lines: Iterable[str]) -> str:
    return "\n".join(f"// {line}".rstrip() for line in lines)


def _numbers(values: Iterable[Any]) -> str:
    return textwrap.fill(", ".join(map(str, values)), 120, initial_indent="    ", subsequent_indent="    ")


def _c_lines(text: str) -> str:
    """Returns the text as C string literals, one for each line."""
    return "\n".join(f"    {json.dumps(line)}," for line in text.splitlines(keepends=True))


def c_number(value: np.generic) -> tuple[str, str]:
    """Returns the C type that holds a scalar argument's bytes, and its initialiser.

    A complex number is an array of two reals.
    """
    kind, bits = value.dtype.kind, 8 * value.dtype.itemsize
    if isinstance(value, np.complexfloating):
        (part, real), (_, imaginary) = c_number(value.real), c_number(value.imag)
        return f"{part}[2]", f"{{{real}, {imaginary}}}"
    if kind == "f":
        return ("float", f"{value!s}f") if bits == 32 else ("double", f"{value!s}")
    return (f"int{bits}_t", str(value)) if kind == "i" else (f"uint{bits}_t", f"{value.item():d}u")
