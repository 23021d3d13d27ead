"""`Table` prints the results of `anygemm bench`, line by line as the cases are measured, and then a summary."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from anygemm.cli.best_settings import BestSettings
from anygemm.cli.terminal import say, say_wrapped
from anygemm.profiler.cases import Case
from anygemm.profiler.figures import duration, figure, times
from anygemm.profiler.peers.routes import is_workaround, title_of
from anygemm.profiler.results import CONTENDERS, PeerCall, Row, geometric_mean
from anygemm.profiler.selection import DEFAULT
from anygemm.profiler.timing import NOISY, Timing, too_noisy

_NAME_WIDTH = 27  # the width of the first column, which holds a problem or a kernel
_SLOW, _VERY_SLOW = 0.9, 0.75  # --random counts the cases whose ratio to the best peer is below each of these
_WORST_SHOWN = 10

SPEED_HEADING = f"{'time':>8} {'GFLOP/s':>9}"
LEGEND = (
    "A problem is M x N x K, after the size of any batch. Its type follows (s8 and s32 are integers), and then the "
    "layouts of A and B. A ratio is anygemm's speed over the peer's, and its spread is the noise. Where the fastest "
    "peer is a workaround, the plain calls follow it. A time with ~ is estimated from a part of the product."
)


def speed(row: Row) -> str:
    """Formats a row's time and GFLOP/s to fit under `SPEED_HEADING`, or its disposition if it was not timed."""
    if not row.timing:
        return f"{row.disposition:>{len(SPEED_HEADING)}}"
    return f"{duration(row.timing.seconds):>8} {figure(row.case.flops / row.timing.seconds / 1e9):>9}"


def _comparison(ours: Timing, peer: PeerCall) -> list[tuple[str, str]]:
    """Returns the cells that set anygemm beside a peer. A ratio that is no tie is coloured."""
    ratio, spread = peer.timing.seconds / ours.seconds, peer.timing.spread + ours.spread
    style = "green" if ratio > 1 + spread else "red" if ratio < 1 - spread else ""
    return [(f"{times(ratio):>7} {spread:6.1%}", style), (f" {peer.time:>8}  ", ""), (peer.title, "")]


class _Outcome(NamedTuple):
    ratio: float
    spread: float
    case: Case


class Table:
    """Prints a line for each kernel on each case, beside the fastest peer.

    Other peers, a kernel's parameters and any remark go on further lines.
    """

    def __init__(self, show_peers: bool = False, show_kernels: bool = False) -> None:
        self._show_peers, self._show_kernels = show_peers, show_kernels
        self._dispositions = Counter[str]()
        self._outcomes = defaultdict[str, list[_Outcome]](list)  # keyed by `Row.operation`
        self._settings = BestSettings()

    def print_heading(self) -> None:
        say((f"{'problem':<{_NAME_WIDTH}} {SPEED_HEADING} {'ratio':>7} spread {'peer':>8}", "bold"))

    def print(self, rows: Sequence[Row]) -> None:
        """Prints the rows of one case."""
        ours, theirs = ([row for row in rows if (row.provider in CONTENDERS) == is_ours] for is_ours in (True, False))
        labels = " ".join(value for _, value in rows[0].case.labels if value)
        problem = f"{rows[0].case}" + f" [{labels}]" * bool(labels)
        is_default_alone = [row.operation for row in ours] == [DEFAULT.name]
        calls = self._peer_calls(theirs)
        if not is_default_alone:
            say_wrapped(problem)
        self._settings.add(ours)
        for row in ours:
            self._print_row(problem if is_default_alone else f"  {row.operation}", row, calls)
            self._dispositions[row.disposition] += 1
            if row.ratio:
                self._outcomes[row.operation].append(_Outcome(row.ratio, row.ratio_spread or 0, row.case))
        for peer in theirs if self._show_peers else ():
            if not peer.timing:
                say_wrapped("    ", (f"{peer.provider} is {peer.disposition}: {peer.status}", "dim"))

    def _peer_calls(self, peers: Sequence[Row]) -> list[PeerCall]:
        """Returns the best peer's call, and then every plain call if the best is a workaround."""
        fastest = {PeerCall(title_of(row.provider, row.kernel), row.timing): row for row in peers if row.timing}
        calls = sorted(fastest, key=lambda call: call.timing)
        if not calls or not (self._show_peers or is_workaround(fastest[calls[0]].kernel)):
            return calls[:1]
        others = [call for call in calls[1:] if self._show_peers or not is_workaround(fastest[call].kernel)]
        others += [row.plain_call for row in fastest.values() if row.plain_call]
        return [calls[0], *sorted(others, key=lambda call: call.timing)]

    def _print_row(self, name: str, row: Row, calls: Sequence[PeerCall]) -> None:
        if len(name) > _NAME_WIDTH:
            say_wrapped(" " * (len(name) - len(name.lstrip())), name.lstrip())
            name = ""
        start = f"{name:<{_NAME_WIDTH}} {speed(row)} "
        if row.timing and calls:
            for call in calls:
                say_wrapped(start, *_comparison(row.timing, call))
                start = " " * len(start)
        else:
            say(start, f"{'':7} {row.timing.spread:6.1%}" if row.timing else "")
        if self._show_kernels and row.kernel:
            say("    ", (row.kernel, "dim"))  # unwrapped, so that it can be pasted after --kernels
        if remark := "; ".join(filter(None, [row.status, "not verified" * (row.disposition == "not_verified")])):
            say_wrapped("    ", (remark, "bold red" if row.is_wrong else "dim"))

    def print_summary(self) -> None:
        say()
        for operation, outcomes in self._outcomes.items():
            if _is_too_noisy(outcomes):
                say_wrapped((f"{operation}: the machine is too noisy for a ratio", "bold yellow"))
            elif len(outcomes) > 1:
                mean, worst = geometric_mean(each.ratio for each in outcomes), _worst_first(outcomes)[0]
                say_wrapped((f"{operation}: {mean:.3f}x the best peer, as a geometric mean of {len(outcomes)}", "bold"))
                say_wrapped("    ", f"The worst is {times(worst.ratio)}, at {worst.case}")
        self._settings.print()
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
