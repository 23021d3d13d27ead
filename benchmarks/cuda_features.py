"""Times what `anygemm bench` cannot express, beside PyTorch on a CUDA GPU. Name the parts to run, or none for all."""

import sys

import numpy as np
import torch
from torch.nn.functional import silu

import anygemm as ag
from anygemm.profiler.timing import compare


def copies(*shape, count=4):
    """A function from a turn to one of several random matrices, so that a series of calls does not run from L2."""
    tensors = torch.randn(count, *shape, device="cuda", dtype=torch.bfloat16).unbind()
    return lambda turn: tensors[turn % count]


def report(title, works):
    """Checks the first contender against the second, then times them all."""
    ours, theirs = (work(0).float() for work in list(works.values())[:2])
    if not (ours - theirs).norm() <= 0.01 * theirs.norm():
        sys.exit(f"{title}: the results differ")
    timings = compare(works, "cuda")
    print(title)
    for name, (seconds, spread) in timings.items():
        print(
            f"  {name:<14}{seconds * 1e6:8.1f} us  ±{spread:.1%}  {seconds / timings['anygemm'].seconds:.2f}x our time"
        )


def gated(compiled=False):
    x, w, gate = copies(8192, 768), copies(3072, 768), copies(8192, 3072)

    def eager(x, w, gate):
        return silu(x @ w.T) * gate

    def fused(x, w, gate):
        return ag.gemm(x, w.T, epilogue=lambda total, gate: total / (1 + np.exp(-total)) * gate, operands=[gate])

    functions = {"anygemm": fused, "eager": eager} | ({"torch.compile": torch.compile(eager)} if compiled else {})
    works = {name: lambda turn, f=f: f(x(turn), w(turn), gate(turn)) for name, f in functions.items()}
    report("silu(x @ w.T) * gate, bfloat16 8192x3072x768", works)


def gated_compiled():
    gated(compiled=True)


def invariant():
    w = copies(4096, 4096)
    for rows in (4096, 16, 1):
        x = copies(rows, 4096)
        works = {
            "anygemm": lambda turn, x=x: ag.matmul(x(turn), w(turn).T, batch_invariant=True),
            "PyTorch": lambda turn, x=x: x(turn) @ w(turn).T,
        }
        report(f"batch-invariant bfloat16 {rows}x4096x4096", works)


def grouped():
    w = copies(64, 1536, 2048, count=1)(0).mT
    for rows in (256, 16):
        x, ends = copies(64 * rows, 2048), torch.arange(1, 65, device="cuda", dtype=torch.int32) * rows
        works = {
            "anygemm": lambda turn, x=x, ends=ends: ag.grouped_matmul(x(turn), w, ends),
            "PyTorch": lambda turn, x=x, ends=ends: torch._grouped_mm(x(turn), w, ends),
        }
        report(f"grouped bfloat16, 64 groups of {rows} x 1536 x 2048", works)


def split_error():
    a, b = torch.randn(2, 4096, 4096, device="cuda")
    exact = a.double() @ b.double()
    print("float32 4096x4096x4096, |result - exact| / |exact|")
    for name, result in {"split": ag.matmul(a, b, precision="split"), "ieee": ag.matmul(a, b), "SGEMM": a @ b}.items():
        print(f"  {name:<14}{(result - exact).norm() / exact.norm():8.1e}")


PARTS = {part.__name__: part for part in (gated, invariant, grouped, split_error, gated_compiled)}

if __name__ == "__main__":
    for name in sys.argv[1:] or PARTS:
        PARTS[name]()
