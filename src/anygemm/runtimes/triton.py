"""This module compiles and queues Triton launches: on a CUDA or ROCm device, or on the CPU in Triton's interpreter."""

import ctypes
import functools
import hashlib
import linecache
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.tools.tensor_descriptor import TensorDescriptor

from anygemm.generators.gpu import CudaDevice, GpuDevice, Scalar
from anygemm.generators.triton.launch import Descriptor, Elements, Integer, TritonArgument, TritonLaunch
from anygemm.runtimes.compile_notice import compiling
from anygemm.runtimes.runtime import Address, Launcher, Runtime, Stream
from anygemm.support import dtypes
from anygemm.support.dtypes import DType
from anygemm.support.errors import UnavailableError, UnsupportedError

# Triton's name for each type in a kernel's signature.
_TYPE_CODES = {
    dtypes.BOOL: "i1",
    dtypes.FLOAT8_E4M3: "fp8e4nv",
    dtypes.FLOAT8_E5M2: "fp8e5",
    dtypes.FLOAT16: "fp16",
    dtypes.BFLOAT16: "bf16",
    dtypes.FLOAT32: "fp32",
    dtypes.FLOAT64: "fp64",
    **{dtype: f"{dtype.kind}{8 * dtype.itemsize}" for dtype in dtypes.INTEGERS},
}

_interpreting = threading.Lock()  # the interpreter keeps its state in globals


def load(runtime: Runtime, launch: TritonLaunch) -> Launcher:
    device = runtime.device
    if not isinstance(device, GpuDevice):
        return _interpreted(launch)
    if not torch.cuda.is_available():
        raise UnavailableError(f"Triton reaches {device} through PyTorch, whose build here has no GPU support")
    kernel = compile_launch(launch, device)
    with torch.cuda.device(device.index):
        run = kernel[launch.programs, 1, 1]
    # Integer arguments are the same on every call. Pointers, descriptors and scalars are bound afresh each time.
    fixed = [argument.value if isinstance(argument, Integer) else None for argument in launch.arguments]
    varying = [(position, _binder(each)) for position, each in enumerate(launch.arguments) if fixed[position] is None]

    def enqueue(addresses: Sequence[Address], scalars: Sequence[np.generic], stream: Stream) -> None:
        values = fixed.copy()
        for position, bind in varying:
            values[position] = bind(addresses, scalars)
        with torch.cuda.device(device.index):
            torch.cuda.set_device(device.index)  # a thread has no context until it sets one, even for device 0
            run(*values, stream=stream or 0)

    return enqueue


def compile_launch(launch: TritonLaunch, device: GpuDevice) -> Any:
    """Returns Triton's compiled kernel. Compiling needs no GPU."""
    signature = tuple(map(_parameter, launch.arguments))
    # The family can only predict how much shared memory Triton will allocate. If the kernel needs too much, it is
    # compiled again with fewer stages, which never changes the result.
    for stages in range(launch.stages, 0, -1):
        kernel = _compile(device, launch.source, launch.entry, signature, launch.warps, stages, launch.starts_early)
        if kernel.metadata.shared <= device.shared_memory:
            return kernel
    raise UnsupportedError(
        f"{launch.summary} needs {kernel.metadata.shared} bytes of shared memory, and {device} has "
        f"{device.shared_memory}: choose smaller tiles"
    )


class _Parameter(NamedTuple):
    """All that the compiler knows of an argument."""

    type_code: str
    multiple: int = 1  # the compiler may assume that this divides the integer, or the address


def _parameter(argument: TritonArgument) -> _Parameter:
    code = _TYPE_CODES[argument.dtype]
    match argument:
        case Integer():
            return _Parameter(code, argument.multiple)
        case Elements():
            return _Parameter(f"*{code}", argument.alignment)
        case Descriptor():
            return _Parameter(f"tensordesc<{code}{list(argument.block)}>")
        case Scalar():
            return _Parameter(code)


