"""Lowers a call to steps. Each rule adds steps, and hands what is left of the problem to those after it."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.features import Feature
from anygemm.core.normalise import Product, copying, normalise
from anygemm.core.problem import Problem
from anygemm.core.slots import OUT_SLOT
from anygemm.core.views import View
from anygemm.frameworks.dlpack import host_array
from anygemm.generators.registry import eligible_families, host_kernels
from anygemm.ops.einsum import lowering as contracting
from anygemm.ops.quantised import lowering as decoding
from anygemm.ops.reduce import lowering as reducing
from anygemm.ops.search import lowering as searching
from anygemm.planning.alternatives import emit_quickest
from anygemm.planning.blocks import budget
from anygemm.planning.blocks.blocking import BudgetError
from anygemm.planning.blocks.epilogues import narrowed
from anygemm.planning.program import Program, repeated
from anygemm.planning.steps import Compute, Loop, Turn
from anygemm.runtimes.runtime import Address
from anygemm.support import dtypes
from anygemm.support.fork_safety import preparing


def lower_call(program: Program, product: Product, views: Sequence[View | None]) -> None:
    device, problem = program.runtime.device, product.problem
    if problem is None:
        eligible_families(device, program.recipe.kernel)  # a wrong name is still an error
        return
    if program.runtime is not program.home and (wide := _lacking_type_of_sums(program, problem)) is not None:
        program.notes.append(f"on the CPU: the sums need {wide}, which {device} lacks")
        program.runtime, program.recipe = program.home, program.recipe._replace(kernel=None)
    if program.recipe.out_overlaps:
        _by_way_of_scratch(program, product.result, views)
    else:
        _whole(program, product)


def _lacking_type_of_sums(program: Program, problem: Problem) -> dtypes.DType | None:
    """For integers that the device takes: a type that their sums need, and that the device lacks."""
    lacking = program.runtime.device.lacking
    stored = [dtypes.native(matrix.dtype) for matrix in (problem.a, problem.b, problem.out)]
    if not all(map(dtypes.is_exact, stored[:2])) or any(dtypes.is_exact(each) and each in lacking for each in stored):
        return None
    needed = [problem.accumulator, *[problem.epilogue.dtype] * bool(program.recipe.reduce)]
    return next((dtype for dtype in needed if dtype in lacking), None)


def _by_way_of_scratch(program: Program, out: View, views: Sequence[View | None]) -> None:
    program.notes.append("out overlaps an input, so the result is copied to it at the end")
    scratch = View.dense(dtypes.native(out.dtype), out.shape)
    views, slots = list(views), list(range(len(views)))
    views[OUT_SLOT], slots[OUT_SLOT] = scratch, program.workspace.reserve(scratch.span[1])
    _whole(program, normalise(program.recipe, views, program.home.device.has_float64, slots))
    (recipe, a, b), source = copying(out), slots[OUT_SLOT]
    copy = normalise(recipe, (a, b, out, scratch), slots=(source, source, OUT_SLOT, source))
    assert copy.problem
    with repeated(program, copy.loops) as body:
        body.emit(copy.problem, body.home)


def _whole(program: Program, product: Product) -> None:
    if product.contraction:
        return contracting.lower(program, product.contraction, _lower)
    assert product.problem
    if (search := program.recipe.search) and product.indices:
        return searching.lower_nearest(program, product.problem, search, product.indices)
    if search and search.metric == "inner":
        return searching.lower_inner_products(program, product.problem, _lower)
    if search:
        return searching.lower_distances(program, product.problem, search)
    with repeated(program, product.loops) as body:
        _lower(body, product.problem)


def _lower(program: Program, problem: Problem) -> None:
    home, runtime, recipe = program.home, program.runtime, program.recipe
    if problem.b.coded and (readable := decoding.readable(program, problem)) is not problem:
        _lower(program, readable)
    elif Feature.PANELS in problem.features and not _reads_panels(program, problem):
        _unpacked(program, problem)
    elif recipe.reduce:
        reducing.lower(program, problem, recipe.reduce)
    elif problem.is_gram and not _keeps_symmetry(program):
        _lower(program, replace(problem, is_gram=False))
    elif sliced := _sliced(program, problem):
        program.extend(sliced)
    elif home is runtime and (recipe.memory is None or (problem.b.encoding and home.device.kind == "cpu")):
        emit_quickest(program, problem)  # what reads panels on the CPU needs no budget
    elif home.device.kind != "cpu":
        budget.bound_workspace(program, problem)
    elif _lacks_only_epilogue_types(problem, runtime.device.lacking):
        _finished_on_host(program, problem)
    elif problem.groups and problem.batch_invariant:  # the number of rows must not decide between two routes
        _group_by_group(program, problem)
    else:
        try:
            budget.stream_blocks(program, problem)
        except BudgetError:
            if not problem.groups:
                raise
            _group_by_group(program, problem)


def _sliced(program: Program, problem: Problem) -> Program | None:
    if program.runtime.device.kind != "cuda":
        return None
    from anygemm.ops.wide import byte_planes  # its generators would delay a CPU's first product

    return byte_planes.if_quicker(program, problem)


def _reads_panels(program: Program, problem: Problem) -> bool:
    if program.runtime is not program.home:
        return False
    return any(not family.refusal(problem) for family in eligible_families(program.home.device, program.recipe.kernel))


def _keeps_symmetry(program: Program) -> bool:
    families = eligible_families(program.runtime.device, program.recipe.kernel)
    return any(Feature.SYMMETRY in family.features for family in families)


def _unpacked(program: Program, problem: Problem) -> None:
    program.notes.append("B was packed for the CPU's own kernels, so it is unpacked first")
    packed = problem.b.stacked()
    plain = program.workspace.room_for(packed, packed.dtype)
    program.steps.append(Compute(program.home, host_kernels().copying(packed, plain)))
    _lower(program, replace(problem, b=problem.b.read_from(plain)))


def _lacks_only_epilogue_types(problem: Problem, lacking: Sequence[dtypes.DType]) -> bool:
    nodes = narrowed(problem, lacking)[0].nodes
    return problem.accumulator not in lacking and any(node.dtype in lacking for node in nodes)


def _finished_on_host(program: Program, problem: Problem) -> None:
    program.notes.append("the epilogue runs on the CPU, as it needs a type that the device lacks")
    sums = program.workspace.matrix(problem.accumulator, problem.out.shape)
    _lower(program, rewrite.sums_only(problem, sums))
    program.emit(rewrite.resumed(rewrite.epilogue_only(problem), sums), program.home)


def _group_by_group(program: Program, problem: Problem) -> None:
    """One plain product for each group. The ends are on the host, so each call reads them, and plans for its rows."""
    a, b, out, groups, start_of_plan = problem.a, problem.b, problem.out, problem.groups, program.branch()
    assert groups

    @functools.lru_cache(maxsize=256)
    @preparing
    def planned(rows: int, has_b: bool) -> Program:
        part = rewrite.moving_window(problem, (1, 1, rows, problem.n, problem.k), hops=(0, 0, 1, 0, 0))
        _lower(body := start_of_plan.branch(), rewrite.first_group(part) if has_b else rewrite.epilogue_only(part))
        return body

    def turns(addresses: list[Address]) -> Iterator[Turn]:
        start, ends = 0, host_array(addresses[groups.ends.slot], View.of(groups.ends), None).ravel().tolist()
        for group, end in enumerate([*ends, problem.m]):
            if (end := min(end, problem.m)) > start:
                body = planned(end - start, group < groups.count)
                scratch = [program.home.allocate(size, None) for size in body.workspace.sizes]
                moved = addresses[: body.workspace.first_slot] + [memory.address for memory in scratch]
                moved[a.slot] += start * a.strides[2]
                moved[b.slot] += group * groups.stride
                moved[out.slot] += start * out.strides[2]
                yield [body], moved
                start = end

    program.choice = planned(problem.m, True).choice  # so any refusal comes before anything is written
    program.steps.append(Loop(f"planned anew for each of {groups.count} groups", [], turns))
