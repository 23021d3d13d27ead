"""Builds C and C++ with the user's own compiler, and calls shared libraries as `cblas_sgemm` is called."""

import ctypes
import functools
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from anygemm.profiler.cases import Case
from anygemm.profiler.user_kernels.kernel import UserKernel
from anygemm.profiler.user_kernels.loaders import interface
from anygemm.profiler.user_kernels.loaders.interface import Addresses, BoundKernel, LoadedKernel
from anygemm.profiler.user_kernels.signatures import MATRICES
from anygemm.runtimes.runtime import Runtime
from anygemm.support import dtypes
from anygemm.support.errors import UnavailableError

_ROW_MAJOR, _COLUMN_MAJOR, _NO_TRANSPOSE, _TRANSPOSE = 101, 102, 111, 112  # CBLAS's enums
# For each language: the variable that names its compiler, the default compiler, and the variable that holds its flags.
_COMPILERS = {"c": ("CC", "cc", "CFLAGS"), "c++": ("CXX", "c++", "CXXFLAGS")}
# This is added to the user's file. The compiler converts each argument to its parameter's type, and the kernel may be
# static, or a template, or have a mangled name.
_CALLER = """
#line 1 "the call of the kernel"
#ifdef __cplusplus
struct anygemm_pointer {{ void* value; template <class T> operator T*() const {{ return (T*)value; }} }};
#define ANYGEMM_POINTER(address) anygemm_pointer{{address}}
extern "C"
#else
#define ANYGEMM_POINTER(address) address
#endif
void anygemm_call(void** anygemm_matrices, double* anygemm_numbers) {{ {entry}({arguments}); }}
"""


def load(kernel: UserKernel, runtime: Runtime) -> LoadedKernel:
    if kernel.language == "library":
        return _cblas_function(kernel)
    assert kernel.signature
    call, roles = _built(kernel).anygemm_call, [parameter.role for parameter in kernel.signature.parameters]

    def bind(case: Case, addresses: Addresses) -> BoundKernel:
        numbers = interface.numbers_of(case)
        pointers = (ctypes.c_void_p * len(roles))(*(addresses.get(role) for role in roles))
        values = (ctypes.c_double * len(roles))(*(numbers.get(role, 0) for role in roles))
        return BoundKernel(functools.partial(call, pointers, values))

    return bind


def _built(kernel: UserKernel) -> ctypes.CDLL:
    assert kernel.signature
    arguments = ", ".join(
        f"ANYGEMM_POINTER(anygemm_matrices[{index}])" if parameter.role in MATRICES else f"anygemm_numbers[{index}]"
        for index, parameter in enumerate(kernel.signature.parameters)
    )
    caller = _CALLER.format(entry=interface.instantiated(kernel), arguments=arguments)
    source = kernel.source + interface.namespaces_opened(kernel) + caller
    variable, default, flags = _COMPILERS[kernel.language]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        library = Path(folder, "kernel.so")
        # -Bsymbolic keeps a function such as `sgemm` from being taken for that of a BLAS which is already loaded.
        command = [*shlex.split(os.environ.get(variable) or default), "-O3", "-march=native", "-shared", "-fPIC"]
        command += ["-fopenmp"] * ("omp" in kernel.text) + ["-Wl,-Bsymbolic"] * (sys.platform == "linux")
        command += ["-I", str(kernel.path.parent), "-x", kernel.language, "-", "-x", "none", "-lm", "-o", str(library)]
        try:
            command += shlex.split(os.environ.get(flags, ""))
            run = subprocess.run(command, input=source.encode(), capture_output=True, cwd=kernel.path.parent)
        except FileNotFoundError:
            raise UnavailableError(f"{kernel.file} needs a compiler; install {default}, or set {variable}") from None
        if run.returncode:
            raise interface.compile_error(kernel, run.stderr.decode(errors="replace"))
        return _opened(kernel, library)


def _opened(kernel: UserKernel, path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise interface.CompileError(f"{kernel.path.name} cannot be loaded: {error}") from None


def _cblas_function(kernel: UserKernel) -> LoadedKernel:
    if not (function := getattr(_opened(kernel, kernel.path), str(kernel.entry), None)):
        raise ValueError(f"{kernel.path.name} exports no function {kernel.entry}")

    def bind(case: Case, addresses: Addresses) -> BoundKernel:
        real = ctypes.c_float if case.c.dtype == dtypes.FLOAT32 else ctypes.c_double
        numbers, order = interface.numbers_of(case), _ROW_MAJOR if case.c.layout == "row" else _COLUMN_MAJOR
        transposes = [_NO_TRANSPOSE if each.layout == case.c.layout else _TRANSPOSE for each in (case.a, case.b)]
        a, b, c = ((ctypes.c_void_p(addresses[role]), numbers[f"ld{role}"]) for role in MATRICES)
        arguments = order, *transposes, case.m, case.n, case.k, real(case.alpha), *a, *b, real(case.beta), *c
        return BoundKernel(functools.partial(function, *arguments))

    return bind
