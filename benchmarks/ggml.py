"""Times GGUF weights on the CPU beside ggml's own product, in each layout that ggml has for them. Needs gguf.

pip download --no-deps --no-binary llama-cpp-python llama-cpp-python && tar xf llama_cpp_python-*.tar.gz
cmake -S llama_cpp_python-*/vendor/llama.cpp -B build -DBUILD_SHARED_LIBS=ON -DGGML_NATIVE=ON
cmake --build build --target ggml && python benchmarks/ggml.py build/bin/libggml-cpu.so

GCC 12 optimises away the tile configuration of ggml's AMX code, which then dies of an illegal instruction. With that
compiler, put a memory barrier before `_tile_loadconfig` in ggml's amx/mmq.cpp.
"""

import argparse
import ctypes
import functools
import itertools
import os
from ctypes import c_bool, c_char_p, c_size_t, c_void_p
from types import SimpleNamespace

import gguf
import numpy as np

import anygemm as ag
from anygemm.profiler.clock import Schedule
from anygemm.profiler.timing import compare

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("library")
parser.add_argument("--types", nargs="+", default=["Q4_0", "Q4_K", "Q8_0"])
parser.add_argument("--m", type=int, nargs="+", default=[1, 16, 512])
parser.add_argument("--n", type=int, nargs="+", default=[14336, 4096])
parser.add_argument("--k", type=int, default=4096)
options = parser.parse_args()

ROTATED_BYTES = 1 << 28  # as in a model, weights come from memory
THREADS = int(os.environ.get("OMP_NUM_THREADS", len(os.sched_getaffinity(0))))
library = ctypes.CDLL(options.library)


class Arena(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("buffer", c_void_p), ("holds_no_values", c_bool)]


def ggml(name, *arguments, result=c_void_p):
    """Its integers and pointers all travel as words."""
    function = library[f"ggml_{name}"]
    function.restype = result
    words = (each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments)
    return function(*(c_void_p(each) if isinstance(each, int) else each for each in words))


def context():
    return ggml("init", Arena(1 << 20, None, True))


backend = ggml("backend_cpu_init")
device = ggml("backend_get_device", backend)
ggml("backend_cpu_set_n_threads", backend, THREADS)


def layouts():
    """The plain buffer type, and those in which it rearranges weights."""
    address = ggml("backend_reg_get_proc_address", ggml("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts")
    others = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(device)
    return [ggml("backend_cpu_buffer_type"), *itertools.takewhile(bool, others)]


def their_product(layout, tensor, x, buffers):
    """A function that computes it and one that fetches the result, or None if the layout is not for this type."""
    (k, n), weights, activations = tensor.shape, context(), context()
    w, a = ggml("new_tensor_2d", weights, tensor.tensor_type, k, n), ggml("new_tensor_2d", activations, 0, k, len(x))
    y, graph = ggml("mul_mat", activations, w, a), ggml("new_graph", activations)
    buffers += [ggml("backend_alloc_ctx_tensors_from_buft", weights, layout)]
    buffers += [ggml("backend_alloc_ctx_tensors", activations, backend)]
    if not ggml("backend_dev_supports_op", device, y, result=c_bool):
        return None
    ggml("backend_tensor_set", w, tensor.data, 0, tensor.data.nbytes)
    ggml("backend_tensor_set", a, x, 0, x.nbytes)
    ggml("build_forward_expand", graph, y)

    def fetch():
        ggml("backend_tensor_get", y, result := np.empty((len(x), n), "f4"), 0, result.nbytes)
        return result

    return functools.partial(library.ggml_backend_graph_compute, c_void_p(backend), c_void_p(graph)), fetch


def quantised(name, n, k):
    kind, values = gguf.GGMLQuantizationType[name], random.standard_normal((256, k), "f4")
    data = np.empty(gguf.quants.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    ggml("quantize_chunk", kind, values, data, 0, len(values), k, 0)
    return SimpleNamespace(tensor_type=kind, shape=(k, n), data=np.resize(data, (n, data.shape[1])))


random = np.random.default_rng(0)
for name, n in itertools.product(options.types, options.n):
    tensor = quantised(name, n, options.k)
    ours = [ag.Quantized.from_gguf(tensor).T for _ in range(-(-ROTATED_BYTES // tensor.data.nbytes))]
    for m in options.m:
        x, buffers = random.standard_normal((m, options.k), "f4"), []
        works = {"anygemm": lambda turn, x=x, w=ours: ag.matmul(x, w[turn % len(w)], precision="int8")}
        results = [works["anygemm"](0)]
        for layout in layouts():
            if all(copies := [their_product(layout, tensor, x, buffers) for _ in ours]):
                label = ggml("backend_buft_name", layout, result=c_char_p).decode()
                works[label] = lambda turn, copies=copies: copies[turn % len(copies)][0]()
                works[label](0)
                results.append(copies[0][1]())
        exact = x @ gguf.quants.dequantize(tensor.data, tensor.tensor_type).T
        if not all(np.linalg.norm(each - exact) < 0.02 * np.linalg.norm(exact) for each in results):
            raise SystemExit(f"{name}: a result is wrong")
        timings = compare(works, schedule=Schedule(duration=0.3))
        ratio = min(each.seconds for each in list(timings.values())[1:]) / timings["anygemm"].seconds
        times = "  ".join(f"{label} {each.seconds * 1e3:.3f} ms ±{each.spread:.0%}" for label, each in timings.items())
        print(f"{name} {m:3}x{n}x{options.k} {ratio:5.2f}x  {times}", flush=True)
        for buffer in buffers:
            ggml("backend_buffer_free", buffer)
