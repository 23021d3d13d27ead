"""Runs a float product in place of NumPy's OpenBLAS, on that library's own threads while those are spinning."""

import functools
from typing import Any

import threadpoolctl

from anygemm.call.cache import plan_for
from anygemm.ops.matmul.operation import DEFAULT_MATMUL
from anygemm.runtimes.cpu.openblas import REPLACES_OPENBLAS
from anygemm.runtimes.cpu.threads import limit_threads


@functools.cache
def openblas() -> Any:
    """Returns threadpoolctl's controller for NumPy's OpenBLAS, or None if NumPy has another BLAS.

    The first call reads the process's list of libraries, so `readiness.py` makes it.
    """
    libraries = threadpoolctl.ThreadpoolController().select(internal_api="openblas").lib_controllers
    return next((each for each in libraries if "scipy.libs" not in each.filepath), None)


def multiply(a: Any, b: Any, out: Any) -> None:
    """As `anygemm.matmul`, on no more threads than OpenBLAS may use.

    After each of its products, OpenBLAS's threads poll for more work, or *spin*, and ours then run at a fraction of
    their speed. So this skips `call/fast_path.py`, whose launches always use ours.
    """
    plan, addresses = plan_for(DEFAULT_MATMUL, arrays := (a, b, out))
    assert plan
    REPLACES_OPENBLAS.set(True)  # each taken call runs in a context of its own
    with limit_threads(openblas().num_threads):
        plan.run(arrays, addresses, ())