@functools.cache
@compiling()
def _compile(
    device: GpuDevice, source: str, entry: str, signature: tuple[_Parameter, ...], warps: int, stages: int, early: bool
) -> Any:
    options: dict[str, Any] = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
    if isinstance(device, CudaDevice):
        target = GPUTarget("cuda", device.capability, device.warp_size)
        options["launch_pdl"] = early
    else:
        target = GPUTarget("hip", device.architecture, device.warp_size)
    function = _module(source)[entry]
    types = {name: parameter.type_code for name, parameter in zip(function.arg_names, signature, strict=True)}
    hints = {
        (position,): [["tt.divisibility", parameter.multiple]]
        for position, parameter in enumerate(signature)
        if parameter.multiple > 1
    }
    kernel = triton.compile(ASTSource(function, types, attrs=hints), target, options)
    # The kernel is kept for ever. Dropping it would unload it, which breaks any captured graph that holds it, and
    # which fails noisily at exit.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kernel))
    return kernel


@functools.cache
def _module(source: str) -> dict[str, Any]:
    """Executes generated source, and returns its globals.

    Triton reads a kernel's text back through `inspect`, so the source is put in `linecache`, where `inspect` looks.
    """
    name = f"<anygemm {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"__name__": "anygemm_triton"}
    exec(compile(source, name, "exec"), namespace)
    return namespace


class _Base(NamedTuple):
    """Stands in for a tensor, with just the attributes that Triton's `TensorDescriptor` reads."""

    address: int
    dtype: DType

    def data_ptr(self) -> int:
        return self.address


def _binder(argument: TritonArgument) -> Callable[[Sequence[Address], Sequence[np.generic]], Any]:
    """Returns a function from a call's addresses and scalars to the value that Triton's launcher takes."""
    if isinstance(argument, Integer):
        return lambda addresses, scalars: argument.value
    if isinstance(argument, Scalar):
        return lambda addresses, scalars: scalars[argument.index].item()
    slot, offset = argument.base.slot, argument.base.offset
    if isinstance(argument, Elements):
        return lambda addresses, scalars: addresses[slot] + offset
    describe = functools.lru_cache(maxsize=16)(lambda address: _describe(argument, _Base(address, argument.dtype)))
    return lambda addresses, scalars: describe(addresses[slot] + offset)


def _describe(argument: Descriptor, base: Any) -> Any:
    return TensorDescriptor(base, list(argument.shape), list(argument.steps), list(argument.block))


def _interpreted(launch: TritonLaunch) -> Launcher:
    """Runs a launch on host memory in Triton's interpreter, which is how the kernels are tested without a GPU."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    class NumpyLibdevice:
        """Stands in for libdevice, CUDA's maths library, which the interpreter lacks."""

        erf = staticmethod(lambda x: tl.erf(x))

        def __getattr__(self, name: str) -> Callable[[Any], Any]:
            return lambda x: tl.tensor(TensorHandle(getattr(np, name)(x.handle.data), x.dtype), x.type)

    def typed(argument: TritonArgument, value: Any) -> Any:
        """Wraps an argument so that the interpreter gives it the type that it has in a compiled kernel."""
        if isinstance(argument, Descriptor):
            first = (ctypes.c_char * argument.dtype.itemsize).from_address(value.base.address)
            return _describe(argument, torch.frombuffer(first, dtype=getattr(torch, argument.dtype.name)))
        kind = tl.str_to_ty(_parameter(argument).type_code, None)
        held_as = np.uint64 if isinstance(argument, Elements) else argument.dtype
        return tl.tensor(TensorHandle(np.array([value], held_as), kind), kind)

    namespace = _module(launch.source)
    namespace["libdevice"] = NumpyLibdevice()
    binders = [(argument, _binder(argument)) for argument in launch.arguments]

    def enqueue(addresses: Sequence[Address], scalars: Sequence[np.generic], stream: Stream) -> None:
        with _interpreting, np.errstate(all="ignore"):
            namespace[launch.entry][(launch.programs,)](
                *(typed(each, bind(addresses, scalars)) for each, bind in binders)
            )

    return enqueue
