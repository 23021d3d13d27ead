"""Chooses the cases on which `anygemm check` tries a kernel, and draws conclusions from the outcomes.

A kernel's tile sizes are unknown, so the survey first finds a cube that the kernel gets right. It then varies each of
M, N and K alone, and all three together, through sizes at and around the likely edges of tiles.
"""

import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from anygemm.profiler.cases import Case
from anygemm.profiler.user_kernels.kernel import GPU_LANGUAGES, UserKernel
from anygemm.profiler.user_kernels.trial import LAYOUT, Symptom, Trial
from anygemm.profiler.user_kernels.worker import KernelFailure, KernelWorker
from anygemm.support import dtypes

_TILES = (2, 4, 8, 16, 32, 64, 128, 256)
_LARGEST_TILE = 512
_ROUND_SIZES = (24, 48, 96, 192, 384)  # multiples of a tile that are no power of two
_LONG = 4096  # a long side reaches past this, and so past the blocks that a kernel fits to a cache
_RAGGED = (37, 70, 133)
_MOST_CRASHES = 6  # each costs a new process
_MOST_CONDITIONS = 3


class Finding(NamedTuple):
    text: str
    cases: int  # the number of cases that showed it, in these words or with other figures
    example: Case  # the smallest case that showed it in these words


class _Condition(NamedTuple):
    subject: str
    predicate: str
    holds: Callable[[Case], bool]


