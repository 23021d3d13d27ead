"""CUDA C++ to machine code, with NVRTC."""

import functools
import io

from cuda.bindings import nvrtc
from cuda.core import Program, ProgramOptions

from anygemm.errors import UnavailableError
from anygemm.runtimes.cache import cached_binary

_STANDARD = "c++20"


@functools.cache
def _nvrtc_facts() -> tuple[str, list[int]]:
    """Its version, and the compute capabilities that it builds for."""
    try:
        return ".".join(map(str, nvrtc.nvrtcVersion()[1:])), list(nvrtc.nvrtcGetSupportedArchs()[1])
    except RuntimeError as error:
        raise UnavailableError("NVRTC was not found: install the extra, anygemm[cuda]") from error


def _target(capability: int) -> str:
    version, known = _nvrtc_facts()
    if capability < min(known):
        raise UnavailableError(
            f"NVRTC {version} cannot build for compute capability {capability / 10}: a GPU below 7.5 needs CUDA 12's. "
            "Install nvidia-cuda-nvrtc-cu12 and 'cuda-bindings<13' in place of CUDA 13's"
        )
    if capability not in known:  # newer than this NVRTC: the driver finishes the job from PTX
        return f"compute_{max(each for each in known if each < capability)}"
    return "sm_90a" if capability == 90 else f"sm_{capability}"


def _compile(source: str, target: str, log: io.StringIO | None = None) -> bytes:
    verbose = {"ptxas_options": "-v", "no_cache": True} if log else {}
    program = Program(source, "c++", ProgramOptions(name="anygemm.cu", arch=target, std=_STANDARD, **verbose))
    return bytes(program.compile("cubin" if target.startswith("sm_") else "ptx", logs=log).code)


def compile_cubin(source: str, capability: int) -> bytes:
    target = _target(capability)
    return cached_binary((source, "nvrtc", _nvrtc_facts()[0], target, _STANDARD), lambda: _compile(source, target))


def resource_report(source: str, capability: int) -> str:
    """What ptxas says of registers, shared memory and spills, with the compiler's warnings."""
    log = io.StringIO()
    _compile(source, _target(capability), log)
    return log.getvalue()
