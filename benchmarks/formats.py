"""Times each format of weights beside int4, on the device that is named: cpu or cuda. Needs PyTorch and gguf.

On CUDA it also times float8 weights with precision="fp8" beside bfloat16 in PyTorch.
"""

import itertools
import pickle
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import torch

import anygemm as ag
from anygemm.profiler.timing import compare

K = 4096
ROTATED_BYTES = 120 << 20  # of 4-bit weights: more than twice the last cache


def from_gguf(name, n):
    """Returns random codes whose float16 factors are all 0.001."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(256, size=(n, K // weights, size), dtype=np.uint8)
    blocks[..., :2].view(np.float16)[...] = 0.001
    return ag.Quantized.from_gguf(SimpleNamespace(tensor_type=kind, shape=(K, n), data=blocks))


def formats(n, device):
    floats = torch.randn(n, K, device=device)
    made = {"int4": ag.quantize(floats, "int4"), "int4/32": ag.quantize(floats, "int4", 32)}
    made |= {name: ag.quantize(floats, name) for name in ("mxfp4", "nvfp4", "nf4", "int8", "fp8")}
    return made | {name: from_gguf(name, n) for name in ("IQ4_NL", "IQ4_XS")}


def copies(weights, device):
    """Returns enough copies that each product's weights come from memory."""
    count = -(-ROTATED_BYTES // (weights.shape[0] * K // 2))
    return [ag.to_device(pickle.loads(pickle.dumps(weights.T)), device) for _ in range(count)]


def check(result, x, weights, tolerance):
    expected = x.float() @ torch.as_tensor(ag.to_device(weights, "cpu").dequantize()).to(x.device).T
    if not (result.float() - expected).norm() <= tolerance * expected.norm():
        sys.exit(f"{weights}: the result is wrong")


def beside_int4(device):
    on_cpu = device == "cpu"
    for n in (4096,) if on_cpu else (14336, 4096):
        made = formats(n, device)
        rotated = {name: copies(weights, device) for name, weights in made.items()}
        for precision, m in itertools.product(["ieee", "int8"][: 1 + on_cpu], (1, 16, 64, 512 if on_cpu else 4096)):
            x = torch.randn(m, K, device=device, dtype=torch.float32 if on_cpu else torch.bfloat16)
            works = {
                name: lambda turn, x=x, each=each, p=precision: ag.matmul(x, each[turn % len(each)], precision=p)
                for name, each in rotated.items()
            }
            for name, work in works.items():
                check(work(0), x, made[name], 0.01)
            timings = compare(works, device)
            ratios = "  ".join(
                f"{name} {timings['int4'].seconds / each.seconds:.2f}x" for name, each in timings.items()
            )
            spread = max(each.spread for each in timings.values())
            print(
                f"{m:4}x{n}x{K} {precision} {timings['int4'].seconds * 1e6:7.1f} us ±{spread:.0%}  {ratios}", flush=True
            )


def rounded_rows():
    for n, m in itertools.product((14336, 4096), (64, 256, 1024, 4096)):
        floats, x = (torch.randn(rows, K, device="cuda", dtype=torch.bfloat16) for rows in (n, m))
        weights = ag.quantize(floats, "fp8")
        ours, theirs = copies(weights, "cuda"), [floats.clone().T for _ in range(4)]
        works = {
            "fp8 rows": lambda turn, x=x, ours=ours: ag.matmul(x, ours[turn % len(ours)], precision="fp8"),
            "bfloat16 rows": lambda turn, x=x, ours=ours: ag.matmul(x, ours[turn % len(ours)]),
            "torch": lambda turn, x=x, theirs=theirs: x @ theirs[turn % 4],
        }
        check(works["fp8 rows"](0), x, weights, 0.04)
        timings = compare(works, "cuda")
        times = "  ".join(f"{name} {each.seconds * 1e6:.1f} us ±{each.spread:.0%}" for name, each in timings.items())
        print(f"{m:4}x{n}x{K} {timings['torch'].seconds / timings['fp8 rows'].seconds:.2f}x  {times}", flush=True)


if __name__ == "__main__":
    beside_int4(device := sys.argv[1] if sys.argv[1:] else sys.exit(__doc__))
    if device == "cuda":
        rounded_rows()
