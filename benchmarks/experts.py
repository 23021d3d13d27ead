"""A layer of experts, without its router, at the sizes of Qwen3-30B-A3B and gpt-oss-20b. Name the parts to run.

layer       on a CUDA GPU, beside the best of transformers' own implementations, compiled
skewed      the same, with routing in which an eighth of the experts take about three quarters of the tokens
training    forward and backward, in bfloat16
products    the two 4-bit products alone, beside Humming's (pip install humming-kernels)

Each call takes the next of several routings, so that the weights come from memory and not from L2.
"""

import copy
import functools
import itertools
import json
import sys

import torch
import transformers
from transformers.integrations import moe
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from anygemm.ops.experts.layer import Routes, both_products, sorted_choices
from anygemm.profiler.clock import Schedule
from anygemm.profiler.timing import compare
from anygemm.torch import experts, swap_linears
from anygemm.torch.expert_modules import weight_names

# For each model: the class of its experts, its configuration, and its 4-bit format.
MODELS = {
    "Qwen3-30B-A3B": (Qwen3MoeExperts, transformers.Qwen3MoeConfig(num_experts=128, num_experts_per_tok=8), "int4"),
    "gpt-oss-20b": (GptOssExperts, transformers.GptOssConfig(num_local_experts=32, num_experts_per_tok=4), "mxfp4"),
}
SCHEDULE = Schedule(duration=0.05, rounds=5)


@functools.cache
def layers(name):
    """Returns the model's layer as transformers has it, swapped, and in 4 bits."""
    kind, config, format = MODELS[name]
    theirs = kind(config).bfloat16()
    for parameter in theirs.parameters():
        parameter.data.normal_(std=0.02)
    return theirs, swap_linears(copy.deepcopy(theirs)), swap_linears(copy.deepcopy(theirs), weights=format)


def inputs_for(layer, tokens, is_skewed=False):
    """Returns several sets of the layer's arguments."""
    count, config = layer.down_proj.shape[0], layer.config
    favoured = 1.8 * is_skewed * (torch.arange(count) % 8 == 0)
    routings = [(torch.randn(tokens, count) + favoured).topk(config.num_experts_per_tok) for _ in range(16)]
    hidden = torch.randn(tokens, config.hidden_size, dtype=torch.bfloat16)
    return [(hidden, index, scores.softmax(1).bfloat16()) for scores, index in routings]


def peers_for(layer, tokens):
    peers = {"grouped_mm": {}}
    if (
        tokens <= 16
    ):  # This one takes an expert for each choice. The option lets the compiler fuse that into the product.
        peers["batched_mm"] = {"coordinate_descent_tuning": True}
    torch.compiler.reset()
    return {
        name: functools.partial(torch.compile(moe.ALL_EXPERTS_FUNCTIONS[name], dynamic=False, options=options), layer)
        for name, options in peers.items()
    }


def show(label, functions, inputs, peers):
    """Times the functions, and prints how the others compare with the best of the `peers`."""
    works = {name: lambda turn, each=each: each(*inputs[turn % len(inputs)]) for name, each in functions.items()}
    timings = compare(works, "cuda", SCHEDULE)
    best = min(peers, key=lambda name: timings[name].seconds)
    cells = (
        f"{name} {seconds * 1e6:.1f} us ±{spread:.0%}" + f" {timings[best].seconds / seconds:.2f}x" * (name != best)
        for name, (seconds, spread) in timings.items()
        if name == best or name not in peers
    )
    print(f"{label:28}", " | ".join(cells), flush=True)


def check(result, expected, tolerance):
    error = (result.float() - expected.float()).norm() / expected.float().norm()
    assert error < tolerance, error


@torch.no_grad()
def layer(is_skewed=False):
    for name, tokens in itertools.product(MODELS, (16, 256, 8192) if is_skewed else (1, 16, 256, 8192)):
        theirs, floats, packed = layers(name)
        inputs, peers = inputs_for(theirs, tokens, is_skewed), peers_for(theirs, tokens)
        check(floats(*inputs[0]), expected := peers["grouped_mm"](*inputs[0]), 0.02)
        check(packed(*inputs[0]), expected, 0.3)
        show(f"{name}, {tokens}", peers | {"bfloat16": floats, "4-bit": packed}, inputs, peers)


