"""Times products in a semiring, and with a modulus. Name the parts to run.

semirings   on the CPU, beside tropical-gemm and our own ordinary product
moduli      on the CPU, beside FLINT's nmod_mat (pip install python-flint), whose matrices are built beforehand
cuda        min-plus beside cuBLAS's float32 product, through PyTorch
"""

import sys

import numpy as np

import anygemm as ag
from anygemm.profiler.clock import Schedule
from anygemm.profiler.timing import compare
from anygemm.runtimes.cpu.threads import thread_count


def report(title, ours, peers, device="cpu"):
    timings = compare({"anygemm": ours} | peers, device, Schedule(iterations=3, rounds=5))
    seconds = timings["anygemm"].seconds
    cells = (
        f"{name} {each.seconds * 1e3:.4g} ms ±{each.spread:.0%}" + f" {each.seconds / seconds:.2f}x" * (name in peers)
        for name, each in timings.items()
    )
    print(f"{title:32}", " | ".join(cells), flush=True)


def semirings(side=1024):
    import tropical_gemm

    a, b = np.random.default_rng(0).random((2, side, side), "f4")
    plain = {"ordinary": lambda turn: ag.matmul(a, b)}
    assert (ag.matmul(a, b, semiring="min-plus").ravel() == tropical_gemm.minplus_matmul(a, b).ravel()).all()
    peers = {"tropical-gemm": lambda turn: tropical_gemm.minplus_matmul(a, b)} | plain
    report(f"min-plus float32 {side}^3", lambda turn: ag.matmul(a, b, semiring="min-plus"), peers)
    with_nan, whole = np.where(a < 1e-6, np.nan, a), (a * 1000).astype("i4")
    for title, semiring, x in (
        ("min-plus, with a NaN", "min-plus", with_nan),
        ("max-min", "max-min", a),
        ("min-plus int32", "min-plus", whole),
        ("min-plus int32, some negative", "min-plus", whole - 5),
    ):
        report(title, lambda turn, x=x, semiring=semiring: ag.matmul(x, x, semiring=semiring), plain)


def moduli(side=1024):
    import flint

    flint.ctx.threads = thread_count()
    for modulus in (251, 65521, 2**31 - 1, 2**61 - 1):
        a, b = np.random.default_rng(0).integers(0, modulus, (2, side, side))
        x, y = (flint.nmod_mat(each.tolist(), modulus) for each in (a, b))
        assert ag.matmul(a, b, modulus=modulus).ravel().tolist() == list(map(int, (x * y).entries()))
        peers = {"FLINT": lambda turn, x=x, y=y: x * y}
        report(f"int64 {side}^3 modulo {modulus}", lambda turn, a=a, b=b, p=modulus: ag.matmul(a, b, modulus=p), peers)


def cuda(side=4096):
    import torch

    a, b = torch.rand((2, side, side), device="cuda")
    assert ag.matmul(a, b, semiring="min-plus")[:8].equal((a[:8, :, None] + b).amin(1))
    peers = {"cuBLAS": lambda turn: a @ b}
    report(f"min-plus float32 {side}^3", lambda turn: ag.matmul(a, b, semiring="min-plus"), peers, "cuda")


if __name__ == "__main__":
    for part in sys.argv[1:] or sys.exit(__doc__):
        {each.__name__: each for each in (semirings, moduli, cuda)}[part]()
