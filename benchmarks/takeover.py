"""Checks the rules of `accelerate` here: times warm calls by their library, and by anygemm if it took them all.

    python benchmarks/takeover.py numpy|cpu|cuda

A line gives the library's time, then our speed over its, and a `+` where the rule takes the call.
"""

import contextlib
import sys
import time
from unittest import mock

import numpy as np

import anygemm as ag
from anygemm.takeover import rules
from anygemm.takeover.tally import Ruling

PRODUCTS = [
    ((32, 32), (32, 32)),
    ((64, 64), (64, 64)),
    ((1, 768), (768, 768)),
    ((16, 768), (768, 768)),
    ((512, 512), (512, 512)),
    ((1024, 3, 3), (1024, 3, 3)),
    ((1024, 16, 16), (1024, 16, 16)),
    ((12, 128, 64), (12, 64, 128)),
    ((256, 4, 128), (128, 128)),
]
GPU_PRODUCTS = [
    ((1024, 1024), (1024, 1024)),
    ((1023, 1023), (1023, 1023)),
    ((1300, 1300), (1300, 1300)),
    ((64, 768), (768, 50257)),
    ((4096, 1001), (1001, 4096)),
    ((16, 512, 511), (16, 511, 512)),
    ((32768, 3, 3), (32768, 3, 3)),
    ((32768, 8, 8), (32768, 8, 8)),
]
EINSUMS = [
    ("ij,jk->ik", 170),
    ("pqrs,qi->pirs", 33),
    ("ikac,kbcj->ijab", 33),
    ("ijeb,ae->ijab", 40),
    ("pqrs,rs->pq", 48),
    ("pqrs,pi,qj->ijrs", 33),
    ("nij,nj->ni", 3),
    ("nij,njk->nik", 3),
]


def seconds(call, wait):
    call(), call(), call()
    time.sleep(0.15)  # for the other side's threads to stop spinning
    times = []
    while sum(times) < 0.05 or len(times) < 2:
        start = time.perf_counter()
        call(), call(), call(), call(), wait()
        times.append(time.perf_counter() - start)
    return min(times) / 4


def compare(call, wait=lambda: None):
    theirs = seconds(call, wait)
    with ag.accelerate() as run:
        call()
    with contextlib.ExitStack() as stack:
        for rule in ("numpy_matmul", "numpy_einsum", "torch_cpu", "torch_cuda"):
            stack.enter_context(mock.patch.object(rules, rule, lambda *_, **__: Ruling(True, "")))
        with ag.accelerate():
            return f"{1e6 * theirs:8.0f} us {theirs / seconds(call, wait):5.2f}x{'+' if run.taken else ' '}"


def table(types, cases, cell):
    print(" " * 34, *(f"{name:>19}" for name in types))
    for case in cases:
        print(f"{case!s:34}", *(cell(case, name) for name in types), flush=True)


def numpy_product(shapes, name):
    a, b = (np.random.default_rng(0).random(shape).round().astype(name) for shape in shapes)
    return compare(lambda: a @ b)


def numpy_einsum(case, optimize):
    terms = case[0].partition("->")[0].split(",")
    operands = [np.ones([200_000 if index == "n" else case[1] for index in term]) for term in terms]
    if not optimize and case[1] ** len(set(case[0]) - set(",->")) > 1e9:
        return " " * 19
    return compare(lambda: np.einsum(case[0], *operands, optimize=optimize == "optimize"))


def torch_product(shapes, name):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = name == "tf32"
    a, b = (torch.rand(shape, device=sys.argv[1]).to(getattr(torch, name, torch.float32)) for shape in shapes)
    return compare(lambda: a @ b, torch.cuda.synchronize if a.is_cuda else lambda: None)


if __name__ == "__main__":
    if sys.argv[1] == "numpy":
        table(["bool", "int64", "float16", "float32", "complex128"], PRODUCTS, numpy_product)
        table(["", "optimize"], EINSUMS, numpy_einsum)
    elif sys.argv[1] == "cpu":
        table(["int32", "int64", "bfloat16", "float16", "float32"], PRODUCTS, torch_product)
    else:
        table(["bfloat16", "tf32", "float32"], GPU_PRODUCTS, torch_product)
