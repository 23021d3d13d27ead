"""Lowers a contraction by the route that the estimates say is quickest.

A *route* says which of A, B and the result go through compact copies, and how the axes of the product and of each copy
are arranged. The route with no copies reads the arrays where they lie. If the copies would be too large, the result is
cut into parts, and the route is repeated for each. `contraction.py` defines contractions and arrangements.
"""

import functools
import itertools
import math
from collections.abc import Set
from typing import NamedTuple

from anygemm.core.axes import OUT, BatchLoop, turn_count
from anygemm.core.problem import Problem
from anygemm.generators.family import Device, Workspace
from anygemm.ops.einsum.contraction import A, Arrangement, B, Contraction
from anygemm.planning.blocks.blocking import BudgetError
from anygemm.planning.choice import choose
from anygemm.planning.costs import LEAST_GAIN, overhead
from anygemm.planning.program import Program
from anygemm.support.errors import UnsupportedError
from anygemm.support.sizes import ceil_div

# Every set of matrices that a route may copy, starting with the empty set.
_COPIES = [set(chosen) for count in range(4) for chosen in itertools.combinations((A, B, OUT), count)]
_NAMES = {A: "a", B: "b", OUT: "the result"}
# On the CPU, the copies may take 1 / _HOST_SHARE of the bytes of A and B, or _LEAST_HOST_ROOM bytes if that is more.
_HOST_SHARE, _LEAST_HOST_ROOM = 16, 2 << 20
# An empirical factor for what a GPU's estimates leave out: the divisions that find the address of a scattered element.
_INDEXING = 1.1
_LAST_RESORT = 1e6  # the seconds charged for an arrangement that no kernel takes as it stands
_BLOCK = 64  # roughly the side, in elements, of the tile that a kernel reads or writes at once
_CACHE_LINE = 64  # bytes


class _Route(NamedTuple):
    seconds: float
    copied: Set[int]  # which of A, B and OUT go through a copy
    loops: tuple[BatchLoop, ...]  # these repeat the steps for each part of the result
    scratch: list[int]  # the bytes of each copy
    steps: list[tuple[Arrangement, bool]]  # in order, each with whether it is the product rather than a copy


def lower(program: Program, contraction: Contraction) -> None:
    """Adds the steps of the quickest route. The product may use whatever the copies leave of the memory budget."""
    route, options = _quickest_route(program, contraction), program.options
    if route.copied:
        program.notes.append(f"by way of a copy of {' and '.join(_NAMES[index] for index in sorted(route.copied))}")
    program.workspace.sizes += route.scratch
    if (left := _budget(program) - sum(route.scratch)) < math.inf:
        program.options = options._replace(memory=int(left))
    with program.repeated(route.loops) as body:
        for (problem, loops), is_product in route.steps:
            with body.repeated(loops) as step:
                if is_product:
                    step.notes.append(problem.summary + ", symmetric" * problem.is_gram)
                    step.lower(problem)
                else:
                    step.emit_auxiliary(problem, on=step.home)
    program.options = options


def _quickest_route(program: Program, contraction: Contraction) -> _Route:
    """Tries each set of copies, and an elementwise form if K is 1. Raises the last refusal if none of them can run."""
    if _is_plain(first := next(contraction.arrangements())):
        return _Route(0, set(), (), [], [(first, True)])
    forms = [(contraction, copied) for copied in (_COPIES if contraction.outline.k else _COPIES[:1])]
    if contraction.outline.k and not (contraction.summed or program.options.batch_invariant):
        forms.insert(0, (contraction.elementwise(), set()))
    best, refusal, home = None, None, program.home.device

    @functools.cache
    def compact_seconds() -> float:
        """The product's time if all three matrices are compact, which is taken as the best that copies can achieve."""
        _, compact, _ = contraction.by_way_of({A, B, OUT}, Workspace(program.workspace.next_slot).reserve)
        return _quickest_arrangement(program, compact, is_product=True)[0]

    def may_beat(copied: Set[int], seconds: float) -> bool:
        """Whether a route with these copies could at best beat `seconds`. This test spares most of the estimates."""
        copying = sum(2 * contraction.byte_count(index) / home.bandwidth + home.launch_seconds / 2 for index in copied)
        left = seconds / LEAST_GAIN - copying - overhead(home, 2 * len(copied), 0)
        return not copied or (left > 0 and left > compact_seconds())

    for form, copied in forms:
        try:
            if not best or may_beat(copied, best.seconds):
                best = _route(program, form, copied, best.seconds if best else math.inf) or best
        except (UnsupportedError, BudgetError) as error:
            refusal = error
    if not best:
        assert refusal
        raise refusal
    return best


def _is_plain(arrangement: Arrangement) -> bool:
    """Whether the arrangement is a product of ordinary matrices, on which no other route could improve."""
    problem, loops = arrangement
    return (
        problem.k > 1
        and not loops
        and all(matrix.layout in ("row", "col") for matrix in problem.matrices)
        and (problem.batch_count == 1 or min(problem.sizes[2:]) > 1)
    )


