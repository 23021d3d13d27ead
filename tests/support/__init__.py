"""What the tests share: finding devices, making data, and running a product inside guard borders."""

import importlib
import os
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

import anygemm as ag
from anygemm.core.matrix import alignment_of
from anygemm.core.views import View
from anygemm.frameworks.array import Array
from anygemm.profiler.check import check_product
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import shifted
from anygemm.support import dtypes
from anygemm.support.errors import UnavailableError

LAYOUTS = [("row", "row"), ("row", "col"), ("col", "row"), ("col", "col")]
GUARD_BYTES = 256
POISON = 0xFF  # NaN in every float type
IS_EMULATED = "QEMU_CPU" in os.environ
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fork, resource limits, loaders or /proc")
natively = pytest.mark.skipif(IS_EMULATED, reason="QEMU keeps limits on memory to itself")


def require(device):
    """Skips the test if the device is absent, unless ANYGEMM_TEST_DEVICES lists it: then that is a failure."""
    try:
        runtime_for(device)
    except UnavailableError as error:
        if device in os.environ.get("ANYGEMM_TEST_DEVICES", "").split(","):
            raise
        pytest.skip(str(error))
    return device


def on(device, *arrays):
    return [ag.to_device(each, device) for each in arrays]


def cuda_compiler():
    """Only a missing extra skips the test: a fault in our own module must fail it."""
    pytest.importorskip("cuda.core")
    return importlib.import_module("anygemm.runtimes.cuda.compiler")


def small_integers(shape, dtype, seed=0):
    """Values that every type holds, and whose sums are exact in any order."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    values = random.integers(0 if dtype.kind in "ub" else -3, 2 if dtype.kind == "b" else 4, shape)
    return np.asarray(values + 1j * random.integers(-3, 4, shape) if dtype.kind == "c" else values).astype(dtype)


def random_values(shape, dtype, seed=0):
    """Normal floats, or integers over the type's whole range."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    if dtype.kind in "iu":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    if dtype.kind == "b":
        return random.random(shape) < 0.15
    values = random.standard_normal(shape)
    return np.asarray(values + 1j * random.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)


class Guarded:
    """Values laid out in a poisoned buffer on a device, so that a stray read or write shows.

    `pad` elements follow each row or column, and `offset` precede the first. `steps` spread or reverse the axes.
    """

    def __init__(self, values, device="cpu", layout="row", *, pad=0, offset=0, steps=None, poisoned=False):
        values = np.asarray(values)
        is_transposed = layout == "col" and values.ndim > 1
        steps = steps or (1,) * values.ndim
        outline = [size * abs(step) for size, step in zip(values.shape, steps, strict=True)]
        if is_transposed:
            outline[-2:] = outline[:-3:-1]
        padded = (*outline[:-1], outline[-1] + pad) if outline else ()
        start = GUARD_BYTES + offset * values.itemsize
        self.bytes = np.full(start + int(np.prod(padded)) * values.itemsize + GUARD_BYTES, POISON, np.uint8)
        whole = np.ndarray(padded, values.dtype, self.bytes, start)[(*map(slice, outline), ...)]
        self.host = (whole.mT if is_transposed else whole)[(*(slice(None, None, step) for step in steps), ...)]
        if not poisoned:
            self.host[...] = values
        self._start = self.host.ctypes.data - self.bytes.ctypes.data if self.host.size else start
        self._on_device = None if device == "cpu" else ag.to_device(self.bytes, device)
        self.array = self.view(lambda host: host)

    def view(self, select):
        """What `select` takes from the values by NumPy's indexing, as an array over the same device memory."""
        host = select(self.host)
        if self._on_device is None:
            return host
        shift = self._start + (host.ctypes.data - self.host.ctypes.data if host.size else 0)
        view = replace(View.dense(host.dtype, host.shape), strides=host.strides, alignment=alignment_of(shift))
        return Array(self._on_device._runtime, self._on_device, shifted(self._on_device._address, shift), view)

    def read(self):
        """The values now, having checked that no byte around them has changed."""
        data = self.bytes.copy() if self._on_device is None else self._on_device.numpy()
        inside = np.ndarray(self.host.shape, f"V{self.host.itemsize}", data, self._start, self.host.strides)
        values = inside.copy().view(self.host.dtype)
        inside[...] = bytes([POISON]) * self.host.itemsize
        assert (data == POISON).all(), f"bytes outside the array were written: {np.flatnonzero(data != POISON)[:8]}"
        return values


def natural_result(dtype):
    """A result type that holds the sums of `dtype` without wrapping at once."""
    dtype = np.dtype(dtype)
    return dtypes.INT32 if dtype in (dtypes.INT8, dtypes.UINT8) else dtypes.promote(dtype, dtype)


def guarded_product(a, b, device, layouts=("row", "row"), *, dtype=None, pad=0, offset=0, **options):
    """Multiplies host values on a device, into a poisoned and guarded `out`. Array options go to the device too."""
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    dtype = natural_result(a.dtype) if dtype is None else dtype
    lhs, rhs = (Guarded(x, device, layout, pad=pad, offset=offset) for x, layout in zip((a, b), layouts, strict=True))
    out = Guarded(np.empty(shape, dtype), device, pad=pad, offset=offset, poisoned=True)
    options = {name: on_device(value, device) for name, value in options.items()}
    ag.gemm(lhs.array, rhs.array, out=out.array, dtype=dtype, **options)
    return out.read()


def on_device(value, device):
    if isinstance(value, tuple):
        return tuple(on_device(each, device) for each in value)
    return Guarded(value, device).array if isinstance(value, np.ndarray) else value


def assert_product(result, a, b, context="", **options):
    verdict = check_product(np.asarray(result), a, b, **options)
    assert verdict, f"{context} {a.dtype}{a.shape} @ {b.dtype}{b.shape}: {verdict.message}"


def exact_product(a, b):
    """For small integers in any type."""
    wide = complex if "c" in (a.dtype.kind, b.dtype.kind) else float
    return a.astype(wide) @ b.astype(wide)


def dense_kernels(device):
    """All but the one that takes nothing but quantised weights, which tests/quantised holds to the same checks."""
    return [kernel for kernel in ag.kernels(device) if str(kernel) != "cpu.decoding"]


def program(*names):
    """The path of the first of these programs that is installed. Without one the test is skipped, except in CI."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    if "ANYGEMM_TEST_PROGRAMS" in os.environ:
        pytest.fail(f"{names[0]} is not installed")
    pytest.skip(f"{names[0]} is not installed")
