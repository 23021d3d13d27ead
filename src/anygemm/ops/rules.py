"""The rules that lower one problem to steps. Read the list at the end from top to bottom.

The first rules change the problem into one that some kernel can take, and hand it on. Each of the later ones finishes
it in a way that suits where its arrays are and how much memory it may use.
"""

from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.features import Feature
from anygemm.core.problem import Problem
from anygemm.generators.registry import eligible_families, host_kernels
from anygemm.ops import alternatives
from anygemm.ops.quantised.lowering import make_readable
from anygemm.ops.wide import modular, narrowing
from anygemm.planning.blocks import budget
from anygemm.planning.blocks.epilogues import narrowed
from anygemm.planning.program import Program
from anygemm.planning.rules import Rule, always


def _has_unreadable_panels(program: Program, problem: Problem) -> bool:
    """Whether B was packed for the CPU, and no kernel that may run the product can read it in that form."""
    if Feature.PANELS not in problem.features:
        return False
    if program.is_remote:
        return True
    return all(family.refusal(problem) for family in eligible_families(program.home.device, program.options.kernel))


def _unpack(program: Program, problem: Problem) -> Problem:
    program.notes.append("B was packed for the CPU's own kernels, so it is unpacked first")
    packed = problem.b.stacked()
    plain = program.workspace.room_for(packed, packed.dtype)
    program.launch(host_kernels().copying(packed, plain), on=program.home)
    return replace(problem, b=problem.b.read_from(plain))


def _has_unusable_symmetry(program: Program, problem: Problem) -> bool:
    """Whether B is A transposed, and no eligible kernel can exploit that."""
    if not problem.is_gram:
        return False
    families = eligible_families(program.runtime.device, program.options.kernel)
    return not any(Feature.SYMMETRY in family.features for family in families)


def _try_byte_planes(program: Program, problem: Problem) -> Problem | None:
    """Lowers the problem to int8 products if they should be quicker. Otherwise returns it for the later rules."""
    from anygemm.ops.wide import byte_planes  # it imports CUDA's generators, which would delay a CPU's first product

    if not (branch := byte_planes.if_quicker(program, problem)):
        return problem
    program.extend(branch)
    return None


def _needs_no_blocks(program: Program, problem: Problem) -> bool:
    """Whether the product can run whole: its arrays are on the device that multiplies, and no budget limits it.

    A CPU kernel reads a packed or quantised B in place and takes no workspace, so a budget does not limit that product.
    """
    is_read_in_place = bool(problem.b.encoding) and program.home.device.is_host
    return not program.is_remote and (program.options.memory is None or is_read_in_place)


def _lacks_only_epilogue_types(program: Program, problem: Problem) -> bool:
    """Whether the device can compute the sums, but lacks a type that the epilogue needs."""
    lacking = program.runtime.device.lacking
    nodes = narrowed(problem, lacking)[0].nodes
    return problem.accumulator not in lacking and any(node.dtype in lacking for node in nodes)


def _finish_on_host(program: Program, problem: Problem) -> None:
    program.notes.append("the epilogue runs on the CPU, as it needs a type that the device lacks")
    sums = program.workspace.matrix(problem.accumulator, problem.out.shape)
    program.lower(rewrite.sums_only(problem, sums))
    program.emit_auxiliary(rewrite.resumed(rewrite.epilogue_only(problem), sums), on=program.home)


def stream_blocks(program: Program, problem: Problem) -> None:
    """Multiplies host arrays in blocks that fit the budget. Raises BudgetError if no block does."""
    budget.stream_blocks(program, problem, lambda body, block, *_: narrowing.emit(body, block, body.choose(block)))


# The encoding rules make B readable. An operation that finishes its problems in its own way still starts with them.
ENCODING_RULES: tuple[Rule[Problem], ...] = (
    Rule("decode B", lambda _, problem: problem.b.coded, make_readable),
    Rule("unpack B", _has_unreadable_panels, _unpack),
)

RULES: tuple[Rule[Problem], ...] = (
    *ENCODING_RULES,
    Rule("modulus", lambda _, problem: problem.algebra.modulus, modular.lower),
    Rule("forget symmetry", _has_unusable_symmetry, lambda _, problem: replace(problem, is_gram=False)),
    Rule("byte planes", lambda program, _: program.runtime.device.has_quick_int8, _try_byte_planes),
    Rule("whole product", _needs_no_blocks, alternatives.emit_quickest),
    Rule("bounded workspace", lambda program, _: not program.home.device.is_host, budget.bound_workspace),
    Rule("epilogue on the CPU", _lacks_only_epilogue_types, _finish_on_host),
    Rule("streamed blocks", always, stream_blocks),
)