def _route(program: Program, whole: Contraction, copied: Set[int], to_beat: float) -> _Route | None:
    """Plans the route that copies these matrices. Returns None as soon as its time reaches `to_beat`."""
    home, workspace = program.home.device, Workspace(program.workspace.next_slot)
    part, loops = whole.cut(_pieces(program, whole, copied))
    before, product, after = part.by_way_of(copied, workspace.reserve) if copied else ([], part, [])
    if sum(workspace.sizes) >= _budget(program):
        raise BudgetError(int(_budget(program)), 2 * sum(workspace.sizes))
    turns, seconds, steps = turn_count(loops), overhead(home, 0, sum(workspace.sizes)), []
    for each in (*before, product, *after):
        each_seconds, arrangement = _quickest_arrangement(program, each, is_product=each is product)
        steps.append((arrangement, each is product))
        if (seconds := seconds + turns * each_seconds) >= to_beat:
            return None
    return _Route(seconds, copied, loops, workspace.sizes, steps)


def _quickest_arrangement(program: Program, contraction: Contraction, is_product: bool) -> tuple[float, Arrangement]:
    """Returns the seconds and the arrangement that are best for the product, or for one of the copies."""
    options, refusal = program.options, UnsupportedError("no kernel follows these axes")
    found: list[tuple[float, Arrangement]] = []
    device, kernel = (program.runtime.device, options.kernel) if is_product else (program.home.device, None)
    # A product that is streamed or has a budget may be cut into blocks, and a scattered problem cannot be cut. Batch
    # invariance rules out scattered problems too, because sizes must not decide the kernel.
    is_cut = is_product and (program.is_remote or options.memory or options.batch_invariant)
    for arrangement in contraction.arrangements():
        if is_cut and arrangement.problem.is_scattered:
            continue
        try:
            choice = choose(arrangement.problem, device, kernel)
            seconds = choice.estimate * (_INDEXING if not device.is_host and arrangement.problem.is_scattered else 1)
            seconds += _waste(arrangement.problem, device, choice.family.runs_along_batch)
        except UnsupportedError as error:
            refusal, seconds = error, _LAST_RESORT
            if device is program.home.device:  # on another device, the transfers or a later rule may yet find a way
                continue
        # Arrangements after the first move axes to the batch, which then reads one operand again and again. A CPU's
        # estimates are too hopeful about that, so such an arrangement must win by a margin.
        seconds = seconds * (LEAST_GAIN if found and device.is_host else 1) + overhead(device, 1, 0)
        later_turns = (turn_count(arrangement.loops) - 1) * max(seconds, device.launch_seconds)
        found.append((seconds + later_turns, arrangement))
        if found[-1][0] < overhead(device, 3, 0):  # under three launches' time, so more planning would not be repaid
            break
    if not found:
        raise refusal
    return min(found, key=lambda option: option[0])


def _budget(program: Program) -> float:
    """The bytes that may be used on the device that holds the arrays, which is where the copies are made."""
    return program.options.memory if program.options.memory and not program.is_remote else math.inf


def _waste(problem: Problem, device: Device, runs_along_batch: bool) -> float:
    """Estimates the seconds lost to memory transactions that are only partly used.

    A matrix wastes bandwidth if the tile that a kernel takes at once lies in pieces shorter than one transaction.
    """
    line, is_host = device.transaction_bytes, device.is_host
    products = _BLOCK if runs_along_batch else max(_BLOCK // (problem.m * problem.n), 1)
    block = (products if runs_along_batch else 1, products, _BLOCK, _BLOCK)
    # The result's waste counts for more, because a line that is only partly written has to be read first.
    weights = (1, 1, 2 if is_host else 3, *[1] * len(problem.operands))
    wasted = (matrix.byte_count * max(line / matrix.piece_bytes(block) - 1, 0) for matrix in problem.matrices)
    return sum(weight * count for weight, count in zip(weights, wasted, strict=True)) / device.bandwidth


def _pieces(program: Program, contraction: Contraction, copied: Set[int]) -> dict[int, int]:
    """Decides how to cut the result so that the copies fit in half of the budget, or in the CPU's own limit.

    Returns a part's length along each axis that is cut, keyed by the axis's position in `kept`. The axis that saves
    most is halved, again and again, until the copies fit or no halving helps.
    """
    room = _budget(program) / 2
    if program.home.device.is_host:
        room = min(room, max((contraction.byte_count(A) + contraction.byte_count(B)) // _HOST_SHARE, _LEAST_HOST_ROOM))
    lengths, kept = [axis.size for axis in contraction.kept], contraction.kept
    sizes = {index: float(contraction.byte_count(index)) for index in copied}

    def gain(position: int) -> tuple[float, int]:
        """Ranks an axis by the bytes of the copies that halving it shrinks, discounted if it splits cache lines."""
        strides = [abs(kept[position].strides[index]) for index in sizes]
        saved = sum(size for size, stride in zip(sizes.values(), strides, strict=True) if stride)
        reach = lengths[position] * min(filter(None, strides), default=0)
        return saved * min(reach / (2 * _CACHE_LINE), 1) * (lengths[position] > 1), reach

    while sum(sizes.values()) > room and (useful := [at for at in range(len(kept)) if gain(at)[0]]):
        position = max(useful, key=gain)
        shorter = ceil_div(lengths[position], 2)
        for index in sizes:
            sizes[index] *= shorter / lengths[position] if kept[position].strides[index] else 1
        lengths[position] = shorter
    return {position: length for position, length in enumerate(lengths) if length < kept[position].size}
