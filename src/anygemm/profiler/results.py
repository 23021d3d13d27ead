"""A `Row` is one measurement. This module also writes and reads the result files that hold rows.

A result file is either JSON lines, or CSV with cutlass_profiler's columns first. The reader also accepts a CSV file
that a spreadsheet has saved again. docs/reference/profiler.md describes the columns.
"""

import csv
import io
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from anygemm.generators.family import Device
from anygemm.profiler.cases import Case
from anygemm.profiler.figures import duration
from anygemm.profiler.timing import Timing
from anygemm.support import storage

FORMAT = 1  # the version of the file format, which every row records
OURS = "anygemm"  # the Provider of anygemm's own rows
USERS = "user"  # the Provider of the rows of a user's own kernel
CONTENDERS = (OURS, USERS)  # the providers that are compared with the peers

COLUMNS = (
    *("Problem", "Provider", "OperationKind", "Operation", "Disposition", "Status", "m", "n", "k", "A", "B", "C", "D"),
    *("alpha", "beta", "batch_count", "Bytes", "Flops", "Flops/Byte", "Runtime", "GB/s", "GFLOPs"),
    *("Device", "DeviceName", "Error", "Spread", "Peer", "Ratio", "RatioSpread", "Roofline", "PeakGFLOPs", "PeakGB/s"),
    *("Kernel", "Rung", "Precision", "Epilogue", "Format"),
)
# _COUNTS are the columns that hold integers, and _MEASURES those that hold real numbers.
_COUNTS = ("Problem", "m", "n", "k", "batch_count", "Bytes", "Flops", "Rung", "Format")
_MEASURES = (
    *("alpha", "beta", "Flops/Byte", "Runtime", "GB/s", "GFLOPs", "Error", "Spread", "Ratio", "RatioSpread"),
    *("Roofline", "PeakGFLOPs", "PeakGB/s"),
)
# The valid range of each column that may be zero or negative. `_number` has the range of the others.
_RANGES = dict.fromkeys(("Error", "Spread", "RatioSpread", "Rung"), (0.0, sys.float_info.max))
_RANGES |= dict.fromkeys(("alpha", "beta"), (-sys.float_info.max, sys.float_info.max))
_REQUIRED = (*_COUNTS[:-2], "Provider", "Operation", "Disposition", "A", "B", "C", "alpha", "beta", "Device")
_CASE = ("m", "n", "k", "batch_count", "A", "B", "C", "alpha", "beta", "Precision", "Epilogue")
_DAMAGED = "cut short or not a result of anygemm bench"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")  # a cell that starts with one of these is escaped

T = TypeVar("T")
Record: TypeAlias = dict[str, Any]  # a line of a result file, by column; None where there is no value
Disposition: TypeAlias = Literal["passed", "incorrect", "failed", "not_verified", "not_supported", "not_run"]


class Roof(NamedTuple):
    """A device's roofline: the highest arithmetic rate and bandwidth that were measured on it."""

    flops: float  # operations a second
    bandwidth: float  # bytes a second


class PeerCall(NamedTuple):
    """One way in which a peer computes a case, with its time."""

    title: str  # such as "numpy.matmul" or "numpy, cast to float32"
    timing: Timing
    is_estimate: bool = False  # whether the time is scaled up from that of a part of the case

    @property
    def time(self) -> str:
        return "~" * self.is_estimate + duration(self.timing.seconds)

    def __str__(self) -> str:
        return f"{self.title} takes {self.time}"


