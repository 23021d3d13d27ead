"""Imports all that a product on the CPU may need, before any call is taken.

NumPy's and PyTorch's own products import nothing, so a program may run them where an import would fail: with no file
descriptor to spare, or after putting modules of its own ahead of the standard ones. Ours must work there too.
"""

import opt_einsum  # noqa: F401

from anygemm.call import precompile  # noqa: F401
from anygemm.generators.cpu.families import unplanned  # noqa: F401
from anygemm.generators.registry import auxiliary_kernels, families
from anygemm.ops import rules  # noqa: F401
from anygemm.ops.einsum import lowering  # noqa: F401
from anygemm.ops.search import lowering as search_lowering  # noqa: F401
from anygemm.runtimes.cpu.llvm import entered, require_executable_memory
from anygemm.runtimes.cpu.native import call  # noqa: F401
from anygemm.runtimes.registry import runtime_for
from anygemm.takeover import blas


def prepare() -> None:
    """Loads the CPU's kernel families. Raises UnavailableError if this process cannot run generated code."""
    entered(require_executable_memory)
    device = runtime_for("cpu").device
    families(device)
    auxiliary_kernels(device)
    blas.openblas()
