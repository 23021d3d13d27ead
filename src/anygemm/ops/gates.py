"""The rule for a gate that no kernel applies, which grouped and fused products share."""

from dataclasses import replace

from anygemm.core import rewrite
from anygemm.core.problem import Problem
from anygemm.generators.registry import eligible_families
from anygemm.planning.program import Program
from anygemm.planning.rules import Rule


def is_taken_whole(program: Program, problem: Problem) -> bool:
    """Whether a kernel takes the problem as it stands, and no later rule will have to change it or cut it."""
    coded = problem.b.coded
    if program.is_remote or program.options.memory or (coded and (coded.is_sideways or coded.is_reordered)):
        return False
    return not all(family.refusal(problem) for family in eligible_families(program.home.device, program.options.kernel))


def _has_unfused_gate(program: Program, problem: Problem) -> bool:
    unpicked = replace(problem, a=replace(problem.a, picks=None))
    return bool(problem.out.gate) and not is_taken_whole(program, unpicked)


def _gate_afterwards(program: Program, problem: Problem) -> None:
    """Stores the product in scratch, unrounded, and adds a launch that applies the gate."""
    gate, target = problem.out.gate, problem.out.gated
    assert gate
    both = program.workspace.matrix(problem.epilogue.dtype, problem.out.shape, pitch=16)
    program.lower(replace(problem, out=both))
    step, size = 1 + gate.is_interleaved, both.dtype.itemsize
    gates = replace(both, strides=(*both.strides[:3], step * size)).window((0, 0, 0, 0), target.shape)
    ups = gates.shifted(size * (1 if gate.is_interleaved else target.shape[3]))
    program.emit_auxiliary(rewrite.mapped(gate.value, target, gates, ups), on=program.home)


GATE_AFTERWARDS = Rule("gate afterwards", _has_unfused_gate, _gate_afterwards)