@dataclass
class Row:
    """The outcome of one kernel, anygemm's or a user's, or of one peer, on one case."""

    case: Case
    provider: str  # OURS, USERS, or a peer's name
    operation: str  # the kernel as it was asked for, such as "default", which is the same from run to run
    kernel: str = ""  # the kernel, or the peer's route, that actually ran
    disposition: Disposition = "not_run"
    status: str = ""  # the reason for the disposition
    error: float | None = None  # as in `check.Verdict`
    timing: Timing | None = None
    peer: "Row | None" = None  # the fastest peer's row; not set in a peer's row
    plain_call: PeerCall | None = None  # the peer's plain route; set only if a workaround was faster
    setting: str = ""  # the defines of a user's kernel, with which `operation` ends

    @property
    def ratio(self) -> float | None:
        """anygemm's speed divided by the fastest peer's, or None unless both were timed."""
        return (
            self.peer.timing.seconds / self.timing.seconds if self.timing and self.peer and self.peer.timing else None
        )

    @property
    def ratio_spread(self) -> float | None:
        return self.peer.timing.spread + self.timing.spread if self.timing and self.peer and self.peer.timing else None

    @property
    def is_wrong(self) -> bool:
        return self.provider in CONTENDERS and self.disposition in ("incorrect", "failed")

    def record(self, problem: int, device: Device, roof: Roof | None = None, rung: int | None = None) -> Record:
        """Returns the row as a line of a result file. `problem` is the number of its case within the run."""
        case = self.case
        record: Record = dict.fromkeys(COLUMNS) | dict(case.labels)
        record |= {"Problem": problem, "Provider": self.provider, "Operation": self.operation}
        status = "; ".join(str(each) for each in (self.status, self.plain_call) if each) or "success"
        record |= {"Disposition": self.disposition, "Status": status, "Kernel": self.kernel or None}
        record |= {"m": case.m, "n": case.n, "k": case.k, "batch_count": case.batch}
        record |= case.columns | {"D": str(case.c)}
        record |= {"alpha": float(case.alpha), "beta": float(case.beta), "Precision": case.precision}
        record |= {"Epilogue": "+".join(filter(None, ["bias" * case.bias, case.activation])) or None}
        record |= {"Bytes": case.byte_count, "Flops": case.flops, "Flops/Byte": case.flops / case.byte_count}
        record |= {"Device": str(device), "DeviceName": device.name, "Rung": rung, "Format": FORMAT}
        record |= {"Error": self.error, "Ratio": self.ratio, "RatioSpread": self.ratio_spread}
        record |= {"Peer": self.peer.provider if self.peer else None}
        if roof:
            record |= {"PeakGFLOPs": roof.flops / 1e9, "PeakGB/s": roof.bandwidth / 1e9}
        if self.timing:
            seconds = self.timing.seconds
            record |= {"Runtime": seconds * 1e3, "Spread": self.timing.spread}
            record |= {"GB/s": case.byte_count / seconds / 1e9, "GFLOPs": case.flops / seconds / 1e9}
            if roof:
                record["Roofline"] = max(case.flops / roof.flops, case.byte_count / roof.bandwidth) / seconds
        return {column: _rounded(value) for column, value in record.items()}


def _rounded(value: Any) -> Any:
    if not isinstance(value, float):
        return value
    return float(f"{value:.6g}") if math.isfinite(value) else None


def identity(record: Record) -> tuple[Any, ...]:
    """Returns a key that is equal for two records, from different runs, that measure the same thing."""
    return *case_key(record), record["Operation"]


def case_key(record: Record) -> tuple[Any, ...]:
    """Returns a key that is equal for two records of the same case, whoever computed it."""
    return tuple(record[column] for column in _CASE)


def geometric_mean(values: Iterable[float]) -> float:
    logarithms = [math.log(value) for value in values]
    return math.exp(math.fsum(logarithms) / len(logarithms))


def placed(rungs: Sequence[T], guests: Sequence[T], time_of: Callable[[T], float | None]) -> list[T]:
    """Returns a ladder with other kernels among its rungs. Each comes after the last rung that is slower than it.

    A kernel that has no time comes first.
    """
    places: dict[int, list[T]] = {count: [] for count in range(len(rungs) + 1)}
    for guest in sorted(guests, key=lambda guest: -(time_of(guest) or math.inf)):
        slower = [count for count, rung in enumerate(rungs, 1) if (time_of(rung) or 0) > (time_of(guest) or math.inf)]
        places[max(slower, default=0)].append(guest)
    return [*places[0], *(each for count, rung in enumerate(rungs, 1) for each in (rung, *places[count]))]


