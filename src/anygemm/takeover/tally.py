"""Counts and times the intercepted calls, and formats the report that `print(run)` shows.

Calls with the same function, types, shapes and ruling share a `Heading`, whose `Account` holds their running totals. A
run's report is the difference between two `Reading`s of all the accounts.
"""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from anygemm.core.views import Shape

MOST_ACCOUNTS = 1024  # once there are this many, calls with new shapes share an account for "other shapes"
_MOST_SHOWN = 30  # the headings that get a row of their own in the table; one more row sums up the rest


class Ruling(NamedTuple):
    """Whether anygemm takes a call, and the reason that the report gives."""

    is_taken: bool
    reason: str


class Heading(NamedTuple):
    library: str
    function: str
    operands: tuple[tuple[object, Shape], ...]  # each operand's type and shape; empty for "other shapes"
    ruling: Ruling


@dataclass(slots=True)
class Account:
    calls: int = 0
    seconds: float = 0
    # A GPU's calls are only queued, so `seconds` is not used. This returns the device's seconds for one sampled call.
    sample: Callable[[], float] | None = None


class Count(NamedTuple):
    calls: int = 0
    seconds: float = 0


class _Thread(threading.local):
    is_inside = False  # whether this thread is in our code, whose own calls of a library are neither taken nor tallied
    own_calls = 0  # the number of such calls of NumPy, by which its hooks are tested


thread = _Thread()
accounts: dict[Heading, Account] = {}
decision_tables: list[dict[Any, Any]] = []  # the hooks' caches, whose entries hold accounts
# Makes the account for a new heading. In a worker process, `workers.py` replaces it by one that its parent can read.
new_account: Callable[[Heading], Account] = lambda _: Account()  # noqa: E731


def account_for(heading: Heading) -> Account:
    is_listed = heading in accounts or len(accounts) < MOST_ACCOUNTS
    heading = heading if is_listed else heading._replace(operands=())
    return accounts.get(heading) or accounts.setdefault(heading, new_account(heading))


def in_text(heading: Heading) -> Heading:
    """Returns the heading with its types as their names, which are the same in every process."""
    return heading._replace(
        operands=tuple((str(dtype).removeprefix("torch."), shape) for dtype, shape in heading.operands)
    )


class Reading(NamedTuple):
    """A copy of all the accounts at one moment, or the difference between two such copies."""

    counts: dict[Heading, Count]
    samples: dict[Heading, Callable[[], float]]

    @classmethod
    def of(cls, found: Iterable[tuple[Heading, Account]]) -> "Reading":
        """Adds up accounts, which may come from several processes."""
        reading = cls({}, {})
        for heading, account in found:
            heading = in_text(heading)
            calls, seconds = reading.counts.get(heading, Count())
            reading.counts[heading] = Count(calls + account.calls, seconds + account.seconds)
            if account.sample:
                reading.samples[heading] = account.sample
        return reading

    def since(self, start: "Reading") -> "Reading":
        pairs = ((heading, now, start.counts.get(heading, Count())) for heading, now in self.counts.items())
        counts = {heading: Count(now.calls - then.calls, now.seconds - then.seconds) for heading, now, then in pairs}
        return Reading({heading: count for heading, count in counts.items() if count.calls}, self.samples)

    def calls(self, is_taken: bool) -> int:
        return sum(count.calls for heading, count in self.counts.items() if heading.ruling.is_taken == is_taken)

    def table(self) -> str:
        """Returns the report: a line of totals, and then a row for each heading, with the most time first."""
        seconds = {
            heading: self.samples[heading]() * count.calls if heading in self.samples else count.seconds
            for heading, count in self.counts.items()
        }
        order = sorted(seconds, key=seconds.__getitem__, reverse=True)

        def totals(headings: Iterable[Heading]) -> tuple[str, str]:
            pairs = [(self.counts[heading].calls, seconds[heading]) for heading in headings]
            return f"{sum(calls for calls, _ in pairs):,}", f"{1e3 * sum(time for _, time in pairs):,.1f}"

        lines = [("calls", "ms", "run by", "product", "why")]
        for heading in order[:_MOST_SHOWN]:
            runner = "anygemm" if heading.ruling.is_taken else heading.library
            lines.append((*totals([heading]), runner, _spelled(heading), heading.ruling.reason))
        if rest := order[_MOST_SHOWN:]:
            lines.append((*totals(rest), "", f"{len(rest):,} more kinds", ""))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = ["  ".join(map("{:{}{}}".format, line, ">><<<", widths)).rstrip() for line in lines]
        ours, theirs = (totals(each for each in order if each.ruling.is_taken == side) for side in (True, False))
        summary = "anygemm took {} calls ({} ms) and left {} ({} ms)".format(*ours, *theirs)
        return "\n".join([summary, *(body if order else [])])


def _spelled(heading: Heading) -> str:
    operands = [f"{dtype}{list(shape)}" for dtype, shape in heading.operands]
    return f"{heading.library}.{heading.function} {' '.join(operands) or 'of other shapes'}"
