"""Times 4-bit weights with bfloat16 rows on a CUDA GPU, beside PyTorch's int4, plain bfloat16 and bitsandbytes."""

import itertools
import sys

import bitsandbytes
import torch

import anygemm as ag
from anygemm.profiler.timing import compare

K, GROUP = 4096, 128
ROTATED_BYTES = 120 << 20  # of 4-bit weights: more than twice the L2 cache


def rotating(function, copies):
    return lambda turn, x: function(x, copies[turn % len(copies)])


def int4_contenders(n, count):
    """All three hold the same values."""
    codes = torch.randint(16, (n, K), device="cuda", dtype=torch.int32)
    scales = (0.01 + 0.01 * torch.rand(K // GROUP, n, device="cuda")).bfloat16()
    pairs = (codes[:, ::2] | codes[:, 1::2] << 4).byte()
    eights = torch.full((K // GROUP, n // 2), 0x88, device="cuda", dtype=torch.uint8).view(torch.int32)
    first = ag.Quantized.from_gptq(pairs.view(torch.int32).T, eights, scales, version=2)
    ours = [ag.to_device(ag.to_device(first.T, "cpu"), "cuda") for _ in range(count)]
    theirs = [torch._convert_weight_to_int4pack(pairs << 4 | pairs >> 4, 8) for _ in ours]
    factors = torch.stack([scales, torch.zeros_like(scales)], -1)
    floats = first.dequantize().bfloat16()
    return {
        "anygemm": rotating(ag.matmul, ours),
        "bfloat16": rotating(torch.matmul, [floats.clone().T for _ in range(4)]),
        "int4pack": rotating(lambda x, w: torch._weight_int4pack_mm(x, w, GROUP, factors), theirs),
    }


def nf4_contenders(n, count):
    floats = torch.randn(n, K, device="cuda", dtype=torch.bfloat16)
    theirs = [bitsandbytes.functional.quantize_4bit(floats, quant_type="nf4") for _ in range(count)]
    first = ag.to_device(ag.Quantized.from_nf4(theirs[0][0], theirs[0][1].absmax, (n, K)).T, "cpu")
    return {
        "anygemm": rotating(ag.matmul, [ag.to_device(first, "cuda") for _ in theirs]),
        "bitsandbytes": rotating(lambda x, w: bitsandbytes.matmul_4bit(x, w[0].T, w[1]), theirs),
    }


for (name, make), n in itertools.product({"int4": int4_contenders, "nf4": nf4_contenders}.items(), (14336, 4096)):
    contenders = make(n, -(-ROTATED_BYTES // (n * K // 2)))
    for m in (1, 16, 64, 256, 4096):
        x = torch.randn(m, K, device="cuda", dtype=torch.bfloat16)
        works = {label: lambda turn, x=x, f=f: f(turn, x) for label, f in contenders.items()}
        ours, *others = (work(0).float() for work in works.values())
        if not all((ours - each).norm() <= 0.01 * each.norm() for each in others):
            sys.exit(f"{name}: the results differ")
        timings = compare(works, "cuda")
        ratio = min(each.seconds for each in list(timings.values())[1:]) / timings["anygemm"].seconds
        times = "  ".join(f"{label} {each.seconds * 1e6:.1f} us ±{each.spread:.0%}" for label, each in timings.items())
        print(f"{name} {m:4}x{n}x{K} {ratio:5.2f}x  {times}", flush=True)
