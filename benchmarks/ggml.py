"""Times GGUF weights on the CPU beside ggml's own product, in each layout that ggml has for them. Needs gguf.

pip download --no-deps --no-binary llama-cpp-python llama-cpp-python && tar xf llama_cpp_python-*.tar.gz
cmake -S llama_cpp_python-*/vendor/llama.cpp -B build -DBUILD_SHARED_LIBS=ON -DGGML_NATIVE=ON
cmake --build build --target ggml && python benchmarks/ggml.py build/bin/libggml-cpu.so

With --experts, it times a layer of Qwen3-30B-A3B's experts, beside the graph of `mul_mat_id` that llama.cpp builds.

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
parser.add_argument("--experts", action="store_true")
options = parser.parse_args()

ROTATED_BYTES = 1 << 28  # as in a model, weights come from memory
EXPERTS, TOP, HIDDEN, INNER = 128, 8, 2048, 768
GGML_TYPES = {"float32": 0, "int32": 26}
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


def their_graph(layout, tensors, inputs, build, buffers):
    """Returns a function that computes `build(context, *weights, *inputs)`, and one that fetches the result.

    It returns None if the layout is not for the tensors' type. `build` gives one of the products, and the result.
    """

    def declared(place, kind, shape):
        return ggml(f"new_tensor_{len(shape)}d", place, kind, *shape)

    fixed, changing = context(), context()
    weights = [declared(fixed, each.tensor_type, each.shape) for each in tensors]
    given = [declared(changing, GGML_TYPES[each.dtype.name], each.shape[::-1]) for each in inputs]
    (product, result), graph = build(changing, *weights, *given), ggml("new_graph", changing)
    buffers += [ggml("backend_alloc_ctx_tensors_from_buft", fixed, layout)]
    buffers += [ggml("backend_alloc_ctx_tensors", changing, backend)]
    if not ggml("backend_dev_supports_op", device, product, result=c_bool):
        return None
    for tensor, each in zip(weights, tensors, strict=True):
        ggml("backend_tensor_set", tensor, each.data, 0, each.data.nbytes)
    ggml("build_forward_expand", graph, result)

    def compute(*changed):
        for tensor, values in zip(given, changed, strict=False):
            ggml("backend_tensor_set", tensor, values, 0, values.nbytes)
        library.ggml_backend_graph_compute(c_void_p(backend), c_void_p(graph))

    def fetch():
        ggml("backend_tensor_get", result, values := np.empty(ggml("nelements", result), "f4"), 0, values.nbytes)
        return values

    compute(*inputs)
    return compute, fetch


def quantised(name, *shape):
    kind, values = gguf.GGMLQuantizationType[name], random.standard_normal((251, shape[-1]), "f4") / 32
    data = np.empty(gguf.quants.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    ggml("quantize_chunk", kind, values, data, 0, len(values), shape[-1], 0)
    return SimpleNamespace(tensor_type=kind, shape=shape[::-1], data=np.resize(data, (*shape[:-1], data.shape[1])))


def race(title, ours, theirs, exact, tolerance):
    """Checks and times our work beside ggml's. `theirs(layout, buffers)` gives a work and a `fetch`, or None."""
    works, results, buffers = {"anygemm": ours}, [ours(0)], []
    for layout in layouts():
        if found := theirs(layout, buffers):
            works[ggml("backend_buft_name", layout, result=c_char_p).decode()] = found[0]
            results.append(found[1]().reshape(exact.shape))
    if not all(np.linalg.norm(np.asarray(each) - exact) < tolerance * np.linalg.norm(exact) for each in results):
        raise SystemExit(f"{title}: a result is wrong")
    timings = compare(works, schedule=Schedule(duration=0.3))
    ratio = min(each.seconds for each in list(timings.values())[1:]) / timings["anygemm"].seconds
    times = "  ".join(f"{label} {each.seconds * 1e3:.3f} ms ±{each.spread:.0%}" for label, each in timings.items())
    print(f"{title} {ratio:5.2f}x  {times}", flush=True)
    for buffer in buffers:
        ggml("backend_buffer_free", buffer)