@dataclass
class Survey:
    kernel: UserKernel
    trials: list[Trial] = field(default_factory=list)
    is_cut_short: bool = False  # whether crashes, a time limit or a wrong layout left cases untried

    def run(self, worker: KernelWorker, cases: Iterable[Case]) -> Iterator[Trial]:
        """Tries each new case, and yields its trial. Raises ValueError if the kernel cannot be run at all."""
        for case in cases:
            if all(case != trial.case for trial in self.trials):
                self.trials.append(self._attempt(worker, case))
                yield self.trials[-1]
            if self.is_cut_short:
                return

    def _attempt(self, worker: KernelWorker, case: Case) -> Trial:
        try:
            return worker.trial(self.kernel, case)
        except KernelFailure as failure:
            crashes = sum(trial.error is None for trial in self.trials) + 1
            is_cheap = self.kernel.language == "python" and str(failure).startswith(self.kernel.path.name)
            self.is_cut_short = failure.is_timeout or (crashes >= _MOST_CRASHES and not is_cheap)
            return Trial(case, [Symptom("failure", str(failure))])

    def edge_cases(self, like: Case) -> Iterator[Case]:
        """Yields cases with the types, layouts and factors of `like`. Each must be tried before the next is drawn.

        Rounder sizes come first, so that they have been tried if the ragged ones crash.
        """
        own_tiles = sorted({size for size in self._own_numbers(like) if 2 <= size <= _LARGEST_TILE})
        base = 64
        for side in (64, 128, 256, *[size for size in [math.lcm(*own_tiles)] if 2 <= size <= _LARGEST_TILE]):
            yield (cube := _sized(like, side, side, side))
            faults = next(trial.faults for trial in self.trials if trial.case == cube)
            if any(fault.kind == LAYOUT for fault in faults):  # every other case would fail too, in confusing ways
                self.is_cut_short = True
                return
            if not faults:
                base = side
                break
        cube, takes_any_shape = _sized(like, base, base, base), not self.kernel.takes_only_squares
        changes = self._other_arguments(like)
        yield from (change(cube) for change in changes)
        long = base * (_LONG // base + 1)
        larger = [(long, base, base), (base, long, base), (base, base, long)] if takes_any_shape else []
        yield from (_sized(like, *sizes) for sizes in larger)
        for sizes in larger or [(3 * base,) * 3]:
            yield _with_all(changes, _sized(like, *sizes))
        edges = {tile + step for tile in (*_TILES, *own_tiles) for step in (-1, 0, 1)}
        edges |= {*_ROUND_SIZES, *(2 * tile for tile in own_tiles)}
        for size in sorted(edges, key=lambda size: (-(size & -size), size)):
            yield _sized(like, size, size, size)
            if takes_any_shape:
                yield from (_sized(like, *(size if axis == at else base for axis in range(3))) for at in range(3))
        for sizes in itertools.permutations(_RAGGED, 3) if takes_any_shape else [(_RAGGED[-1],) * 3]:
            yield (ragged := _sized(like, *sizes))
            yield _with_all(changes, ragged)

    def _own_numbers(self, like: Case) -> list[int]:
        """Returns the numbers that may be the kernel's tile sizes: its constants, and the sides of its block."""
        is_gpu = self.kernel.language in GPU_LANGUAGES
        return [*list(self.kernel.constants.values())[:8], *(self.kernel.launch_sizes(like)[0] if is_gpu else ())]

    def _other_arguments(self, like: Case) -> list[Callable[[Case], Case]]:
        """Returns a function for each factor and leading dimension that the kernel takes, to change it in a case."""
        is_exact = dtypes.is_exact(like.c.dtype)
        changes: dict[str, Callable[[Case], Case]] = {
            "alpha": functools.partial(replace, alpha=3 if is_exact else -1.5),
            "beta": functools.partial(replace, beta=2 if is_exact else 0.5),
        }
        if self.kernel.language != "python":  # a Python function is not expected to take a strided array
            changes |= {f"ld{name}": functools.partial(_padded, name) for name in "abc"}
        return [change for role, change in changes.items() if self.kernel.takes(role)]

    @property
    def wrong(self) -> list[Trial]:
        """The trials that went wrong, the smallest first."""
        return sorted((trial for trial in self.trials if trial.faults), key=lambda trial: trial.case.flops)

    @property
    def illustration(self) -> Trial | None:
        """The smallest trial whose map shows something: right places beside wrong ones, in a few rows and columns."""

        def dullness(trial: Trial) -> tuple[bool, bool]:
            return "." not in "".join(trial.picture[1:]), min(trial.case.m, trial.case.n) < 4

        return min((trial for trial in self.wrong if trial.picture), key=dullness, default=None)

    def findings(self, are_faults: bool) -> list[Finding]:
        """Returns each kind of fault, or of remark, in its most usual words. The commonest kind comes first."""
        kinds = defaultdict[str, list[tuple[str, Case]]](list)
        for trial in sorted(self.trials, key=lambda trial: trial.case.flops):
            for symptom in trial.faults if are_faults else trial.remarks:
                kinds[symptom.kind].append((symptom.text, trial.case))
        findings = []
        for seen in kinds.values():
            # Words about the whole result say least, and come from sizes that are smaller than a tile.
            counts = Counter(text for text, _ in seen)
            text = max(counts, key=lambda text: (not text.startswith("the whole"), counts[text]))
            findings.append(Finding(text, len(seen), next(case for each, case in seen if each == text)))
        return sorted(findings, key=lambda finding: -finding.cases)

    @property
    def rule(self) -> str | None:
        """A few conditions that hold for every right case and that every wrong one breaks, if there are such."""
        right = [trial.case for trial in self.trials if not trial.faults]
        unexplained, chosen = [trial.case for trial in self.wrong], list[_Condition]()
        conditions = (
            [each for each in _conditions(right, unexplained) if all(map(each.holds, right))] if len(right) > 2 else []
        )
        while unexplained and conditions and len(chosen) < _MOST_CONDITIONS:
            chosen.append(best := min(conditions, key=lambda each: sum(map(each.holds, unexplained))))
            unexplained = list(filter(best.holds, unexplained))
        if unexplained or not chosen:
            return None
        subjects = defaultdict[str, list[str]](list)
        for condition in sorted(chosen, key=lambda each: "MNK".find(each.subject)):
            subjects[condition.predicate].append(condition.subject)
        return "right only when " + " and ".join(_clause(names, predicate) for predicate, names in subjects.items())


def _sized(like: Case, m: int, n: int, k: int) -> Case:
    return replace(like, m=m, n=n, k=k)


def _padded(name: str, case: Case) -> Case:
    """Returns the case with a gap after each row, or column, of one matrix."""
    operand, (rows, columns) = getattr(case, name), case.arrays["out" if name == "c" else name].shape
    return replace(case, **{name: operand._replace(ld=(columns if operand.layout == "row" else rows) + 16)})


def _with_all(changes: Iterable[Callable[[Case], Case]], case: Case) -> Case:
    return functools.reduce(lambda changed, change: change(changed), changes, case)


def _conditions(right: list[Case], wrong: list[Case]) -> Iterator[_Condition]:
    """Yields the conditions that might set the right cases apart. Of two that explain as much, the earlier is told."""

    def about(name: str, predicate: str, test: Callable[[int], bool]) -> _Condition:
        return _Condition(name, predicate, lambda case: test(getattr(case, name.lower())))

    def equal(first: str, second: str) -> _Condition:
        sizes = operator.attrgetter(first.lower(), second.lower())
        return _Condition(first, f"is equal to {second}", lambda case: operator.eq(*sizes(case)))

    sizes = {name: [getattr(case, name.lower()) for case in right] for name in "MNK"}
    for name, seen in sizes.items():
        if len(set(seen)) > 1 and (tile := math.gcd(*seen)) > 1:
            yield about(name, f"is a multiple of {tile}", functools.partial(_divides, tile))
    for first, second in itertools.combinations("MNK", 2):
        yield equal(first, second)
    for name, seen in sizes.items():
        tried = [getattr(case, name.lower()) for case in wrong]
        if above := min((size for size in tried if size > max(seen)), default=None):
            yield about(name, f"is less than {above}", functools.partial(operator.gt, above))
        if below := max((size for size in tried if size < min(seen)), default=None):
            yield about(name, f"is more than {below}", functools.partial(operator.lt, below))
    yield _Condition("`alpha`", "is 1", lambda case: case.alpha == 1)
    yield _Condition("`beta`", "is 0", lambda case: case.beta == 0)
    yield _Condition("`lda`", "leaves no gap between lines", lambda case: not case.a.ld)
    yield _Condition("`ldb`", "leaves no gap between lines", lambda case: not case.b.ld)
    yield _Condition("`ldc`", "leaves no gap between lines", lambda case: not case.c.ld)


def _divides(divisor: int, size: int) -> bool:
    return size % divisor == 0


def _clause(subjects: list[str], predicate: str) -> str:
    if len(subjects) == 1:
        return f"{subjects[0]} {predicate}"
    plural = predicate.replace("is a multiple", "are multiples").replace("is ", "are ").replace("leaves", "leave")
    return f"{', '.join(subjects[:-1])} and {subjects[-1]} {plural}"
