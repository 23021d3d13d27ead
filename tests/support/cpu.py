"""Runs the CPU families directly, for any instruction set that this CPU has."""

import ctypes
import dataclasses
import mmap
import os
import re
import subprocess
import sys

import numpy as np

from anygemm.core.matrix import Matrix
from anygemm.core.problem import Problem
from anygemm.epilogue.expression import Expression
from anygemm.generators.cpu.families.catalogue import families
from anygemm.generators.cpu.isa import INSTRUCTION_SETS
from anygemm.generators.family import Workspace
from anygemm.runtimes.registry import runtime_for
from anygemm.support import dtypes

_C_LIBRARY = ctypes.CDLL(None) if os.name == "posix" else None
RUNTIME = runtime_for("cpu")
USABLE = [name for name, isa in INSTRUCTION_SETS.items() if set(isa.features) <= set(RUNTIME.device.isa.features)]
# The best set of each vector width: those between differ only in their multiply-adds.
CODE_PATHS = list({(isa.vector_bytes, isa.registers): isa.name for isa in map(INSTRUCTION_SETS.get, USABLE)}.values())


def device_for(isa, **limits):
    return dataclasses.replace(RUNTIME.device, architecture=isa, **limits)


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


def choices(problem, isa, **limits):
    """Each automatic family with each of its configurations."""
    every = families(device_for(isa, **limits))
    automatic = [family for family in every if family.automatic and not family.refusal(problem)]
    found = [(family, config) for family in automatic for config in family.configs(problem)]
    assert "cpu.blocked" in [family.name for family, _ in found]  # or a loop over them would check nothing
    return found


def launch(family, config, problem, arrays, threads=None):
    """`threads` is used however small the problem is and however few cores there are."""
    assert family.config_refusal(problem, config) is None
    for step in family.emit(problem, config, Workspace(len(arrays))):
        launcher, addresses = RUNTIME.load(step), [array.ctypes.data for array in arrays]
        if threads:
            launcher.pool.launch(
                launcher.link(launcher.pool.hire(threads)), np.array(addresses, np.uint64).tobytes(), b""
            )
        else:
            launcher(addresses, (), None)


def at_page_edge(values, order="C", at_start=False):
    """A copy, with each matrix in this order, that ends where a page begins on which any access is fatal.

    With `at_start`, it begins where such a page ends.
    """
    stored, page = values.mT if order == "F" else values, mmap.PAGESIZE
    size = -(-values.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for guard in (0, page + size) if os.name == "posix" else ():
        assert _C_LIBRARY.mprotect(ctypes.c_void_p(memory.ctypes.data + guard), page, 0) == 0
    copy = np.ndarray(stored.shape, values.dtype, memory, page if at_start else page + size - values.nbytes)
    copy[...] = stored
    return copy.mT if order == "F" else copy


def apply_epilogue(expression, operands, dtype, isa):
    """To vectors of operands, with nothing to sum."""
    out = np.empty(operands[0].shape, dtype)
    arrays = [np.empty((1, 0), np.float32), np.empty((0, out.size), np.float32), out, *operands]
    problem = problem_of(arrays, dtypes.FLOAT32, expression)
    launch(*choices(problem, isa)[0], problem, arrays)
    return out


def run_python(script, launcher=(), imports="import numpy as np, anygemm as ag", **environment):
    """What a new interpreter prints, after its `imports`. Raises RuntimeError with its errors if it fails."""
    inherited = {name: value for name, value in os.environ.items() if not re.match("OPENBLAS_|.*_NUM_THREADS", name)}
    command = [*launcher, sys.executable, "-c", f"{imports}\n{script}"]
    done = subprocess.run(command, env=inherited | environment, capture_output=True, text=True, timeout=300)
    if done.returncode:
        raise RuntimeError(f"exit status {done.returncode}: {done.stderr}")
    return done.stdout.strip()
