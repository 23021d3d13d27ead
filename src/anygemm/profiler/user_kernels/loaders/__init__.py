"""Each module of this package compiles one kind of user's file, with a function `load(kernel, runtime)`."""

from anygemm.profiler.user_kernels.kernel import UserKernel
from anygemm.profiler.user_kernels.loaders.interface import LoadedKernel
from anygemm.runtimes.runtime import Runtime


def load(kernel: UserKernel, runtime: Runtime) -> LoadedKernel:
    """Compiles a kernel. Only that language's driver is imported."""
    match kernel.language:
        case "cuda":
            from anygemm.profiler.user_kernels.loaders.cuda import load as compiled
        case "opencl":
            from anygemm.profiler.user_kernels.loaders.opencl import load as compiled
        case "webgpu":
            from anygemm.profiler.user_kernels.loaders.webgpu import load as compiled
        case "python":
            from anygemm.profiler.user_kernels.loaders.python import load as compiled
        case _:
            from anygemm.profiler.user_kernels.loaders.native import load as compiled
    return compiled(kernel, runtime)
