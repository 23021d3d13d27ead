"""The rules that apply to a whole call, whatever its operation. The last hands it to the operation's own lowering."""

from dataclasses import replace
from typing import NamedTuple

from anygemm.call.operation import Operation
from anygemm.core.normalise import CallArrays, Product, factors_of_copy, normalise_matmul
from anygemm.core.options import Options
from anygemm.core.slots import OUT_SLOT
from anygemm.core.views import View
from anygemm.epilogue.formula import COPY
from anygemm.generators.registry import eligible_families
from anygemm.planning.blocks.epilogues import narrowed
from anygemm.planning.program import Program
from anygemm.planning.rules import Rule, always
from anygemm.support import dtypes
from anygemm.support.dtypes import DType


class NormalisedCall(NamedTuple):
    operation: Operation
    arrays: CallArrays
    product: Product
    out_overlaps: bool  # whether the call's addresses have shown that `out` overlaps an input


def _is_empty(program: Program, call: NormalisedCall) -> bool:
    return call.product.problem is None


def _check_kernel_name(program: Program, call: NormalisedCall) -> None:
    """Nothing runs for an empty result, but a kernel's name that is wrong is still an error."""
    eligible_families(program.runtime.device, program.options.kernel)


def _missing_sum_type(program: Program, call: NormalisedCall) -> DType | None:
    """A type that the sums of host arrays need and the device lacks. A call that names such a type is refused later."""
    problem, lacking = call.product.problem, program.runtime.device.lacking
    assert problem
    if not (program.is_remote and lacking):
        return None
    a, b = (dtypes.native(matrix.dtype) for matrix in (problem.a, problem.b))
    if dtypes.is_exact(a) and dtypes.is_exact(b):
        named = [dtype for dtype in (a, b, problem.epilogue.dtype) if dtypes.is_exact(dtype)]
    else:
        named = [problem.accumulator]
    if any(dtype in lacking for dtype in named):
        return None
    needed = call.operation.sum_types(replace(problem, epilogue=narrowed(problem, lacking)[0]))
    return next((dtype for dtype in needed if dtype in lacking), None)


def _move_to_host(program: Program, call: NormalisedCall) -> NormalisedCall:
    missing, device = _missing_sum_type(program, call), program.runtime.device
    program.notes.append(f"on the CPU: the sums need {missing}, which {device} lacks")
    program.runtime, program.options = program.home, program.options._replace(kernel=None)
    return call


def _by_way_of_scratch(program: Program, call: NormalisedCall) -> None:
    program.notes.append("out overlaps an input, so the result is copied to it at the end")
    out = call.product.result
    scratch = View.dense(dtypes.native(out.dtype), out.shape)
    views, slots = list(call.arrays.views), list(range(len(call.arrays.views)))
    views[OUT_SLOT], slots[OUT_SLOT] = scratch, (source := program.workspace.reserve(scratch.span[1]))
    call.operation.lower(
        program, call.operation.normalise(program.options, call.arrays._replace(views=views, slots=slots))
    )

    arrays = CallArrays((*factors_of_copy(out), out, scratch), slots=(source, source, OUT_SLOT, source))
    copy = normalise_matmul(COPY, Options(dtype=scratch.dtype), arrays)
    assert copy.problem
    with program.repeated(copy.loops) as body:
        body.emit_auxiliary(copy.problem, on=body.home)


CALL_RULES: tuple[Rule[NormalisedCall], ...] = (
    Rule("empty result", _is_empty, _check_kernel_name),
    Rule("sums on the CPU", lambda program, call: _missing_sum_type(program, call) is not None, _move_to_host),
    Rule("overlapping out", lambda _, call: call.out_overlaps, _by_way_of_scratch),
    Rule("the operation", always, lambda program, call: call.operation.lower(program, call.product)),
)