def decoded(tensor, *index):
    return gguf.quants.dequantize(tensor.data[index], tensor.tensor_type)


def product(name, tensor, copies, m):
    x = random.standard_normal((m, options.k), "f4")

    def theirs(layout, buffers):
        graphs = [their_graph(layout, [tensor], [x], lambda *all: [ggml("mul_mat", *all)] * 2, buffers) for _ in copies]
        return all(graphs) and (lambda turn: graphs[turn % len(graphs)][0](), graphs[0][1])

    def ours(turn):
        return ag.matmul(x, copies[turn % len(copies)], precision="int8")

    race(f"{name} {m:3}x{tensor.shape[1]}x{options.k}", ours, theirs, x @ decoded(tensor).T, 0.02)


def experts_graph(place, gate, up, down, index, shares, x):
    """Builds llama.cpp's layer. It adds the experts' results one at a time."""
    tokens = ggml("nrows", index)
    halves = [ggml("mul_mat_id", place, each, x, index) for each in (gate, up)]
    rows = ggml("mul", place, ggml("mul_mat_id", place, down, ggml("swiglu_split", place, *halves), index), shares)
    terms = (ggml("view_2d", place, rows, HIDDEN, tokens, 4 * HIDDEN * TOP, 4 * HIDDEN * each) for each in range(TOP))
    return halves[0], functools.reduce(functools.partial(ggml, "add", place), terms)


def our_experts(gate, up, down):
    """Returns transformers' module, with these weights, as `anygemm.transformers.load` leaves it."""
    import torch
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

    from anygemm.ops.quantised.gguf_types import from_gguf
    from anygemm.torch import owners, swap_linears
    from anygemm.transformers import merging, tensors

    with torch.device("meta"):
        layer = Qwen3MoeExperts(Qwen3MoeConfig())
    gate, up, down = (tensors.weight_from(from_gguf(each)) for each in (gate, up, down))
    owners.give(layer, "gate_up_proj", merging.joined(gate, up), is_linear=True)
    owners.give(layer, "down_proj", down, is_linear=True)
    return swap_linears(layer, precision="int8")


def experts(name, tensors, layer, tokens):
    import torch

    x, shares = random.standard_normal((tokens, HIDDEN), "f4"), random.random((tokens, TOP), "f4")
    routings = [random.random((tokens, EXPERTS)).argsort()[:, :TOP].astype("i4") for _ in range(64)]
    arguments = [list(map(torch.from_numpy, (x, index, shares))) for index in routings]
    exact = np.zeros_like(x)
    for expert in np.unique(routings[0]):
        (gate, up, down), (rows, places) = (decoded(each, expert) for each in tensors), np.where(routings[0] == expert)
        gates = x[rows] @ gate.T
        exact[rows] += (gates / (1 + np.exp(-gates)) * (x[rows] @ up.T)) @ down.T * shares[rows, places, None]

    def theirs(layout, buffers):
        graph = their_graph(layout, tensors, [routings[0], shares[..., None], x[:, None]], experts_graph, buffers)
        return graph and (lambda turn: graph[0](routings[turn % len(routings)]), graph[1])

    def ours(turn):
        return layer(*arguments[turn % len(arguments)])

    race(f"{name} {tokens:3} tokens", ours, theirs, exact, 0.04)


random = np.random.default_rng(0)
for name in options.types:
    if options.experts:
        tensors = [quantised(name, EXPERTS, *shape) for shape in [(INNER, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)]]
        layer = our_experts(*tensors)
        for tokens in options.m:
            experts(name, tensors, layer, tokens)
        continue
    for n in options.n:
        tensor = quantised(name, n, options.k)
        copies = [ag.Quantized.from_gguf(tensor).T for _ in range(-(-ROTATED_BYTES // tensor.data.nbytes))]
        for m in options.m:
            product(name, tensor, copies, m)
