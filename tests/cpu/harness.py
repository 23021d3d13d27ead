"""Runs the CPU families directly, for any instruction set that this CPU has."""

import dataclasses

import numpy as np

from anygemm.kernels.cpu import families
from anygemm.kernels.cpu.isa import INSTRUCTION_SETS
from anygemm.kernels.family import Workspace
from anygemm.problem import dtypes
from anygemm.problem.expression import Expression
from anygemm.problem.problem import Matrix, Problem
from anygemm.runtimes.registry import runtime_for

RUNTIME = runtime_for("cpu")
USABLE = [name for name, isa in INSTRUCTION_SETS.items() if set(isa.features) <= set(RUNTIME.device.isa.features)]
# The best set of each vector width: those between differ only in their multiply-adds.
CODE_PATHS = list(
    {INSTRUCTION_SETS[name].features[:1] + (INSTRUCTION_SETS[name].vector_bytes,): name for name in USABLE}.values()
)


def device_for(isa):
    return dataclasses.replace(RUNTIME.device, architecture=isa)


def problem_of(arrays, accumulator, epilogue=None, **options):
    """`arrays` are A, B, the result and the epilogue's operands."""
    matrices = []
    for slot, array in enumerate(arrays):
        array = array[(None,) * (4 - array.ndim)]
        strides = tuple(stride * (size != 1) for size, stride in zip(array.shape, array.strides, strict=True))
        matrices.append(Matrix(slot, array.dtype, array.shape, strides))
    return Problem(
        *matrices[:3], accumulator, epilogue or Expression.plain(accumulator), tuple(matrices[3:]), **options
    )


def choices(problem, isa):
    """Each automatic family with each of its configurations."""
    automatic = [family for family in families(device_for(isa)) if family.automatic and not family.refusal(problem)]
    return [(family, config) for family in automatic for config in family.configs(problem)]


def launch(family, config, problem, arrays):
    assert family.config_refusal(problem, config) is None
    for step in family.emit(problem, config, Workspace(len(arrays))):
        RUNTIME.load(step)([array.ctypes.data for array in arrays], (), None)


def apply_epilogue(expression, operands, dtype, isa):
    """To vectors of operands, with nothing to sum."""
    out = np.empty(operands[0].shape, dtype)
    arrays = [np.empty((1, 0), np.float32), np.empty((0, out.size), np.float32), out, *operands]
    problem = problem_of(arrays, dtypes.FLOAT32, expression)
    launch(*choices(problem, isa)[0], problem, arrays)
    return out
