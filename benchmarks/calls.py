"""What a call costs a program, beside the unfused NumPy or PyTorch code: python benchmarks/calls.py [GROUP...]

The groups are shapes, small, einsum, layers and cuda. Each time is a median of interleaved rounds. The
quartiles of the rounds' ratios follow the ratio of those times. Kernels are compiled beforehand.
"""

import copy
import statistics
import sys
import time

import numpy as np

import anygemm as ag
from anygemm.call import cache

random = np.random.default_rng(0)


def values(*shape, dtype=np.float32):
    return random.standard_normal(shape).astype(dtype)


def report(name, ours, theirs, calls=1, rounds=15, before=lambda: None):
    """`ours` and `theirs` are each run this many times in a round."""

    def seconds(work):
        before()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        return (time.perf_counter() - start) / calls

    times = [(seconds(ours), seconds(theirs)) for _ in range(rounds + 1)][1:]
    low, _, high = statistics.quantiles([peer / own for own, peer in times])
    own, peer = (statistics.median(each) * 1e6 for each in zip(*times, strict=True))
    print(f"{name:58} {own:9.2f} us, peer {peer:9.2f} us: {peer / own:.2f}x ({low:.2f} to {high:.2f})", flush=True)


def shapes():
    def each_once(name, pairs, sample):
        def run(multiply):
            for a, b in pairs:
                multiply(a, b)

        def forget():
            cache.forget_plans()
            ag.matmul(*sample)

        for a, b in pairs[:20]:
            np.testing.assert_allclose(ag.matmul(a, b), a @ b, rtol=1e-4, atol=1e-4)
        report(f"{name}, each once", lambda: run(ag.matmul), lambda: run(np.matmul), before=forget)
        report(f"{name}, again", lambda: run(ag.matmul), lambda: run(np.matmul))

    for dtype in ("float32", "float64"):
        sample = values(65, 65, dtype=dtype), values(65, 65, dtype=dtype)
        sides = 2 + np.array(np.unravel_index(random.choice(63**3, 3000, replace=False), (63,) * 3)).T
        pairs = [(values(m, k, dtype=dtype), values(k, n, dtype=dtype)) for m, n, k in sides]
        each_once(f"{dtype}, 3,000 shapes with sides 2 to 64", pairs, sample)
        batches = zip(random.choice(991, 200, replace=False) + 10, *random.integers(2, 9, (3, 200)), strict=True)
        pairs = [(values(count, m, k, dtype=dtype), values(count, k, n, dtype=dtype)) for count, m, n, k in batches]
        each_once(f"{dtype}, 200 batches of tiny matrices", pairs, sample)


def small():
    a, b, bias, x = values(16, 16), values(16, 16), values(16), values(4, 4)
    plain, biased = ag.plan(a, b), ag.plan(a, b, bias=bias)
    for name, ours, theirs in [
        ("4^3 matmul", lambda: ag.matmul(x, x), lambda: x @ x),
        ("16^3 gemm with a bias", lambda: ag.gemm(a, b, bias=bias), lambda: a @ b + bias),
        ("16^3 gemm with alpha", lambda: ag.gemm(a, b, alpha=0.5), lambda: 0.5 * (a @ b)),
        (
            "16^3 gemm with a tanh epilogue",
            lambda: ag.gemm(a, b, epilogue=lambda x: np.tanh(x)),
            lambda: np.tanh(a @ b),
        ),
        ("16^3 through a plan", lambda: plain(a, b), lambda: a @ b),
        ("16^3 through a plan, with a bias", lambda: biased(a, b, bias=bias), lambda: a @ b + bias),
    ]:
        np.testing.assert_allclose(ours(), theirs(), rtol=1e-4, atol=1e-4)
        report(name, ours, theirs, calls=5000)


def einsum():
    for subscripts in ("ij,jk->ik", "ij,ij->", "ij,jk,kl->il", "ii->", "ij->ji"):
        arguments = subscripts, *(values(4, 4) for _ in subscripts.split(","))
        np.testing.assert_allclose(ag.einsum(*arguments), np.einsum(*arguments), rtol=1e-4, atol=1e-4)
        report(f"4x4 {subscripts}", lambda x=arguments: ag.einsum(*x), lambda x=arguments: np.einsum(*x), calls=5000)


def compare_models(name, model, x, trains, forward=None, **schedule):
    import torch

    from anygemm.torch import swap_linears

    swapped, gradient = swap_linears(copy.deepcopy(model)), torch.randn_like(model(x))
    x.requires_grad_(trains)

    def step(layers, run):
        leaves = [x, *layers.parameters()]

        def train():
            for leaf in leaves:
                leaf.grad = None
            run(x).backward(gradient)
            return x.grad

        return train if trains else lambda: run(x)

    ours, theirs = step(swapped, (lambda x: forward(swapped, x)) if forward else swapped), step(model, model)
    with torch.set_grad_enabled(trains):
        torch.testing.assert_close(ours(), theirs(), rtol=2e-2, atol=2e-2)
        report(name + ", forward and backward" * trains, ours, theirs, **schedule)


def layers():
    import torch
    from torch import nn

    class LoRA(nn.Module):
        def __init__(self, width, rank):
            super().__init__()
            self.base = nn.Linear(width, width).requires_grad_(False)
            self.down, self.up = nn.Linear(width, rank, bias=False), nn.Linear(rank, width, bias=False)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    def fused(model, x):
        return ag.gemm(x, model[0].weight.T, bias=model[0].bias, activation="gelu")

    compare_models("Linear 1x64x64", nn.Linear(64, 64), torch.randn(1, 64), False, calls=2000)
    mlp = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256))
    compare_models("MLP 256-256-256, batch 32", mlp, torch.randn(32, 256), True, calls=100)
    for trains in (False, True):
        compare_models("LoRA, rank 8 on 1024, 512 rows", LoRA(1024, 8), torch.randn(512, 1024), trains, calls=5)
    gelu = nn.Sequential(nn.Linear(1024, 4096), nn.GELU())
    compare_models("Linear + GELU, 1024 to 4096, 512 rows", gelu, torch.randn(512, 1024), True, fused, calls=2)


def cuda():
    """The host's time. There are so few calls in a round that the launch queue never fills."""
    import torch

    schedule = {"calls": 100, "rounds": 40, "before": torch.cuda.synchronize}
    layer = torch.nn.Linear(256, 256, device="cuda", dtype=torch.bfloat16)
    a, b = (torch.randn(256, 256, device="cuda", dtype=torch.bfloat16) / 4 for _ in range(2))
    for name, ours, theirs in [
        ("matmul", lambda: ag.matmul(a, b), lambda: torch.mm(a, b)),
        ("gemm with a tanh epilogue", lambda: ag.gemm(a, b, epilogue=lambda x: np.tanh(x)), lambda: torch.tanh(a @ b)),
    ]:
        torch.testing.assert_close(ours(), theirs(), rtol=2e-2, atol=2e-2)
        report(f"CUDA {name}", ours, theirs, **schedule)
    for trains in (False, True):
        compare_models("CUDA Linear", layer, a.clone(), trains, **schedule)


if __name__ == "__main__":
    groups = {group.__name__: group for group in (shapes, small, einsum, layers, cuda)}
    for name in sys.argv[1:] or ["shapes", "small", "einsum", "layers"]:
        groups[name]()
