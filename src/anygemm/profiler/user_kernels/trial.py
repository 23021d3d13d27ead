"""Runs a user's kernel on one case, and describes what is wrong with the result in terms that lead to the bug.

Each matrix lies between two guard borders. Those of A and B hold NaN, so a stray read spoils the result. Those of C,
and C itself, hold ordinary numbers, so a stray write shows, and so does an element that is never written.
"""

import itertools
import math
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.core.views import View
from anygemm.profiler.cases import Case
from anygemm.profiler.check import Values, Verdict, check_product
from anygemm.profiler.data import Distribution
from anygemm.profiler.operands import require_memory
from anygemm.profiler.pools import POISON
from anygemm.profiler.user_kernels.kernel import GPU_LANGUAGES, UserKernel
from anygemm.profiler.user_kernels.loaders.interface import LoadedKernel
from anygemm.runtimes.runtime import Runtime, shifted
from anygemm.support import dtypes
from anygemm.support.sizes import ceil_div, round_up

Mask = NDArray[np.bool_]

RUNS = 3  # the runs whose bits are compared
LAYOUT = "layout"  # the kind of symptom that says that a matrix is taken in the other layout
_GUARD_LINES = 256  # a border holds this many rows, which is as far as a tile is likely to reach past an edge
_ORDINARY = 0x3C  # a number whose bytes all have this value is small, and not zero, in every type
_WHOLE_LIMIT = 2**33  # the most multiply-adds for which every element is checked
_EXPLAINED_LIMIT = 2**27  # the most multiply-adds for which a wrong result is compared with other products
_SMALL_ERROR = 0.02  # an error below this fraction of the largest element is taken for rounding
_MAP_ROWS, _MAP_COLUMNS = 16, 64


class Symptom(NamedTuple):
    kind: str  # the same for symptoms that differ only in their figures
    text: str


@dataclass
class Trial:
    case: Case
    faults: list[Symptom] = field(default_factory=list)  # empty if the kernel is right
    remarks: list[Symptom] = field(default_factory=list)  # what a user should know about a kernel that is right
    error: float | None = None  # as in `check.Verdict`
    detail: str = ""  # how many elements are wrong, and the first of them
    picture: list[str] = field(default_factory=list)  # a map of the wrong elements, if there are any


