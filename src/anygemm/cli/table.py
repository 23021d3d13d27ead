"""`Table` prints the results of `anygemm bench`, line by line as the cases are measured, and then a summary."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from anygemm.cli.terminal import say
from anygemm.profiler.cases import Case
from anygemm.profiler.figures import duration, figure
from anygemm.profiler.results import OURS, Row, geometric_mean
from anygemm.profiler.timing import NOISY, too_noisy

_PROBLEM_WIDTH = 36
_SLOW, _VERY_SLOW = 0.9, 0.75  # --random counts the cases whose ratio to the best peer is below each of these
_WORST_SHOWN = 10


def speed(row: Row) -> str:
    """Formats a row's time and GFLOP/s to fit under `SPEED_HEADING`, or its disposition if it was not timed."""
    if not row.timing:
        return f"{row.disposition:>{len(SPEED_HEADING)}}"
    return f"{duration(row.timing.seconds):>9} {figure(row.case.flops / row.timing.seconds / 1e9):>10}"


SPEED_HEADING = f"{'time':>9} {'GFLOP/s':>10}"
_RATIO_HEADING = f"{'ratio':>8} {'spread':>6}"


def _ratio(row: Row) -> tuple[str, str]:
    """Returns the ratio and spread columns, and a colour if the ratio differs from 1 by more than its spread."""
    if row.ratio is None or row.ratio_spread is None:
        return f"{'':8} {f'{row.timing.spread:.1%}' if row.timing else '':>6}", ""
    style = "green" if row.ratio > 1 + row.ratio_spread else "red" if row.ratio < 1 - row.ratio_spread else ""
    return f"{row.ratio:7.2f}x {row.ratio_spread:6.1%}", style


def _peer(row: Row) -> str:
    return (
        f"{row.peer.provider:<8} {duration(row.peer.timing.seconds):>9}" if row.peer and row.peer.timing else " " * 18
    )


def _remark(row: Row) -> tuple[str, str]:
    """Returns text that names the kernel that ran and anything wrong with it, and the style for that text."""
    name = row.kernel if row.operation in row.kernel or row.operation == "default" else f"{row.operation} {row.kernel}"
    remarks = [name or row.operation, row.status, "not verified" * (row.disposition == "not_verified")]
    return ": ".join(filter(None, remarks)).replace(" :", ":"), "bold red" if row.is_wrong else "dim"


class _Outcome(NamedTuple):
    ratio: float
    spread: float
    case: Case


class Table:
    """Prints a line for each of anygemm's kernels on each case.

    If `side_by_side` names the kernels, each case gets a single line instead, with a group of columns for each kernel.
    """

    def __init__(self, side_by_side: Sequence[str] = (), show_peers: bool = False) -> None:
        self._side_by_side, self._show_peers = side_by_side, show_peers
        self._dispositions = Counter[str]()
        self._outcomes = defaultdict[str, list[_Outcome]](list)  # keyed by `Row.operation`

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
            self._dispositions[row.disposition] += 1
            if row.ratio:
                self._outcomes[row.operation].append(_Outcome(row.ratio, row.ratio_spread or 0, row.case))

    def print_summary(self) -> None:
        say()
        for operation, outcomes in self._outcomes.items():
            if _is_too_noisy(outcomes):
                say((f"{operation}: the machine is too noisy for a ratio", "bold yellow"))
            elif len(outcomes) > 1:
                mean, worst = geometric_mean(each.ratio for each in outcomes), _worst_first(outcomes)[0]
                say(
                    (f"{operation}: {mean:.3f}x the best peer", "bold"),
                    f" (geometric mean of {len(outcomes)}); worst {worst.ratio:.2f}x, at {worst.case}",
                )
        say(", ".join(f"{count} {disposition}" for disposition, count in self._dispositions.items()))
        if noisy := sum(each.spread > NOISY for outcomes in self._outcomes.values() for each in outcomes):
            say((f"{noisy} with a spread over {NOISY:.0%}: is another program using the device?", "yellow"))

    def print_slow_cases(self, command: str) -> None:
        """Prints the fraction of cases that were slow, and a command that repeats each of the worst.

        `command` is complete except for the options that describe a case.
        """
        for operation, outcomes in self._outcomes.items():
            say()
            if not _is_too_noisy(outcomes):
                slow, very_slow = (sum(each.ratio < limit for each in outcomes) for limit in (_SLOW, _VERY_SLOW))
                share = f"{operation}: {slow} of {len(outcomes)} ({slow / len(outcomes):.1%}) under {_SLOW}x"
                say((share, "bold"), f", {very_slow} under {_VERY_SLOW}x")
            say(f"The worst for {operation}:")
            for ratio, spread, case in _worst_first(outcomes)[:_WORST_SHOWN]:
                say(f"{command} {case.options}", (f"  # {ratio:.2f}x, spread {spread:.0%}", "dim"))


def _is_too_noisy(outcomes: Sequence[_Outcome]) -> bool:
    return too_noisy([each.spread for each in outcomes])


def _worst_first(outcomes: Sequence[_Outcome]) -> list[_Outcome]:
    return sorted(outcomes, key=lambda each: each.ratio)