def _is_csv(path: Path) -> bool:
    if path.suffix.lower() not in (".csv", ".jsonl", ".json"):
        raise ValueError(f"the result file {str(path)!r} must end in .csv, or in .jsonl or .json for JSON lines")
    return path.suffix.lower() == ".csv"


class Writer:
    """Writes a result file one whole record at a time, so that an interrupted sweep keeps its rows.

    Unless the writer appends, an existing file is replaced, but only once the first new record is ready.
    """

    def __init__(self, path: Path, labels: Sequence[str], tags: Mapping[str, str], append: bool) -> None:
        self._path, self._tags, self._columns, self._delimiter = path, tags, [*COLUMNS, *labels, *tags], ","
        self._is_csv = _is_csv(path)
        if repeated := [name for name in (*labels, *tags) if self._columns.count(name) > 1]:
            raise ValueError(f"the label or tag {repeated[0]!r} is a column of the results already; rename it")
        self._replaces = not append and path.is_file()
        self._pending = self._row(self._columns) if self._is_csv else ""  # text to write before the first record
        if append and path.is_file():
            self._continue_file()
        storage.append(path, b"")  # an unwritable file is refused before any time is spent

    def _continue_file(self) -> None:
        """Checks that the existing file can be appended to, and adopts its column order and delimiter."""
        path, text = self._path, _text_of(self._path)
        lines = list(_lines(path, text))
        for _ in read(path):  # a row added to a damaged file would hide the damage
            pass
        if lines and sorted(existing := list(lines[0][1])) != sorted(self._columns):
            odd = ", ".join(sorted(set(existing) ^ set(self._columns))[:6])
            raise ValueError(f"cannot append to {path}: its columns differ from this run's, in {odd}")
        if lines:
            self._columns, self._pending = existing, "" if text.endswith("\n") else "\n"
            self._delimiter = _delimiter_of(text)

    def write(self, record: Record) -> None:
        tagged = {**record, **self._tags}
        values = {column: tagged.get(column) for column in self._columns}
        self._store(self._row(values.values()) if self._is_csv else json.dumps(values) + "\n")

    def _store(self, line: str) -> None:
        content = (self._pending + line).encode(errors="replace")
        (storage.replace if self._replaces else storage.append)(self._path, content)
        self._pending, self._replaces = "", False

    def _row(self, values: Iterable[Any]) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=self._delimiter).writerow(map(_cell, values))
        return line.getvalue()

    def close(self) -> None:
        """Finishes a sweep that completed. If it had no rows, an old file is still replaced, by one with no records."""
        self._store("")


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    # A leading apostrophe stops a spreadsheet from running text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _text_of(path: Path) -> str:
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as {'CSV UTF-8' if _is_csv(path) else 'UTF-8'}") from None


def _header_line(text: str) -> str:
    """Returns the first line that contains the word Format, which should be the CSV header."""
    found = re.search(r"^.*\bFormat\b.*", text, re.MULTILINE | re.IGNORECASE)
    return found[0] if found else ""


def _delimiter_of(text: str) -> str:
    """Detects a CSV file's delimiter from its header, because a spreadsheet saves with its locale's delimiter."""
    return max(",;\t|", key=_header_line(text).count)


def _standard_names(header: list[str], place: str) -> list[str]:
    """Restores the usual letter case of the standard columns' names.

    If a standard column is present under its exact name, a heading that differs from it only in case stays a label.
    """
    absent = {column.casefold(): column for column in COLUMNS if column not in header}
    names = [absent.get(name.casefold(), name) for name in header]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"{place}: two columns could be {repeated[0]}; rename one of them")
    return names


