"""Times our attention and PyTorch's on the CPU, and says which calls `accelerate` would leave to PyTorch."""

import functools
import statistics
import timeit
from unittest import mock

import torch

import anygemm as ag
from anygemm.takeover import rules

# The sequences, heads, tokens and depth, and the kind of mask.
CASES = [
    (4, 12, 64, 64, ""),
    (32, 12, 128, 32, "padding"),
    (1, 12, 197, 64, ""),
    (8, 12, 197, 64, ""),
    (1, 12, 512, 64, ""),
    (1, 8, 1024, 128, "causal"),
    (1, 8, 1500, 64, ""),
]


def seconds(call):
    call(), call()
    return statistics.median(timeit.repeat(call, number=2, repeat=7)) / 2


for dtype in (torch.float32, torch.bfloat16):
    for sequences, heads, tokens, depth, kind in CASES:
        tensors = torch.randn(3, sequences, tokens, heads, depth, dtype=dtype).transpose(2, 3)
        mask = torch.rand(sequences, 1, 1, tokens) > 0.2 if kind == "padding" else None
        attention = torch.nn.functional.scaled_dot_product_attention
        call, rounds = functools.partial(attention, *tensors, mask, is_causal=kind == "causal"), []
        for _ in range(3):
            theirs, expected = seconds(call), call()
            with mock.patch.object(rules, "torch_attention", lambda *_: rules.Ruling(True, "")), ag.accelerate():
                rounds.append((seconds(call), theirs))
                torch.testing.assert_close(call(), expected, rtol=0, atol=1e-4 if dtype == torch.float32 else 4e-2)
        with ag.accelerate() as run:
            call()
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        case = f"{dtype} {sequences} x {heads} x {tokens} x {depth} {kind}"
        print(
            f"{case:48} {1e3 * ours:7.2f} ms {1e3 * theirs:7.2f} ms {theirs / ours:5.2f}x", "" if run.taken else "left"
        )
