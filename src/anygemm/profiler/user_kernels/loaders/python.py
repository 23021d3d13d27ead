"""Imports a user's Python file, and calls its function as `f(a, b)`.

The arguments are PyTorch tensors on CUDA, or if the file imports PyTorch. Otherwise they are NumPy arrays.
"""

import ast
import functools
import inspect
import sys
import traceback
import types
from typing import Any

import numpy as np

from anygemm.core.views import View
from anygemm.frameworks.dlpack import host_array
from anygemm.profiler.cases import Case
from anygemm.profiler.user_kernels import python_source
from anygemm.profiler.user_kernels.kernel import UserKernel
from anygemm.profiler.user_kernels.loaders import interface
from anygemm.profiler.user_kernels.loaders.interface import Addresses, BoundKernel, LoadedKernel
from anygemm.runtimes.runtime import Runtime
from anygemm.support import dtypes
from anygemm.support.errors import UnavailableError


def load(kernel: UserKernel, runtime: Runtime) -> LoadedKernel:
    wants_tensors = not runtime.device.is_host or kernel.imports("torch")
    as_array = functools.partial(_tensor, _torch(runtime), runtime) if wants_tensors else _array
    if not callable(function := getattr(_imported(kernel), str(kernel.entry), None)):
        raise ValueError(f"{kernel.path.name} defines no function {kernel.entry}")
    try:
        inspect.signature(function).bind("a", "b")
    except TypeError as error:
        raise ValueError(f"{kernel.file} cannot be called as {kernel.entry}(a, b): {error}") from None
    except ValueError:  # a built-in function may have no signature
        pass

    def bind(case: Case, addresses: Addresses) -> BoundKernel:
        a, b, c = (
            as_array(addresses[role], case.arrays[name]) for role, name in zip("abc", ("a", "b", "out"), strict=True)
        )

        def launch() -> Any:
            try:
                return function(a, b)
            except Exception as error:
                raise RuntimeError(_described(kernel, error)) from None

        def store(result: Any) -> None:
            if (shape := getattr(result, "shape", None)) is None or tuple(shape) != (case.m, case.n):
                returned = f"the shape {tuple(shape)}" if shape else f"a {type(result).__name__}"
                raise RuntimeError(f"it returns {returned}, and not a product of the shape {case.m, case.n}")
            c[...] = sys.modules["torch"].as_tensor(result, device=c.device) if wants_tensors else np.asarray(result)

        return BoundKernel(launch, store)

    return bind


def _imported(kernel: UserKernel) -> types.ModuleType:
    """Runs the file as a module. A define gives its value to the global variable of its name."""
    module = types.ModuleType(f"user_kernel_{len(sys.modules)}")
    module.__file__, defines = str(kernel.path), {name: python_source.value_of(text) for name, text in kernel.defines}
    vars(module).update(defines)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(kernel.path.parent))
    try:
        tree = python_source.DefineApplier(defines).visit(ast.parse(kernel.text, kernel.path))
        exec(code := compile(ast.fix_missing_locations(tree), kernel.path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise interface.CompileError(_described(kernel, error)) from None
    if ignored := sorted(defines.keys() - python_source.definable_names(code)):
        raise interface.CompileError(
            f"{kernel.path.name}: --define cannot set {ignored[0]}, which must be a global variable that the file "
            "reads and that no function assigns"
        )
    return module


def _described(kernel: UserKernel, error: BaseException) -> str:
    """Words an exception with the last of the user's own lines that it passed through."""
    frames = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(kernel.path)]
    is_own_syntax = isinstance(error, SyntaxError) and not frames
    number = getattr(error, "lineno", 0) if is_own_syntax else [0, *frames][-1]
    message = f"{type(error).__name__}: {getattr(error, 'msg', error) if is_own_syntax else error}"
    return interface.at_line(kernel, number or 0, " ".join(message.split()))


def _torch(runtime: Runtime) -> Any:
    try:
        import torch
    except ImportError:
        raise UnavailableError("a Python kernel gets PyTorch's tensors here; install torch") from None
    if not runtime.device.is_host:
        if not torch.cuda.is_available():
            raise UnavailableError("a Python kernel gets PyTorch's tensors on CUDA, but this PyTorch lacks CUDA")
        torch.cuda.set_device(runtime.device.index)
        torch.cuda.set_stream(torch.cuda.ExternalStream(runtime.stream, runtime.device.index))
    return torch


def _array(address: int, view: View) -> Any:
    return host_array(address, view, None)


def _tensor(torch: Any, runtime: Runtime, address: int, view: View) -> Any:
    if runtime.device.is_host:
        content = torch.from_numpy(_array(address, View.dense(dtypes.UINT8, (view.span[1],))))
    else:
        described = {"version": 2, "typestr": "|u1", "shape": (view.span[1],), "data": (address, False)}
        content = torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=described), device=str(runtime.device))
    steps = [stride // view.dtype.itemsize for stride in view.strides]
    return content.view(getattr(torch, view.dtype.name)).as_strided(view.shape, steps)
