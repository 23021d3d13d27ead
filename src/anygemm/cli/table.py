"""The table of a sweep, printed line by line as it is measured."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from anygemm.cli.terminal import say
from anygemm.profiler.figures import duration, figure
from anygemm.profiler.results import OURS, Row
from anygemm.profiler.timing import NOISY

_PROBLEM_WIDTH = 36


def speed(row: Row) -> str:
    """The columns under `SPEED_HEADING`."""
    if not row.timing:
        return f"{row.disposition:>{len(SPEED_HEADING)}}"
    return f"{duration(row.timing.seconds):>9} {figure(row.case.flops / row.timing.seconds / 1e9):>10}"


SPEED_HEADING = f"{'time':>9} {'GFLOP/s':>10}"
_RATIO_HEADING = f"{'ratio':>8} {'spread':>6}"


def _ratio(row: Row) -> tuple[str, str]:
    if row.ratio is None or row.ratio_spread is None:
        return f"{'':8} {f'{row.timing.spread:.1%}' if row.timing else '':>6}", ""
    style = "green" if row.ratio > 1 + row.ratio_spread else "red" if row.ratio < 1 - row.ratio_spread else ""
    return f"{row.ratio:7.2f}x {row.ratio_spread:6.1%}", style


def _peer(row: Row) -> str:
    return (
        f"{row.peer.provider:<8} {duration(row.peer.timing.seconds):>9}" if row.peer and row.peer.timing else " " * 18
    )


def _remark(row: Row) -> tuple[str, str]:
    """What ran, and whatever is wrong with it."""
    name = row.kernel if row.operation in row.kernel or row.operation == "default" else f"{row.operation} {row.kernel}"
    remarks = [name or row.operation, row.status, "not verified" * (row.disposition == "not_verified")]
    return ": ".join(filter(None, remarks)).replace(" :", ":"), "bold red" if row.is_wrong else "dim"


@dataclass
class _Tally:
    count: int = 0
    logarithms: float = 0
    worst: tuple[float, str] = (math.inf, "")


class Table:
    """A line for each of our kernels or, given `side_by_side` headings, a line for each problem."""

    def __init__(self, side_by_side: Sequence[str] = (), show_peers: bool = False) -> None:
        self._side_by_side, self._show_peers = side_by_side, show_peers
        self._dispositions = Counter[str]()
        self._noisy = 0
        self._tallies = defaultdict[str, _Tally](_Tally)

    def print_heading(self) -> None:
        if self._side_by_side:
            columns = "".join(f"{name:>20} {_RATIO_HEADING}  " for name in self._side_by_side) + "best peer"
        else:
            columns = f"{SPEED_HEADING} {_RATIO_HEADING}  {'best peer':<18}  kernel"
        say((f"{'problem (M x N x K)':<{_PROBLEM_WIDTH}} {columns}", "bold"))

    def print(self, rows: Sequence[Row]) -> None:
        """Prints the rows of one case."""
        ours = [row for row in rows if row.provider == OURS]
        labels = " ".join(value for _, value in rows[0].case.labels if value)
        problem, labels = f"{rows[0].case!s:<{_PROBLEM_WIDTH}} ", labels and f"  [{labels}]"
        lines = list(rows) if self._show_peers else ours
        if self._side_by_side:
            say(
                problem,
                *(part for row in ours for part in (speed(row), " ", _ratio(row), "  ")),
                _peer(ours[0]),
                labels,
            )
            lines = [row for row in lines if row.provider != OURS or not row.timing]
            problem, labels = " " * len(problem), ""
        for row in lines:
            say(problem, speed(row), " ", _ratio(row), "  ", _peer(row), "  ", _remark(row), labels)
            problem, labels = " " * len(problem), ""
        for row in ours:
            self._count(row)

    def _count(self, row: Row) -> None:
        self._dispositions[row.disposition] += 1
        self._noisy += (row.ratio_spread or 0) > NOISY
        if row.ratio:
            tally = self._tallies[row.operation]
            tally.count += 1
            tally.logarithms += math.log(row.ratio)
            tally.worst = min(tally.worst, (row.ratio, str(row.case)))

    def print_summary(self) -> None:
        say()
        for operation, tally in self._tallies.items():
            if tally.count > 1:
                mean, (ratio, case) = math.exp(tally.logarithms / tally.count), tally.worst
                say(
                    (f"{operation}: {mean:.3f}x the best peer", "bold"),
                    f" (geometric mean of {tally.count}); worst {ratio:.2f}x, at {case}",
                )
        say(", ".join(f"{count} {disposition}" for disposition, count in self._dispositions.items()))
        if self._noisy:
            say((f"{self._noisy} with a spread over {NOISY:.0%}: is another program using the device?", "yellow"))
