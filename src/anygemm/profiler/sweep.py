"""This module parses the lists that are typed after --m, --A and similar options, and expands them into cases.

A sweep is the Cartesian product of some shapes and the values of those options. A shape is a partly specified case,
such as one row of a suite or of a shapes file.
"""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from anygemm.profiler.cases import Case, EinsumCase, OperandFormat, default_result
from anygemm.profiler.einsums import EinsumSpec

MOST_ROWS = 1_000_000
LARGEST_SIZE = 2**40

# A shape maps names of `Case` fields to values. It may also have the keys in `_PARTS`, which set only a part of an
# operand's format: the type of both A and B, or the layout of one.
ShapeRow = Mapping[str, Any]
_PARTS = ("type", "a_layout", "b_layout")

_SIZES = re.compile(r"([0-9]{1,18})(?::([0-9]{1,18})(?::([+*]?)([0-9]{1,18}))?)?")


def items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def parse_sizes(text: str) -> list[int]:
    """Parses a comma list of sizes and `start:end[:step]` ranges. The end is included; a step is 128, +128 or *2."""
    runs = [_parse_run(item) for item in items(text)]
    _require_few(sum(map(len, runs)))
    return [size for run in runs for size in run]


def _parse_run(text: str) -> Sequence[int]:
    parts = _SIZES.fullmatch(text.replace(" ", ""))
    if not parts:
        raise ValueError(f"{text!r} is not a size; write 512, or start:end[:step] with a step such as 128, +128 or *2")
    start, end, step = int(parts[1]), int(parts[2] or parts[1]), int(parts[4] or 1)
    if end < start:
        raise ValueError(f"{text!r} ends before it starts; write start:end[:step]")
    if start < 1 or end > LARGEST_SIZE:
        raise ValueError(f"{text!r} is out of range; a size is from 1 to {LARGEST_SIZE}")
    if step < 1 + (parts[3] == "*"):
        raise ValueError(f"the step in {text!r} never reaches the end; write 1 or more, or *2 or more")
    if parts[3] == "*":
        return list(itertools.takewhile(lambda size: size <= end, (start * step**power for power in range(64))))
    return range(start, end + 1, step)


def parse_scalars(text: str) -> list[float]:
    """Parses a comma list of numbers. Whole numbers become integers, which keeps an integer product exact."""
    scalars = []
    for item in items(text):
        try:
            value = float(item)
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise ValueError(f"{item!r} is not a finite number; write a list such as 1,0.5")
        scalars.append(int(value) if value.is_integer() and abs(value) < 2**31 else value)
    return scalars


def parse_operands(text: str) -> list[OperandFormat]:
    """Parses a comma list of operand formats (see `OperandFormat.parse`). The layout `*` stands for both layouts."""
    operands = []
    for item in items(text):
        name, *others = item.split(":")
        forms = [[each, *others[1:]] for each in ("row", "col")] if others and others[0].strip() == "*" else [others]
        operands += [OperandFormat.parse(":".join([name, *form])) for form in forms]
    return operands


def parse_results(text: str) -> list[OperandFormat]:
    results = parse_operands(text)
    if any(each.arrangement != each.layout for each in results):
        raise ValueError("the result is always compact; ld, step and shared are for A and B")
    return results


def parse_tags(text: str) -> dict[str, str]:
    tags: dict[str, str] = {}
    for item in items(text):
        column, colon, value = (part.strip() for part in item.partition(":"))
        if not (column and colon) or column in tags:
            raise ValueError(f"{item!r} is not a new tag; write column:value,column:value")
        tags[column] = value
    return tags


def einsum_shape(subscripts: str, sizes: str) -> ShapeRow:
    """Returns the shape of an einsum, whose batch, M, N and K are those of its largest pairwise product."""
    einsum = EinsumSpec.of(subscripts, sizes)
    return dict(zip(("batch", "m", "n", "k"), max(einsum.products, key=math.prod), strict=True), einsum=einsum)


def _require_few(count: int) -> None:
    if count > MOST_ROWS:
        raise ValueError(f"the sweep has {count:,} rows or more, and the limit is {MOST_ROWS:,}; take larger steps")


@dataclass(frozen=True)
class Sweep:
    """Every shape, combined with every value of each option. Options fill in only what a shape leaves open."""

    shapes: Sequence[ShapeRow] = ({},)
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)  # keyed by the name of a `Case` field

    def _axes(self, shape: ShapeRow) -> dict[str, Sequence[Any]]:
        """Returns the values to sweep over for each field that the shape leaves open."""
        axes = {name: values for name, values in self.options.items() if name not in shape}
        for name in ("a", "b"):  # drop the values that become equal once the shape's type or layout is applied
            if name in axes:
                axes[name] = list(dict.fromkeys(_overridden(each, shape, name) for each in axes[name]))
        return axes

    def with_operands(self, a: OperandFormat, b: OperandFormat, c: OperandFormat) -> "Sweep":
        """Returns a sweep of the same sizes with these formats, which override the shapes' and the options' formats."""
        shapes = [{name: value for name, value in shape.items() if name not in _PARTS} for shape in self.shapes]
        distinct = {tuple(shape.items()): shape for shape in shapes}
        return Sweep(list(distinct.values()), {**self.options, "a": [a], "b": [b], "c": [c]})

    def count(self, kernels: int = 1) -> int:
        """Returns the number of cases. Raises ValueError if a size is missing, or if there would be too many rows."""
        total = 0
        for shape in self.shapes:
            axes = self._axes(shape)
            if missing := [name for name in "mnk" if name not in shape and name not in axes]:
                raise ValueError(f"there is no {missing[0]}; give --{missing[0]}")
            total += math.prod(map(len, axes.values()))
            _require_few(total * kernels)
        return total

    def __iter__(self) -> Iterator[Case]:
        for shape in self.shapes:
            axes = self._axes(shape)
            for values in itertools.product(*axes.values()):
                yield case_of({**dict(zip(axes, values, strict=True)), **shape})


def _overridden(operand: OperandFormat, shape: ShapeRow, name: str) -> OperandFormat:
    """Returns the format of operand `name` ("a" or "b"), with any type or layout that the shape sets."""
    return operand._replace(type=shape.get("type", operand.type), layout=shape.get(f"{name}_layout", operand.layout))


def case_of(fields: dict[str, Any]) -> Case:
    """Makes a case from a shape that has all its sizes, filling in default formats. `fields` is modified."""
    given = fields.get("a") or fields.get("b") or OperandFormat("f32")
    a, b = (_overridden(fields.get(name, OperandFormat(given.type)), fields, name) for name in ("a", "b"))
    b = fields["b"]._replace(type=a.type) if b.weights else b
    if fields.get("symmetric"):
        b, fields["n"] = a.transposed(), fields["m"]
    fields |= {"a": a, "b": b, "c": fields.get("c") or default_result(a, b)}
    if "tf32" in (a.type, b.type):
        fields["precision"] = "tf32"
    kind = EinsumCase if "einsum" in fields else Case
    return kind(**{name: value for name, value in fields.items() if name not in _PARTS})
