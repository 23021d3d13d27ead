"""Compiles a user's CUDA kernel with NVRTC, and launches it.

NVRTC compiles only device code, and has no host headers. So that a whole tutorial program compiles, its host code is
blanked, and the headers that such code includes are replaced by empty files.
"""

import functools
import re
import tempfile
from pathlib import Path

from cuda.pathfinder import find_nvidia_header_directory

from anygemm.generators.gpu import GpuLaunch, Pointer
from anygemm.profiler.cases import Case
from anygemm.profiler.user_kernels.kernel import UserKernel
from anygemm.profiler.user_kernels.loaders import interface
from anygemm.profiler.user_kernels.loaders.interface import Addresses, BoundKernel, LoadedKernel
from anygemm.profiler.user_kernels.signatures import MATRICES
from anygemm.runtimes.cuda.compiler import compile_named
from anygemm.runtimes.cuda.driver import call, cu
from anygemm.runtimes.cuda.launcher import CudaLauncher
from anygemm.runtimes.cuda.runtime import CudaRuntime
from anygemm.runtimes.runtime import Runtime
from anygemm.support import c_source
from anygemm.support.errors import UnsupportedError

_DYNAMIC_SHARED_BYTES = 48 << 10  # a kernel with `extern __shared__` gets this much shared memory in all
# The headers that hold device code. They come with the CUDA toolkit, or with the package nvidia-cuda-runtime.
_DEVICE_HEADER = re.compile(r"cuda/|cooperative_groups|mma\.h|cuda_(fp|bf|pipeline|awbarrier)|cuComplex")
_DEVICE_CODE = re.compile(
    r"__(global|device|constant|shared)__|\A\s*(#|(static\s+)?(const|constexpr)\b[^(]*=|static_assert|typedef|enum"
    r"|using(?!\s+(namespace\s+)?std\b)|namespace\s+\w+\s*=|(template\s*<[^{]*>\s*)?(struct|union|constexpr))"
)
# What the empty headers would have declared.
_PRELUDE = """
typedef signed char int8_t; typedef unsigned char uint8_t; typedef short int16_t; typedef unsigned short uint16_t;
typedef int int32_t; typedef unsigned uint32_t; typedef unsigned uint;
typedef long long int64_t; typedef unsigned long long uint64_t;
"""


def device_code(source: str) -> str:
    """Returns the source with its host functions and host variables blanked."""
    macros = re.findall(r"#\s*define\s+(\w+).*__(?:device|global)__", source)

    def is_for_device(code: str) -> bool:
        return bool(_DEVICE_CODE.search(code) or set(macros) & set(code.split()))

    pieces = c_source.top_level(source)
    return "".join(piece if is_for_device(c_source.bare(piece)) else c_source.blanked(piece) for piece in pieces)


def compiled(kernel: UserKernel, capability: int) -> tuple[bytes, str]:
    """Returns the kernel's machine code, and its mangled name. This needs no GPU."""
    name, headers = interface.instantiated(kernel), re.findall(r"#\s*include\s*[<\"]([\w./+-]+)", kernel.text)
    toolkit = find_nvidia_header_directory("cudart")
    with tempfile.TemporaryDirectory() as empty:
        for header in headers:
            is_found = _DEVICE_HEADER.match(header) or (kernel.path.parent / header).is_file()
            if not is_found and re.fullmatch(r"\w[\w+-]*(/\w[\w+-]*)*(\.\w+)?", header):
                Path(empty, header).parent.mkdir(parents=True, exist_ok=True)
                Path(empty, header).touch()
        folders = [str(kernel.path.parent), empty, *([toolkit, f"{toolkit}/cccl"] if toolkit else [])]
        try:
            return compile_named(_PRELUDE + device_code(kernel.source), name, capability, folders)
        except SyntaxError as error:
            hint = "\nCUDA's headers were not found: install nvidia-cuda-runtime, or set CUDA_HOME."
            raise interface.compile_error(kernel, f"{error}{hint * (not toolkit and 'open' in str(error))}") from None


def load(kernel: UserKernel, runtime: Runtime) -> LoadedKernel:
    assert isinstance(runtime, CudaRuntime) and kernel.signature
    function, parameters = (
        runtime.function_in(*compiled(kernel, runtime.device.capability)),
        kernel.signature.parameters,
    )
    with runtime.context:
        most_threads, static_bytes = (
            call(cu.cuFuncGetAttribute, getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"), function)
            for name in ("MAX_THREADS_PER_BLOCK", "SHARED_SIZE_BYTES")
        )
    is_dynamic = bool(re.search(r"\bextern\s+__shared__", c_source.bare(kernel.text)))

    def bind(case: Case, addresses: Addresses) -> BoundKernel:
        block, grid = kernel.launch_sizes(case)
        if block[0] * block[1] * block[2] > most_threads or max(grid[1:]) > runtime.device.max_grid[1]:
            raise UnsupportedError(
                f"it cannot run as {grid} blocks of {block}; a block may have {most_threads} threads"
            )
        launch = GpuLaunch(
            summary=kernel.name,
            source="",
            entry="",
            grid=grid,
            block=block,
            arguments=tuple(
                Pointer(MATRICES.index(each.role)) if each.role in MATRICES else interface.number_for(each, case)
                for each in parameters
            ),
            shared_memory=max(_DYNAMIC_SHARED_BYTES - static_bytes, 0) * is_dynamic,
        )
        with runtime.context:
            launcher = CudaLauncher(launch, function, runtime.device, runtime.context)
        return BoundKernel(functools.partial(launcher, [addresses[role] for role in MATRICES], (), runtime.stream))

    return bind