def _lines(path: Path, text: str) -> Iterator[tuple[int, Record]]:
    """Yields the number of each line that is not blank, and its values by column.

    A CSV file's header is yielded too, as a record whose values are all None.
    """
    if _is_csv(path):
        yield from _csv_lines(path, text)
        return
    for number, line in enumerate(text.split("\n"), 1):
        try:
            yield from [(number, {**json.loads(line)})] if line.strip() else []
        except (ValueError, TypeError, RecursionError):
            raise ValueError(f"{path}, line {number}: it is no JSON object, so it is {_DAMAGED}") from None


def _csv_lines(path: Path, text: str) -> Iterator[tuple[int, Record]]:
    delimiter = _delimiter_of(text)
    # Spaces around a cell belong to its value, unless the header shows that the file's cells were padded.
    is_padded = bool(re.search(rf" [{delimiter}]|[{delimiter}] ", _header_line(text)))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    try:
        rows = [
            (reader.line_num, [(cell.strip(" ") if is_padded else cell).removeprefix("'") for cell in row])
            for row in reader
            if "".join(row).strip()
        ]
    except csv.Error as error:
        raise ValueError(f"{path}, line {reader.line_num}: {error}, so it is {_DAMAGED}") from None
    if not rows:
        return
    # Skip the line "sep=;" that a file for Excel may start with.
    (number, header), *rows = rows[rows[0][1][0].startswith("sep=") :] or rows
    header = _standard_names([name.strip() for name in header], f"{path}, line {number}")
    if "Format" not in header:
        raise ValueError(f"{path}, line {number}: it should be the header, but has no Format, so it is {_DAMAGED}")
    yield number, dict.fromkeys(filter(None, header))
    # A last line with no line end may be truncated. If Format is the last column, `_typed` would notice that.
    if rows and rows[-1][0] == reader.line_num and not text.endswith(("\n", "\r")) and header[-1] != "Format":
        raise ValueError(
            f"{path}, line {reader.line_num}: it has no line end and may be cut short; if it is whole, add one"
        )
    for number, cells in rows:
        if any(cells[len(header) :]):
            raise ValueError(f"{path}, line {number}: it has more cells than the header has columns")
        line = {name: cell or None for name, cell in zip(header, cells, strict=False) if name}
        for column in COLUMNS:
            if cell := line.get(column):  # a file with another delimiter may have decimal commas
                has_comma = delimiter != "," and (column in _COUNTS or column in _MEASURES)
                line[column] = (cell.replace(",", ".") if has_comma else cell).strip() or None
        yield number, line


def read(path: Path) -> Iterator[Record]:
    """Yields a result file's records, with numbers parsed. Raises ValueError, naming the line, if one is damaged."""
    for number, line in _lines(path, _text_of(path)):
        if any(value is not None for value in line.values()):
            yield _typed(dict.fromkeys(COLUMNS) | line, f"{path}, line {number}")


def _typed(record: Record, place: str) -> Record:
    if record["Format"] is None:
        raise ValueError(f"{place}: there is no Format, so it is {_DAMAGED}")
    if not re.fullmatch(rf"{FORMAT}(\.0*)?", str(record["Format"]).strip()):
        raise ValueError(f"{place}: it has format {record['Format']!r}, and this version reads format {FORMAT}")
    for column, value in record.items():
        if value is None:
            if column in _REQUIRED or (column == "GFLOPs" and record["Runtime"] is not None):
                raise ValueError(f"{place}: {column} is empty")
        elif column in _COUNTS or column in _MEASURES:
            record[column] = _number(value, column, place)
        else:
            record[column] = str(value)
    return record


def _number(value: Any, column: str, place: str) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    # The default limits lie far outside any real measurement, and serve only to catch a damaged value.
    lowest, highest = _RANGES.get(column, (1 if column in _COUNTS else 1e-15, 1e60))
    if not lowest <= number <= highest:
        raise ValueError(f"{place}: {column} cannot be {value!r}")
    if column in _COUNTS and (number != int(number) or re.fullmatch(r"[0-9]{1,3}\.000", str(value))):
        raise ValueError(f"{place}: {column} is {value!r}, which may hold a thousands separator; write digits alone")
    return int(number) if column in _COUNTS else number
