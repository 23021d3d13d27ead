"""One measurement, and the result files that hold them: CSV with cutlass_profiler's columns first, or JSON lines."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeAlias

from anygemm.kernels.family import Device
from anygemm.profiler.cases import Case
from anygemm.profiler.timing import Timing

FORMAT = 1
OURS = "anygemm"

COLUMNS = (
    *("Problem", "Provider", "OperationKind", "Operation", "Disposition", "Status", "m", "n", "k", "A", "B", "C", "D"),
    *("alpha", "beta", "batch_count", "Bytes", "Flops", "Flops/Byte", "Runtime", "GB/s", "GFLOPs"),
    *("Device", "DeviceName", "Error", "Spread", "Peer", "Ratio", "RatioSpread", "Roofline", "PeakGFLOPs", "PeakGB/s"),
    *("Kernel", "Rung", "Precision", "Epilogue", "Format"),
)
_COUNTS = ("Problem", "m", "n", "k", "batch_count", "Bytes", "Flops", "Rung", "Format")
_MEASURES = (
    *("alpha", "beta", "Flops/Byte", "Runtime", "GB/s", "GFLOPs", "Error", "Spread", "Ratio", "RatioSpread"),
    *("Roofline", "PeakGFLOPs", "PeakGB/s"),
)
_RANGES = dict.fromkeys(("Error", "Spread", "RatioSpread", "Rung"), (0.0, sys.float_info.max))
_RANGES |= dict.fromkeys(("alpha", "beta"), (-sys.float_info.max, sys.float_info.max))
_REQUIRED = (*_COUNTS[:-2], "Provider", "Operation", "Disposition", "A", "B", "C", "alpha", "beta", "Device")
_IDENTITY = ("m", "n", "k", "batch_count", "A", "B", "C", "alpha", "beta", "Precision", "Epilogue", "Operation")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")

Record: TypeAlias = dict[str, Any]  # a line of a result file, by column; None where there is no value
Disposition: TypeAlias = Literal["passed", "incorrect", "failed", "not_verified", "not_supported", "not_run"]


class Roof(NamedTuple):
    """The most that a device was measured to do."""

    flops: float  # a second
    bandwidth: float  # bytes a second


@dataclass
class Row:
    case: Case
    provider: str  # OURS, or a peer's name
    operation: str  # what was asked for, which is the same from run to run
    kernel: str = ""  # what ran
    disposition: Disposition = "not_run"
    status: str = ""  # the reason for the disposition
    error: float | None = None
    timing: Timing | None = None
    peer: "Row | None" = None  # the fastest peer, in our rows

    @property
    def ratio(self) -> float | None:
        """Our speed over the peer's."""
        return (
            self.peer.timing.seconds / self.timing.seconds if self.timing and self.peer and self.peer.timing else None
        )

    @property
    def ratio_spread(self) -> float | None:
        return self.peer.timing.spread + self.timing.spread if self.timing and self.peer and self.peer.timing else None

    @property
    def is_wrong(self) -> bool:
        return self.provider == OURS and self.disposition in ("incorrect", "failed")

    def record(self, problem: int, device: Device, roof: Roof | None = None, rung: int | None = None) -> Record:
        case = self.case
        record: Record = dict.fromkeys(COLUMNS) | dict(case.labels)
        record |= {"Problem": problem, "Provider": self.provider, "OperationKind": "gemm", "Operation": self.operation}
        record |= {"Disposition": self.disposition, "Status": self.status or "success", "Kernel": self.kernel or None}
        record |= {"m": case.m, "n": case.n, "k": case.k, "batch_count": case.batch}
        record |= {"A": str(case.a), "B": str(case.b), "C": str(case.c), "D": str(case.c)}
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
    """What is equal in two rows, from different runs, that measure the same thing."""
    return tuple(record[column] for column in _IDENTITY)


def geometric_mean(values: Iterable[float]) -> float:
    logarithms = [math.log(value) for value in values]
    return math.exp(math.fsum(logarithms) / len(logarithms))


def _is_csv(path: Path) -> bool:
    if path.suffix.lower() not in (".csv", ".jsonl", ".json"):
        raise ValueError(f"the result file {str(path)!r} must end in .csv, or in .jsonl or .json for JSON lines")
    return path.suffix.lower() == ".csv"


class Writer:
    """Writes each record through to the file, so that an interrupted sweep keeps its rows."""

    def __init__(self, path: Path, labels: Sequence[str], tags: Mapping[str, str], append: bool) -> None:
        self._is_csv, self._tags, self._columns = _is_csv(path), tags, [*COLUMNS, *labels, *tags]
        if repeated := [name for name in (*labels, *tags) if self._columns.count(name) > 1]:
            raise ValueError(f"the label or tag {repeated[0]!r} is a column of the results already; rename it")
        existing = _columns_of(path) if append and path.exists() else None
        if existing and sorted(existing) != sorted(self._columns):
            odd = ", ".join(sorted(set(existing) ^ set(self._columns))[:6])
            raise ValueError(f"cannot append to {path}: its columns differ from this run's, in {odd}")
        unfinished = existing and not path.read_bytes().endswith(b"\n")
        self._columns = existing or self._columns
        self._file = path.open("a" if existing else "w", encoding="utf-8", errors="replace", newline="")
        if unfinished:
            self._file.write("\n")
        if self._is_csv and not existing:
            self._write_cells(self._columns)

    def write(self, record: Record) -> None:
        tagged = {**record, **self._tags}
        if self._is_csv:
            self._write_cells([tagged.get(column) for column in self._columns])
        else:
            print(json.dumps({column: tagged.get(column) for column in self._columns}), file=self._file, flush=True)

    def _write_cells(self, values: Sequence[Any]) -> None:
        csv.writer(self._file).writerow(map(_cell, values))
        self._file.flush()

    def close(self) -> None:
        self._file.close()


def _cell(value: Any) -> Any:
    if isinstance(value, float):
        return f"{value:.6g}"
    # A leading apostrophe stops a spreadsheet from running text as a formula.
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _lines(path: Path) -> Iterator[tuple[int, Record]]:
    """Each line with its number, by column. A CSV file starts with its header, as a line of empty values."""
    with path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        try:
            if _is_csv(path):
                reader = csv.reader(file)
                header = [name.removeprefix("'") for name in next(reader, [])]
                yield 1, dict.fromkeys(header)
                for cells in reader:
                    values = (cell.removeprefix("'") or None for cell in cells)
                    yield reader.line_num, dict(zip(header, values, strict=False))
            else:
                yield from ((number, {**json.loads(line)}) for number, line in enumerate(file, 1) if line.strip())
        except (csv.Error, json.JSONDecodeError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} is not a result file: {error}") from None


def _columns_of(path: Path) -> list[str]:
    return next((list(record) for _, record in _lines(path) if record), [])


def read(path: Path) -> Iterator[Record]:
    """A result file's records, with numbers as numbers. Raises ValueError, naming the line, if one is damaged."""
    for number, line in _lines(path):
        if any(value is not None for value in line.values()):
            yield _typed(dict.fromkeys(COLUMNS) | line, f"{path}, line {number}")


def _typed(record: Record, place: str) -> Record:
    if record["Format"] is None:
        raise ValueError(f"{place}: there is no Format, so it is cut short or not a result of anygemm bench")
    if str(record["Format"]) != str(FORMAT):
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
    lowest, highest = _RANGES.get(column, (1 if column in _COUNTS else 1e-15, 1e60))
    if not lowest <= number <= highest:
        raise ValueError(f"{place}: {column} cannot be {value!r}")
    return int(number) if column in _COUNTS else number
