"""This module reads a shapes file, which lists problems for --shapes.

A shapes file is CSV with the columns m, n and k, and optionally batch, a_layout, b_layout and dtype. Any other column
is a label, which is copied into the results. The parser tolerates what spreadsheets write, but refuses a value that
could be read in two ways.
"""

import csv
import io
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from anygemm.profiler.cases import parse_layout, parse_type
from anygemm.profiler.sweep import LARGEST_SIZE, MOST_ROWS, ShapeRow

_DELIMITERS = ",;\t|"
_LARGEST_FILE = 64 << 20
_HEADER_WITHIN = 50  # the header must be among this many first rows
_GROUPED = re.compile(r"[0-9]{1,3}(,[0-9]{3})+")  # a number with commas between its thousands
_SYNONYMS = {"batch_count": "batch", "dtype": "type"}


def _parse_size(text: str) -> int:
    """Parses a whole number, including the forms that a spreadsheet writes: 4096.0, 4,096, 4 096 or 4.096E+03."""
    if re.fullmatch(r"[0-9]{1,3}[.,]000|[0-9]{1,3}\.[0-9]{3}", text):
        raise ValueError(f"{text!r} may hold a decimal mark or a thousands separator; write digits alone")
    if re.fullmatch(r"[0-9]{1,3}(?:([,.'\s])[0-9]{3})(?:\1[0-9]{3})*", text):
        text = re.sub(r"[^0-9]", "", text)
    if re.fullmatch(r"\+?[0-9]{1,18}(?:[.,][0-9]{0,18})?(?:[eE]\+?[0-9]{1,2})?", text):
        size = Decimal(text.replace(",", "."))
        if 1 <= size <= LARGEST_SIZE and size == int(size):
            return int(size)
    raise ValueError(f"{text!r} is not a whole number from 1 to {LARGEST_SIZE}")


_PARSERS: dict[str, Callable[[str], Any]] = dict.fromkeys(("m", "n", "k", "batch"), _parse_size)
_PARSERS |= {"a_layout": parse_layout, "b_layout": parse_layout, "type": parse_type}


def read_shapes(path: Path) -> list[ShapeRow]:
    """Returns a file's shapes. Raises ValueError, naming the line and the cause, if the file is malformed."""
    with path.open(encoding="utf-8-sig") as file:
        try:
            text = file.read(_LARGEST_FILE + 1)
        except UnicodeDecodeError:
            raise ValueError(f"{path} is not UTF-8 text; save it as CSV UTF-8") from None
    if len(text) > _LARGEST_FILE:
        raise ValueError(f"{path} is larger than the limit of {_LARGEST_FILE >> 20} MiB")
    try:
        return parse_shapes(text)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse_shapes(text: str) -> list[ShapeRow]:
    header, rows = _find_header(text)
    shapes: list[ShapeRow] = []
    for line, cells in rows:
        if any(cells) and not _is_comment(cells) and list(map(_field, cells)) != list(map(_field, header)):
            if shapes and cells[0].lower() in ("total", "sum"):
                raise ValueError(f"line {line}: {cells[0]!r} looks like a sum of the rows above; remove or rename it")
            shapes.append(_shape(header, cells, line))
        if len(shapes) > MOST_ROWS:
            raise ValueError(f"it has more than the limit of {MOST_ROWS:,} rows")
    if not shapes:
        raise ValueError("there is no row below the header")
    return shapes


def _is_comment(cells: list[str]) -> bool:
    """Whether a row is a comment. A row that starts with # is still data if a later cell holds a whole number."""
    return cells[0].startswith("#") and not any(cell.isdigit() for cell in cells[1:])


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            if any("\n" in cell and re.search(rf"[0-9] *[{delimiter}] *[0-9]", cell) for cell in cells):
                raise csv.Error("a quotation mark on an earlier line is not closed, and swallows the rows after it")
            if delimiter == ",":  # a comma-separated file has no decimal commas, so these separate thousands
                cells = [cell.replace(",", "") if _GROUPED.fullmatch(cell) else cell for cell in cells]
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num}: {error}") from None


def _field(heading: str) -> str:
    """Returns the key of a shape that the column with this heading sets, or "" if the column is a label."""
    name = re.sub(r"[\s_-]+", "_", heading.lower().lstrip("# "))
    name = _SYNONYMS.get(name, name) if name != "type" else ""
    return name if name in _PARSERS else ""


def _find_header(text: str) -> tuple[list[str], Iterator[tuple[int, list[str]]]]:
    """Returns the header and an iterator over the numbered rows after it.

    Each delimiter is tried in turn. The header is the first row that names at least two of m, n and k.
    """
    for delimiter in _DELIMITERS:
        rows = _rows(text, delimiter)
        for _, (line, cells) in zip(range(_HEADER_WITHIN), rows, strict=False):
            names = [_field(cell) or cell for cell in cells if cell]
            if len({"m", "n", "k"}.intersection(names)) >= 2:
                if repeated := [name for name in names if names.count(name) > 1]:
                    raise ValueError(f"line {line}: there are two columns named {repeated[0]!r}")
                return cells, rows
    raise ValueError(f"none of the first {_HEADER_WITHIN} lines is a header such as m,n,k")


def _shape(header: list[str], cells: list[str], line: int) -> ShapeRow:
    if any(cells[len(header) :]):
        raise ValueError(f"line {line}: it has {len(cells)} values, and the header has {len(header)}")
    shape: dict[str, Any] = {}
    labels = []
    for position, (heading, cell) in enumerate(zip(header, cells + [""] * len(header), strict=False), 1):
        name = _field(heading)
        if name and (cell or name in ("m", "n", "k")):
            try:
                shape[name] = _PARSERS[name](cell)
            except ValueError as error:
                raise ValueError(f"line {line}, column {heading}: {error}") from None
        elif not name and (heading or cell):
            labels.append((heading or f"column {position}", cell))
    return {**shape, "labels": tuple(labels)}
