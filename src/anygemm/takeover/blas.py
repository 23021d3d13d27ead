"""Finds out about the BLAS that NumPy multiplies floats with."""

import contextlib
import functools
from typing import Any

import threadpoolctl

from anygemm.runtimes.cpu.threads import limit_threads


@functools.cache
def openblas() -> Any:
    """Returns threadpoolctl's controller for NumPy's OpenBLAS, or None if NumPy has another BLAS.

    The first call reads the process's list of libraries, so `readiness.py` makes it.
    """
    libraries = threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers
    return next((each for each in libraries if "scipy.libs" not in each.filepath), None)


def within_its_threads() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which our products use no more threads than OpenBLAS may."""
    return limit_threads(openblas().num_threads) if openblas() else contextlib.nullcontext()
