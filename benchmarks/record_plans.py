"""What thousands of seeded calls would run, on described devices: python benchmarks/record_plans.py > after.txt

Each line holds a call, its kernel, its workspace, a hash of its sources and a hash of its launches and transfers.
Compare it with the record from before a change that should alter none of them. Given the numbers of some calls, it
prints their launches in full. Nothing is compiled or run, so it needs no GPU.
"""

import dataclasses
import functools
import hashlib
import math
import os
import random
import re
import sys
import tempfile
import types
import warnings

import numpy as np

import anygemm as ag
from anygemm.core.matrix import alignment_of
from anygemm.core.views import View
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.cpu.launch import CpuLaunch, Place, RecordHead, Routine
from anygemm.generators.gpu import CudaDevice, GpuDevice, Pointer
from anygemm.ops.reduce.operation import REDUCTIONS
from anygemm.ops.search import metrics, traits
from anygemm.ops.wide import narrowing
from anygemm.planning import movers
from anygemm.runtimes import registry
from anygemm.runtimes.runtime import Runtime
from anygemm.support import dtypes

CALLS_FOR_EACH = 500
COMMENT = re.compile(r'//.*|# .*|(?s:""".*?""")|; ModuleID.*')  # of C and WGSL, Triton, and LLVM IR
GPU = {"name": "", "memory": 64 << 30, "max_threads": 1024, "warp_size": 32, "bandwidth": 3e12, "clock": 1.98e9}
GPU |= {"architecture": "", "cores": 132, "shared_memory": 48 << 10, "max_grid": (2**31 - 1, 65535, 65535)}
WEB = {"has_float64": False, "has_int64": False, "max_binding": 8 << 20, "max_bindings": 7, "max_grid": (65535,) * 3}


def cpu(architecture):
    return CpuDevice(kind="cpu", name="", architecture=architecture, cores=8, level2_bytes=1 << 20)


def nvidia(name, capability, kibibytes):
    own = {"name": name, "architecture": f"sm_{capability}", "shared_memory": kibibytes << 10, "l2_cache": 50 << 20}
    return CudaDevice(kind="cuda", capability=capability, shared_memory_per_core=kibibytes + 1 << 10, **GPU | own)


DEVICES = [
    *map(cpu, ("avx2", "avx512_bf16", "amx", "neon_dot")),
    nvidia("NVIDIA H100 80GB HBM3", 90, 227),
    nvidia("NVIDIA A100", 80, 163),
    GpuDevice(kind="opencl", max_binding=64 << 20, **GPU),
    GpuDevice(kind="webgpu", **GPU | WEB),
    GpuDevice(kind="rocm", **GPU | {"architecture": "gfx942", "warp_size": 64, "shared_memory": 64 << 10}),
]
TYPES = [*dtypes.ALL, *(dtypes.FLOAT32, dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.INT8) * 4]
BATCHES = [((), ())] * 8 + [((3,), ()), ((), (5,)), ((40,), (40,)), ((2, 1), (3,)), ((2, 1, 2), (1, 3, 1))]


class Trace:
    """What one call does. An address is written as an offset into an array, numbered in the order of first use."""

    def __init__(self):
        self.events, self.sources, self.allocations, self.used = [], [], {}, {}

    def allocate(self, size):
        address = len(self.allocations) + 1 << 48  # above every real address
        self.allocations[address] = size
        return address

    def name(self, address):
        for start, size in self.allocations.items():
            if start <= address <= start + size:
                return f"#{self.used.setdefault(start, len(self.used))}[{size}]+{address - start}"
        return "offsets"

    def plain(self, value, addresses):
        if isinstance(value, Pointer):
            return self.name(addresses[value.slot] + value.offset), value.span, value.written
        if dataclasses.is_dataclass(value):
            value = tuple(getattr(value, each.name) for each in dataclasses.fields(value) if each.name != "source")
        return [self.plain(each, addresses) for each in value] if isinstance(value, tuple) else value

    def launch(self, runtime, launch, addresses, scalars):
        if isinstance(launch, CpuLaunch):
            words, size = launch.record(launch.useful_threads), len(Place._fields)
            first = RecordHead(*words[: len(RecordHead._fields)]).places // 8
            places = [Place(*words[at : at + size]) for at in range(first, len(words), size)]
            self.sources += [routine_hash(word) for word in words if isinstance(word, Routine)]
            arguments = [launch.summary, *(word for word in words[:first] if not isinstance(word, Routine))]
            arguments += [(self.name(addresses[place.slot] + place.offset), *place[2:]) for place in places]
        else:
            self.sources.append(source_hash(launch.source))
            arguments = self.plain(launch, addresses)
        self.events.append(f"launch on {runtime.device}: {arguments} {list(scalars)}")

    def transfer(self, address, array, dtype, is_fetch):
        host = f"{self.name(array.ctypes.data)} {array.dtype}{array.squeeze().shape} {array.squeeze().strides}"
        self.events.append(f"{'fetch' if is_fetch else 'send'} {host} as {dtype} at {self.name(address)}")


