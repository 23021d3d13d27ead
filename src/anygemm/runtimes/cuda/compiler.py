"""This module compiles CUDA C++ to machine code with NVRTC, and keeps the results in the cache on disk."""

import functools
import io
import threading

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions

from anygemm.runtimes.cache import cached_binary, is_cached
from anygemm.runtimes.cuda.driver import cu
from anygemm.support.errors import UnavailableError
from anygemm.support.extras import how_to_install

_STANDARD = "c++20"
_FOR_CUDA_12 = f"uninstall nvidia-cuda-nvrtc and {how_to_install('cuda12')}"

_compiling: dict[int, threading.Lock] = {}  # a lock for each source, keyed by the source's hash


@functools.cache
def _nvrtc_facts() -> tuple[str, list[int]]:
    """Returns NVRTC's version, and the compute capabilities that it builds for."""
    try:
        return ".".join(map(str, nvrtc.nvrtcVersion()[1:])), list(nvrtc.nvrtcGetSupportedArchs()[1])
    except RuntimeError as error:
        extra = "cuda12" if _bindings_major() < 13 else "cuda"
        raise UnavailableError(f"NVRTC was not found; {how_to_install(extra)}") from error


def _bindings_major() -> int:
    return cu.CUDA_VERSION // 1000  # CUDA writes a version as 1000 * major + 10 * minor


def _installed_major() -> int:
    """Returns the major CUDA version of the installed packages: the bindings' or NVRTC's, whichever is later.

    The bindings load the newest NVRTC that they find, even one for a later CUDA than their own.
    """
    try:
        return max(_bindings_major(), int(_nvrtc_facts()[0].partition(".")[0]))
    except UnavailableError:
        return _bindings_major()


def check_driver(version: int) -> None:
    """Raises UnavailableError if a driver of this version is too old for the installed packages.

    A driver loads only code from a compiler of its own major release of CUDA, or of an older one.
    """
    major, minor = version // 1000, version % 1000 // 10
    if 0 < major < _installed_major():
        raise UnavailableError(
            f"the NVIDIA driver is for CUDA {major}.{minor}, but the packages are for CUDA {_installed_major()}: "
            + (f"update the driver, or {_FOR_CUDA_12}" if major == 12 else "update the driver")
        )


def _target(capability: int) -> str:
    """Returns NVRTC's name for the architecture to build for. Hopper's is sm_90a, which adds wgmma to sm_90."""
    version, known = _nvrtc_facts()
    if capability < min(known):
        raise UnavailableError(
            f"NVRTC {version} cannot build for compute capability {capability / 10}: a GPU below 7.5 needs CUDA 12's, "
            f"so {_FOR_CUDA_12}"
        )
    if capability not in known:  # the GPU is newer than this NVRTC, so build PTX for the driver to compile
        return f"compute_{max(each for each in known if each < capability)}"
    return "sm_90a" if capability == 90 else f"sm_{capability}"


def _compile(source: str, target: str, log: io.StringIO | None = None) -> bytes:
    verbose = {"ptxas_options": "-v", "no_cache": True} if log else {}
    program = Program(source, "c++", ProgramOptions(name="anygemm.cu", arch=target, std=_STANDARD, **verbose))
    return bytes(program.compile("cubin" if target.startswith("sm_") else "ptx", logs=log).code)


def compile_named(source: str, expression: str, capability: int, folders: list[str]) -> tuple[bytes, str]:
    """Compiles a kernel that C++ names by `expression`, with headers from `folders`. Returns it, and its mangled name.

    The source is taken to lie in the first folder. If it does not compile, a SyntaxError holds the compiler's log.
    """
    target = _target(capability)
    options = ProgramOptions(
        name=f"{folders[0]}/kernel.cu",
        arch=target,
        std=_STANDARD,
        include_path=folders,
        device_as_default_execution_space=True,
    )
    program = Program(source, "c++", options)
    try:
        built = program.compile("cubin" if target.startswith("sm_") else "ptx", name_expressions=(expression,))
    except Exception as error:  # cuda.core does not export the class of NVRTC's errors
        raise SyntaxError(str(error)) from None
    return bytes(built.code), built.symbol_mapping[expression].decode()


def _key(source: str, capability: int) -> tuple[str, ...]:
    return source, "nvrtc", _nvrtc_facts()[0], _target(capability), _STANDARD


def is_compiled(source: str, capability: int) -> bool:
    return is_cached(_key(source, capability))


def compile_cubin(source: str, capability: int) -> bytes:
    """Returns the compiled kernel: a cubin, or PTX for a GPU that this NVRTC does not know."""
    # If two threads ask for the same source, the second waits and then finds the binary on disk.
    with _compiling.setdefault(hash(source), threading.Lock()):
        return cached_binary(_key(source, capability), lambda: _compile(source, _target(capability)))


def resource_report(source: str, capability: int) -> str:
    """Returns ptxas's report of registers, shared memory and spills, with the compiler's warnings."""
    log = io.StringIO()
    _compile(source, _target(capability), log)
    return log.getvalue()
