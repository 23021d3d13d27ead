"""What the caches and quick paths of docs/internals/architecture.md gain.

Each is timed by a small call with it and without it. Needs PyTorch.
"""

import contextlib
import timeit
from unittest.mock import patch

import numpy as np
import torch

import anygemm as ag
from anygemm.call import cache
from anygemm.compiler.operators import extern_kernels, fused
from anygemm.ops.fused.operation import Fused
from anygemm.torch import operators, swap_linears


class Forgetful(dict):
    def __setitem__(self, key, value):
        pass


def no_generated_call():
    return [
        patch("anygemm.call.fast_path.run", lambda *_: (None, None)),
        patch("anygemm.call.fast_path.learn", lambda *_: False),
    ]


def unkept_operand(held):
    return operators.readable(held.content, held.header).T


a, row, scale, x = np.ones((4, 4), np.float32), np.ones(4, np.float32), 2.0, torch.ones(1, 64)
layer, packed_layer = (swap_linears(torch.nn.Linear(64, 64), weights=weights) for weights in (None, "int4"))


def product():
    return ag.matmul(a, a)


def with_epilogue():
    return ag.gemm(a, a, epilogue=lambda total: np.tanh(total) * scale)


# A call, what is switched off on both sides, and what is switched off on one.
CASES = {
    "plans": (product, no_generated_call(), [patch.object(cache, "plans", Forgetful())]),
    "the generated call": (product, [], no_generated_call()),
    "recorded arguments": (with_epilogue, [], [patch("anygemm.ops.matmul.arguments._recorded", Forgetful())]),
    "an einsum's steps": (
        lambda: ag.einsum("ij,jk", a, a),
        [],
        [patch("anygemm.ops.einsum.pairwise._known", Forgetful())],
    ),
    "the number 1": (lambda: ag.einsum("ij->i", a), [], [patch("anygemm.frameworks.constants._ones", Forgetful())]),
    "an eager layer": (lambda: layer(x), [], [patch("anygemm.torch.layer.eager_linear", lambda *_: None)]),
    "a layer's quantised operand": (
        lambda: packed_layer(x),
        [],
        [patch("anygemm.torch.weight_storage.WeightStorage.operand", unkept_operand)],
    ),
}


def microseconds(call, patches=()):
    with contextlib.ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        timeit.timeit(call, number=3000)  # after which a small product has its plan
        return min(timeit.repeat(call, number=500, repeat=15)) / 500 * 1e6


def report(name, with_it, without):
    print(f"{name:30}{with_it:8.1f} us{without:8.1f} us without")


with torch.no_grad():
    for name, (call, on_both, on_one) in CASES.items():
        report(name, microseconds(call, on_both), microseconds(call, on_both + on_one))
    # A list of no operands is the same call by the general path.
    report("a bias alone", *(microseconds(lambda n=none: ag.gemm(a, a, bias=row, operands=n)) for none in ((), [])))
    tensors, others = (torch.ones(1, 64), torch.ones(64, 64)), (Fused().text(), torch.float32, "ieee", False)
    routes = extern_kernels.anygemm_fused_cpu, fused.default
    report("a compiled graph's call", *(microseconds(lambda run=run: run([*tensors], *others)) for run in routes))