def digest(text):
    return hashlib.sha256(str(text).encode()).hexdigest()[:12]


@functools.lru_cache(maxsize=256)
def source_hash(source):
    """Comments and white space do not count, so that rewording a kernel leaves the record as it was."""
    return digest(COMMENT.sub("", source).split())


@functools.cache
def routine_hash(routine):
    return source_hash(routine.llvm_ir())


class Described(Runtime):
    def __init__(self, device):
        self.device = device

    def allocate(self, byte_count, stream):
        return types.SimpleNamespace(address=trace.allocate(byte_count))

    load = upload = download = synchronize = time = lambda *_: None


def pretend(device):
    """From now on the device exists, beside a CPU, and their launches and transfers are only written down."""
    found = {"cpu": Described(cpu("avx2")), device.kind: Described(device)}
    registry._discover = lambda kind: (found[kind],)
    registry._runtime_named.cache_clear()
    registry.load = lambda runtime, launch: lambda places, scalars, _: trace.launch(runtime, launch, places, scalars)
    movers.Mover.move = lambda _, *arguments: trace.transfer(*arguments)
    narrowing.host_array = lambda _, view, owner: np.zeros(view.shape, view.dtype)  # no memory is there to read
    traits.are_worth_finding = lambda *_: False  # nor any to sample
    movers.OVERLAPPING.update(dict.fromkeys(movers.OVERLAPPING, movers.Mover))
    return found[device.kind], found["cpu"]


def array(draw, runtime, dtype, shape):
    order = list(range(len(shape)))
    if draw.random() < 0.35:
        order[-2:] = order[:-3:-1]
    pad, step, skip = draw.choice([(0, 1, 0)] * 8 + [(3, 1, 0), (8, 1, 0), (0, 1, 1), (0, 2, 0), (0, -1, 0)])
    strides, pitch = [0] * len(shape), dtype.itemsize * step
    for axis in reversed(order):
        strides[axis], pitch, pad = pitch, pitch * (max(shape[axis], 1) + pad), 0
    view = View(dtype, shape, tuple(strides))
    start = skip * dtype.itemsize - view.span[0]
    address = trace.allocate(start + view.span[1]) + start
    return ag.Array(runtime, None, address, dataclasses.replace(view, alignment=alignment_of(address)))


def size(draw, most):
    return draw.choice([round(most ** draw.random()), 1 << round(math.log2(most) * draw.random() ** 0.3)])