class _GuardedMatrix:
    def __init__(self, runtime: Runtime, view: View) -> None:
        self.runtime, self.view = runtime, view
        self.border = round_up(_GUARD_LINES * (max(view.strides) + _GUARD_LINES * view.dtype.itemsize), 4096)
        self._memory = runtime.allocate(2 * self.border + round_up(view.span[1], 4), runtime.stream)
        self.address = shifted(self._memory.address, self.border)

    def draw(self, distribution: Distribution, role: int, start: int) -> None:
        """Chooses the bytes that `reset` fills in. Random values begin at `start` in the distribution's pattern."""
        if distribution.is_periodic:
            pattern = np.roll(distribution.pattern(self.view.dtype, role), start)
            self.content = np.resize(pattern, self.view.span[1] // pattern.itemsize).view(np.uint8)
        else:
            self.content = distribution.memory(self.view, role)

    def reset(self, filling: int) -> None:
        self.before = np.full(2 * self.border + round_up(self.content.size, 4), filling, np.uint8)
        self.before[self.border :][: self.content.size] = self.content
        self.runtime.upload(self._memory.address, self.before, self.runtime.stream)

    def read(self) -> Values:
        """Returns the bytes of the matrix and of its borders."""
        after = np.empty_like(self.before)
        self.runtime.download(after, self._memory.address, self.runtime.stream)
        return after

    def values(self, memory: Values, is_flipped: bool = False) -> Values:
        """Views the matrix within these bytes, in its own layout or, if it is compact, in the other."""
        (rows, columns), size, strides = self.view.shape, self.view.dtype.itemsize, self.view.strides
        if is_flipped:
            strides = (size, rows * size) if strides == (columns * size, size) else (columns * size, size)
        return np.ndarray(self.view.shape, self.view.dtype, memory, self.border, strides)


class _Experiment:
    """A kernel with its matrices. It has run once on other values, which shows up one that keeps any from call to call.

    Each kernel and case has values of its own, since memory that is never set may hold an earlier trial's result.
    """

    def __init__(
        self, loaded: LoadedKernel, runtime: Runtime, case: Case, distribution: Distribution, kernel: UserKernel
    ) -> None:
        self.case, self.runtime, self.kernel = case, runtime, kernel
        self.a, self.b, self.c = matrices = [_GuardedMatrix(runtime, case.arrays[name]) for name in ("a", "b", "out")]
        self.bound = loaded(case, {"a": self.a.address, "b": self.b.address, "c": self.c.address})
        for is_rehearsal in (True, False):
            start = zlib.crc32(f"{kernel.name} {case} {is_rehearsal}".encode(errors="replace"))
            for role, matrix in enumerate(matrices):
                matrix.draw(Distribution(seed=distribution.seed) if matrix is self.c else distribution, role, start)
            if is_rehearsal:
                self.run()

    def run(self, poisoned: str = "AB") -> Values:
        """Runs the kernel afresh, and returns C's bytes with their borders. Unpoisoned borders hold zeros."""
        self.a.reset(POISON * ("A" in poisoned))
        self.b.reset(POISON * ("B" in poisoned))
        self.c.reset(_ORDINARY)
        result = self.bound.launch()
        self.runtime.synchronize()
        if self.bound.store:
            self.bound.store(result)
            self.runtime.synchronize()
        return self.c.read()

    def verdict(self, after: Values, flipped: str = "", terms: slice = slice(None), **changes: object) -> Verdict:
        """Judges a result as that of a similar case: with matrices `flipped`, only some `terms`, or other fields."""
        case = replace(self.case, **changes)  # type: ignore[arg-type]
        a, b = self.a.values(self.a.before, "A" in flipped), self.b.values(self.b.before, "B" in flipped)
        return check_product(
            self.c.values(after, "C" in flipped),
            a[:, terms],
            b[terms],
            precision=case.precision,
            epilogue=None if case.is_plain else case.epilogue,
            operands=[self.c.values(self.c.before, "C" in flipped)] * bool(case.beta),
            whole_limit=_WHOLE_LIMIT,
        )


@np.errstate(all="ignore")
def run_trial(
    loaded: LoadedKernel, runtime: Runtime, case: Case, distribution: Distribution, kernel: UserKernel
) -> Trial:
    require_memory(case, runtime)
    experiment, trial = _Experiment(loaded, runtime, case, distribution, kernel), Trial(case)
    results = [experiment.run() for _ in range(RUNS)]
    is_steady = all(np.array_equal(results[0], each) for each in results[1:])
    trial.faults += _stray_writes(experiment, results)
    after, verdict = results[0], experiment.verdict(results[0])
    # A kernel with no beta may follow the convention C += A @ B.
    if not verdict and not kernel.takes("beta") and (as_added := experiment.verdict(after, beta=1)):
        experiment.case, verdict = replace(case, beta=1), as_added
        trial.remarks.append(Symptom("adds", "adds to C, so a caller must first fill C with zeros"))
    later = [] if is_steady else [(each, experiment.verdict(each)) for each in results[1:]]
    after, verdict = min([(after, verdict), *later], key=lambda pair: pair[1].passed)
    trial.error, trial.detail = verdict.error, verdict.message
    if not is_steady and verdict:
        trial.remarks.append(Symptom("rounding", "differs from run to run, though only in its rounding"))
    elif not is_steady:
        trial.faults.append(Symptom("unsteady", "differs from run to run: look for a race, or a value that is not set"))
    if not verdict:
        _explain(trial, experiment, after, verdict, is_steady)
    return trial


def _stray_writes(experiment: _Experiment, results: list[Values]) -> Iterator[Symptom]:
    c, end = experiment.c, experiment.c.border + experiment.c.content.size
    for place, part in (("past the end of C", slice(end, None)), ("before the start of C", slice(c.border))):
        if any((after[part] != c.before[part]).any() for after in results):
            yield Symptom(place, f"writes {place}")
    if experiment.case.c.ld:
        expected = results[0].copy()
        c.values(expected)[...] = c.values(c.before)
        if (expected[c.border : end] != c.content).any():
            yield Symptom("gaps", "writes between the lines of C: is `ldc` ignored?")
    for name, matrix in (("A", experiment.a), ("B", experiment.b)):
        if (matrix.read() != matrix.before).any():
            yield Symptom(f"changes {name}", f"writes to {name}")


def _explain(trial: Trial, experiment: _Experiment, after: Values, verdict: Verdict, is_steady: bool) -> None:
    """Adds the likely cause of a wrong result to the trial, or else says where the wrong elements lie."""
    case, c = experiment.case, experiment.c
    assert verdict.right is not None
    if verdict.right.ndim < 2:  # only a sample was checked
        return trial.faults.append(Symptom("wrong", "some results are wrong"))
    wrong = ~verdict.right
    unwritten = wrong & (c.values(after) == c.values(c.before))
    trial.picture = _picture(wrong, unwritten)
    causes = []
    if case.m * case.n * case.k <= _EXPLAINED_LIMIT and not unwritten.all():
        causes = list(itertools.islice(_other_products(experiment, after), 1))
        if is_steady and not causes:
            clean, *spoilt = (c.values(experiment.run(poisoned)).tobytes() for poisoned in ("", "A", "B"))
            strays = [name for name, result in zip("AB", spoilt, strict=True) if result != clean]
            causes = [Symptom(f"reads {name}", f"reads outside {name}") for name in strays]
    trial.faults += causes
    if unwritten.any() and (not causes or causes[0].kind.startswith("reads")):
        trial.faults.append(Symptom("unwritten", f"{_region(unwritten)} never written"))
        if case.m != case.n and experiment.kernel.language in GPU_LANGUAGES and not experiment.kernel.grid:
            grid = experiment.kernel.launch_texts[1]
            trial.faults.append(Symptom("grid", f"the default --grid={grid} may not cover C: does x count rows?"))
    if not causes and (miscomputed := wrong & ~unwritten).any():
        if verdict.error < _SMALL_ERROR and not dtypes.is_exact(case.c.dtype) and miscomputed.mean() > 0.1:
            bits = round(-math.log2(verdict.error))
            trial.faults.append(Symptom("narrow", f"accurate only to about {bits} bits: is a sum or a factor rounded?"))
        else:
            trial.faults.append(Symptom("wrong", f"{_region(miscomputed)} wrong"))


def _other_products(experiment: _Experiment, after: Values) -> Iterator[Symptom]:
    """Yields a symptom for each slightly different product that the result is right for."""
    case = experiment.case
    if case.alpha != 1 and experiment.verdict(after, alpha=1):
        yield Symptom("alpha", "`alpha` is ignored")
    for beta in {0, 1} - {case.beta}:
        if experiment.verdict(after, beta=beta):
            yield Symptom("beta", f"`beta` is ignored: C is {'added to' if beta else 'overwritten'} whatever it is")
        if case.alpha != 1 and experiment.verdict(after, alpha=1, beta=beta):
            yield Symptom("factors", "`alpha` is ignored, and `beta` is ignored")
    yield from _other_layouts(experiment, after)
    if case.a.dtype == dtypes.FLOAT32 and experiment.verdict(after, precision="tf32"):
        yield Symptom("tf32", "accurate only to TF32; if that is meant, pass --precision=tf32")
    yield from _partial_sums(experiment, after)


def _other_layouts(experiment: _Experiment, after: Values) -> Iterator[Symptom]:
    case, kernel = experiment.case, experiment.kernel
    if case.a.ld or case.b.ld or case.c.ld:
        return
    if kernel.language == "python":  # whose arrays carry their layouts with them
        yield from [Symptom(LAYOUT, "the result is transposed")] if experiment.verdict(after, "C") else []
        return
    for flipped, beta in itertools.product(("C", "ABC", "A", "B", "AB", "AC", "BC"), {case.beta, case.beta or 1}):
        if experiment.verdict(after, flipped, beta=beta):
            options = " ".join(f"--{name}={getattr(case, name.lower()).transposed()}" for name in flipped)
            cause = "the result is transposed" if flipped == "C" else f"has the other layout for {', '.join(flipped)}"
            yield Symptom(LAYOUT, f"{cause}; if that is meant, pass {options}")


def _partial_sums(experiment: _Experiment, after: Values) -> Iterator[Symptom]:
    """Yields a symptom if the sums lack their last terms or their first. The first element suggests how many."""
    a, b, case = experiment.a, experiment.b, experiment.case
    terms = a.values(a.before)[0].astype(complex) * b.values(b.before)[:, 0].astype(complex)
    first, start = (complex(experiment.c.values(each)[0, 0]) for each in (after, experiment.c.before))
    for end, ordered in (("last", terms), ("first", terms[::-1])):
        sums = case.alpha * (np.cumsum(ordered) - ordered) + case.beta * start
        kept = int(np.argmin(np.abs(sums - first)))
        if experiment.verdict(after, terms=slice(kept) if end == "last" else slice(case.k - kept, None)):
            left_out = f"the {end} {_counted(case.k - kept, 'term')} left out of each sum"
            yield Symptom("terms", left_out) if kept else Symptom("zeros", "no term is added to any sum")


def _counted(count: int, noun: str) -> str:
    return f"{noun} is" if count == 1 else f"{count} {noun}s are"


def _region(marked: Mask) -> str:
    """Names the marked elements, as the subject and the verb of a sentence."""
    if marked.all():
        return "the whole result is"
    rows, columns = (np.asarray(marked.all(axis=axis)) for axis in (1, 0))
    if np.array_equal(marked, rows[:, None] | columns):
        parts = [_lines(lines, noun) for lines, noun in ((rows, "row"), (columns, "column")) if lines.any()]
        return parts[0] if len(parts) == 1 else " and ".join(part.rpartition(" ")[0] for part in parts) + " are"
    return f"{marked.sum()} of the {marked.size} elements {'is' if marked.sum() == 1 else 'are'}"


def _lines(marked: Mask, noun: str) -> str:
    count = int(marked.sum())
    if marked[-count:].all() or marked[:count].all():
        return f"the {'last' if marked[-1] else 'first'} {_counted(count, noun)}"
    indices = np.flatnonzero(marked)
    listed = ", ".join(map(str, indices[:4])) + " and others" * (count > 4)
    return f"{noun} {listed} is" if count == 1 else f"{noun}s {listed} are"


def _picture(wrong: Mask, unwritten: Mask) -> list[str]:
    """Draws the result, with a legend as its first line. A character stands for a block of elements."""
    height, width = ceil_div(wrong.shape[0], _MAP_ROWS), ceil_div(wrong.shape[1], _MAP_COLUMNS)
    marks = np.where(unwritten, 1, 2 * wrong).astype(np.uint8)
    for axis, step in enumerate((height, width)):
        marks = np.maximum.reduceat(marks, np.arange(0, marks.shape[axis], step), axis)
    scale = f"; each stands for {height} x {width} elements" * (height * width > 1)
    return [f". is right, x is wrong, - is never written{scale}", *("".join(".-x"[at] for at in row) for row in marks)]
