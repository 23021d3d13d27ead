"""This module writes measured rows to the --output file, and compares them with the earlier --threshold file."""

from collections.abc import Sequence
from pathlib import Path
from types import TracebackType

from anygemm.cli.options import blaming
from anygemm.cli.terminal import say
from anygemm.generators.registry import families
from anygemm.profiler import results
from anygemm.profiler.measure import Bench
from anygemm.profiler.results import CONTENDERS, Record, Row
from anygemm.profiler.roofline import Roofs
from anygemm.profiler.sweep import parse_tags


class Recorder:
    """Writes rows to the output file, if there is one."""

    def __init__(
        self, bench: Bench, path: Path | None, append: bool, tags: str | None, labels: Sequence[str], roofline: bool
    ) -> None:
        if path is None and (append or tags):
            raise ValueError("--append and --tags need --output")
        with blaming("tags"):
            columns = parse_tags(tags) if tags else {}
        if path and not path.suffix and not path.is_dir():  # cutlass_profiler adds the same suffix
            path = path.with_suffix(".gemm.csv")
        self._device, self._problem, self._path = bench.runtime.device, 0, path
        self._rungs = {family.name: family.rung for family in families(self._device)}
        self._roofs = Roofs(bench) if path and roofline else None
        self._writer = results.Writer(path, labels, columns, append) if path else None

    def record(self, rows: Sequence[Row]) -> list[Record]:
        """Converts the rows of one case to records, writes them if there is a file, and returns them."""
        self._problem += 1
        roof = self._roofs.above(rows) if self._roofs else None
        records = [row.record(self._problem, self._device, roof, self._rungs.get(row.operation)) for row in rows]
        if self._writer:
            for record in records:
                self._writer.write(record)
        return records

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._writer and not isinstance(error, OSError):
            if error is None:
                self._writer.close()
            say(f"The results are in {self._path}")


class Threshold:
    """Reports each kernel's row that is slower than `margin` times its speed in an earlier result file."""

    def __init__(self, path: Path, margin: float) -> None:
        if not 0 < margin < 1e6:
            raise ValueError(f"--perf-margin: {margin} is not a positive share of the old speed, such as 0.97")
        timed = (record for record in results.read(path) if record["Provider"] in CONTENDERS and record["Runtime"])
        self._old = {(record["Device"], results.identity(record)): record["Runtime"] for record in timed}
        self._path, self._margin, self._compared, self._regressions = path, margin, 0, 0

    def check(self, rows: Sequence[Row], records: Sequence[Record]) -> None:
        for row, record in zip(rows, records, strict=True):
            if row.provider in CONTENDERS and (old := self._old.get((record["Device"], results.identity(record)))):
                self._compared += 1
                share = old / record["Runtime"] if record["Runtime"] else 0
                if share < self._margin:
                    self._regressions += 1
                    now = f"at {share:.3f} of its old speed" if share else row.disposition
                    say((f"regression: {row.operation} on {row.case} is {now}", "bold red"))

    def conclude(self) -> bool:
        """Prints the outcome, and returns True if no row regressed."""
        if not self._compared:
            raise ValueError(f"--threshold: no row of this run has a counterpart in {self._path}")
        say(f"{self._regressions} of {self._compared} rows fell below {self._margin} of their speed in {self._path}")
        return not self._regressions