def draw_call(draw, runtime, host):
    """A function, and its arguments by name."""
    device, options = runtime.device, {}
    home = host if draw.random() < 0.25 else runtime
    if home is not runtime:
        options["device"] = device.kind
    dtype = draw.choice(TYPES)
    other = draw.choice(TYPES) if draw.random() < 0.1 else dtype
    is_bounded, is_packed = draw.random() < 0.25, draw.random() < 0.12
    most = 700 if is_bounded or is_packed or home is not runtime else draw.choice([12, 8192, 8192, 8192])
    m, n, k = (size(draw, most) for _ in range(3))
    k *= draw.choice([1] * 16 + [0, 20, 20])
    if draw.random() < 0.25:  # as a network's layers are
        dtype = other = draw.choice([dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32, dtypes.INT8])
        m, n, k = (32 * draw.randint(1, max(most // 32, 1)) for _ in range(3))
    if is_bounded:
        options["memory"] = max((m * n + m * k + k * n) * dtype.itemsize // draw.choice([1, 2, 4, 8]), 4000)
    if draw.random() < 0.3:
        names = [str(family) for family in ag.kernels(device)]
        options["kernel"] = draw.choice(names + [name for name in names if "triton" in name] * 6)
    for name, chance, values in (
        ("batch_invariant", 0.12, [True]),
        ("precision", 0.2, ["tf32", "split"]),
        ("dtype", 0.15, ["float32", "float64", "int32", "int64"]),
    ):
        if draw.random() < chance:
            options[name] = draw.choice(values)

    def weights(shape):
        if not is_packed:
            return array(draw, home, other, shape)
        if home.device.kind != "cpu":
            return ag.pack(array(draw, home, other, shape))
        packed = ag.pack(np.zeros(shape, other))
        trace.allocations[packed._address] = packed._owner.nbytes
        return packed

    if draw.random() < 0.15:
        ends = np.array(sorted(draw.randint(0, m) for _ in range(draw.choice([0, 1, 3, 8]))), int)
        return ag.grouped_matmul, {
            "a": array(draw, home, dtype, (m, k)), "b": weights((len(ends), k, n)), "offsets": ends, **options
        }  # fmt: skip
    if draw.random() < 0.1:
        rows = {"x": array(draw, home, dtype, (m, k)), "y": array(draw, home, other, (n, k))}
        function, count = draw.choice([(ag.nearest, {"k": size(draw, min(n, 200))}), (ag.distances, {})])
        return function, {**rows, **count, "metric": draw.choice(metrics.METRICS), **options}
    a_batch, b_batch = draw.choice(BATCHES)
    a, b = array(draw, home, dtype, (*a_batch, m, k)), weights((*b_batch, k, n))
    shape, result = (*np.broadcast_shapes(a_batch, b_batch), m, n), dtypes.promote(dtype, other)
    if draw.random() < 0.3:
        options["out"] = out = array(draw, home, result, shape)
        if draw.random() < 0.3:  # over A
            options["out"] = ag.Array(home, None, a._address, View.dense(result, shape))
            trace.allocations[a._address & -(1 << 48)] += out._view.span[1] - out._view.span[0]
    for name, chance, make in (
        ("alpha", 0.2, lambda: draw.choice([0, 2, 0.5])),
        ("c", 0.15, lambda: options.get("out") or array(draw, home, result, shape)),
        ("bias", 0.25, lambda: array(draw, home, draw.choice([result, result, dtypes.FLOAT64, dtypes.INT64]), (n,))),
        ("activation", 0.15, lambda: draw.choice(["relu", "gelu"])),
        ("reduce", 0.08, lambda: draw.choice(REDUCTIONS)),
    ):
        if draw.random() < chance:
            options[name] = make()
    return ag.gemm, {"a": a, "b": b, **options}


def record(number, runtime, host):
    call = "pack"
    try:
        function, arguments = draw_call(random.Random(number), runtime, host)
        shown = (f"{x.dtype}{list(x.shape)}" if hasattr(x, "shape") else x for x in arguments.values())
        call = " ".join(f"{name}={value}" for name, value in zip(arguments, shown, strict=True))
        plan = ag.plan(**arguments) if function is ag.gemm else None
        function(**arguments)
    except (ValueError, TypeError) as error:
        return f"{call} | {type(error).__name__}: {error}"
    chosen = f"{plan.kernel} | workspace {plan.workspace}" if plan else function.__name__
    return f"{call} | {chosen} | sources {digest(trace.sources)} | {len(trace.events)} steps {digest(trace.events)}"


if __name__ == "__main__":
    os.environ["ANYGEMM_CACHE_DIR"] = tempfile.mkdtemp()  # the user's tuning stays out of it
    warnings.simplefilter("ignore")
    wanted = set(map(int, sys.argv[1:]))
    for position, described in enumerate(DEVICES):
        runtimes = pretend(described)
        for call_number in range(position * CALLS_FOR_EACH, (position + 1) * CALLS_FOR_EACH):
            if call_number in wanted or not wanted:
                trace = Trace()
                print(call_number, described.kind, described.architecture, record(call_number, *runtimes))
                print(*(f"  {event}\n" for event in trace.events if wanted), sep="", end="")
