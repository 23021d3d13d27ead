"""Compiles a user's CUDA kernel with NVRTC, and launches it.

NVRTC compiles only device code, and has no host headers. So that a whole tutorial program compiles, its host code is
blanked, and the headers that such code includes are replaced by empty files.
"""

import functools
import re
import tempfile
from collections.abc import Set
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
    r"|using(?!\s+(namespace\s+)?std\b|.*\bstd::(?!size_t|u?int))|namespace\s+\w+\s*=|(template\s*<[^{]*>\s*)?(struct|union|constexpr))"
)
# What the empty headers would have declared.
_PRELUDE = """
typedef signed char int8_t; typedef unsigned char uint8_t; typedef short int16_t; typedef unsigned short uint16_t;
typedef int int32_t; typedef unsigned uint32_t; typedef unsigned uint;
typedef long long int64_t; typedef unsigned long long uint64_t;
namespace std { using ::int8_t, ::uint8_t, ::int16_t, ::uint16_t, ::int32_t, ::uint32_t, ::int64_t, ::uint64_t; }
namespace std { using ::size_t; }
#define FLT_MAX 3.40282347e38f
#define INT_MAX 2147483647
"""
# The header of each type that a host header such as cublas_v2.h would have brought in.
_TYPE_HEADERS = {r"\b(__)?half2?\b(?=\s*[*>]|\s+\w)": "cuda_fp16.h", r"nv_bfloat16": "cuda_bf16.h"}
_BLOCK = re.compile(r"\s*(namespace[\s\w:]*|extern\s*)\{")  # whose contents are at the top level too


def device_code(source: str, macros: Set[str] = frozenset()) -> str:
    """Returns the source with its host functions and host variables blanked. `macros` stand for `__device__`."""
    macros = {*macros, *re.findall(r"#\s*define\s+(\w+).*__(?:device|global)__", source)}

    def kept(piece: str) -> str:
        code = c_source.bare(piece)
        if (block := _BLOCK.match(code)) and (end := code.rfind("}")) >= block.end():
            return piece[: block.end()] + device_code(piece[block.end() : end], macros) + piece[end:]
        return piece if _DEVICE_CODE.search(code) or macros & set(code.split()) else c_source.blanked(piece)

    return "".join(map(kept, c_source.top_level(source)))


def _replace_headers(text: str, beside: Path, folder: Path) -> None:
    """Fills `folder` with the headers that the text includes: the device code of the user's own, and else nothing."""
    for header in re.findall(r"#\s*include\s*[<\"](\w[\w+-]*(?:/\w[\w+-]*)*(?:\.\w+)?)[>\"]", text):
        own, stand_in = beside / header, folder / header
        if not stand_in.exists() and (own.is_file() or not _DEVICE_HEADER.match(header)):
            content = own.read_text("utf-8-sig", errors="replace") if own.is_file() else ""
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            stand_in.write_text(f'#line 1 "{header}"\n{device_code(content)}\n', "utf-8")
            _replace_headers(content, beside, folder)


def compiled(kernel: UserKernel, capability: int) -> tuple[bytes, str]:
    """Returns the kernel's machine code, and its mangled name. This needs no GPU."""
    name, toolkit = interface.instantiated(kernel), find_nvidia_header_directory("cudart")
    source = device_code(kernel.source) + interface.namespaces_opened(kernel)
    needed = [header for pattern, header in _TYPE_HEADERS.items() if re.search(pattern, c_source.bare(source))]
    source = "".join(f"#include <{header}>\n" for header in needed if toolkit) + _PRELUDE + source
    with tempfile.TemporaryDirectory() as headers:
        _replace_headers(kernel.text, kernel.path.parent, Path(headers))
        folders = [headers, str(kernel.path.parent), *([toolkit, f"{toolkit}/cccl"] if toolkit else [])]
        try:
            return compile_named(source, name, capability, folders)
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