def skewed():
    layer(is_skewed=True)


def training(tokens=8192):
    for name in MODELS:
        theirs, floats, _ = layers(name)

        def stepping(function, module):
            def step(hidden, index, shares):
                learning = hidden.detach().requires_grad_(), shares.detach().requires_grad_()
                result = function(learning[0], index, learning[1])
                return torch.autograd.grad(result, [*learning, *module.parameters()], hidden)

            return step

        steps = {"grouped_mm": stepping(peers_for(theirs, tokens)["grouped_mm"], theirs)}
        steps |= {"eager": stepping(floats, floats), "compiled": stepping(torch.compile(floats, dynamic=False), floats)}
        inputs = inputs_for(theirs, tokens)
        for own, expected in zip(steps["compiled"](*inputs[0]), steps["grouped_mm"](*inputs[0]), strict=True):
            check(own, expected, 0.05)
        show(f"{name}, {tokens}", steps, inputs, ["grouped_mm"])


@functools.cache
def humming_layers(name):
    from humming.layer import HummingLayer

    theirs, made = layers(name)[0], []
    formats = {
        "int4": {"dtype": "uint4", "group_size": 128, "has_zero_point": True},
        "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    }
    for weight in map(theirs.get_parameter, weight_names(theirs)):
        weight = (weight.mT if theirs.is_transposed else weight).detach().contiguous()
        count, n, k = weight.shape
        padding = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128}
        made.append(
            HummingLayer(n, k, dict(formats[MODELS[name][2]]), num_experts=count, torch_dtype=weight.dtype, **padding)
        )
        made[-1].load_from_unquantized(weight)
        made[-1].transform()
    return made


def humming_products(name, inputs, kind):
    """Returns a function of a routing's number that runs both products, with the routing already worked out."""
    from humming.testing.data import generate_moe_tensors
    from humming.tune import get_heuristics_config

    (hidden, index, _), calls = inputs[0], []
    for product in humming_layers(name):
        tuning = get_heuristics_config(product.humming_config, index.numel(), gemm_type=kind)
        top = index.shape[1] if kind == "indexed" and not calls else 1
        rows = hidden.new_empty(index.numel() // top, product.shape_k).normal_()
        options = {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(tuning), "top_k": top}
        names = "expert_layout", "sorted_ids", "expert_ids", "num_tokens_padded"
        tables = (
            generate_moe_tensors(own, product.num_experts, kind, tuning["block_shape"][0]) for _, own, _ in inputs
        )
        calls.append(
            [functools.partial(product, rows, **options, **dict(zip(names, each[1:], strict=True))) for each in tables]
        )
    return lambda number: [call[number]() for call in calls]


@torch.no_grad()
def products():
    for name, tokens in itertools.product(MODELS, (1, 16, 256, 8192)):
        packed = layers(name)[2]
        inputs, count, gate = inputs_for(packed, tokens), packed.down_proj.shape[0], experts.gate_of(packed)
        routes = [Routes.within(sorted_choices(index, count), index, count) for _, index, _ in inputs]
        up, down = (experts.ExpertProduct.of(packed, each).projection("ieee", False) for each in weight_names(packed))

        def ours(number, inputs=inputs, routes=routes, up=up, down=down, gate=gate):
            return both_products(inputs[0][0], routes[number], up, gate, down)

        peers = {kind: humming_products(name, inputs, kind) for kind in ("indexed", "grouped_contiguous")}
        show(f"{name}, {tokens}", peers | {"anygemm": ours}, [(number,) for number in range(len(inputs))], peers)


if __name__ == "__main__":
    torch.set_default_device("cuda")
    parts = {part.__name__: part for part in (layer, skewed, training, products)}
    for part in sys.argv[1:] or sys.exit(__doc__):
        print(part)
        parts[part]()
