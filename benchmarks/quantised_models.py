"""Whole language models after `swap_linears`. Name the parts to run. Needs transformers.

decode      SmolLM2-135M-Instruct on the CPU: tokens a second, and the memory of its linear layers
perplexity  the same model, on the first 8,192 tokens of Python's language reference
graphs      a Llama of 1.2 billion random weights on a CUDA GPU: one token's step, replayed from a graph
compiled    the same, after torch.compile has fused its other operations
"""

import copy
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM, StaticCache

from anygemm.profiler.clock import Schedule
from anygemm.profiler.timing import compare
from anygemm.torch import swap_linears

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIANTS = {
    "int8": {"weights": "int8"},
    "int8, int8 rows": {"weights": "int8", "precision": "int8"},
    "int4": {"weights": "int4"},
    "int4, groups of 32": {"weights": "int4", "group": 32},
    "int4, int8 rows": {"weights": "int4", "precision": "int8"},
    "nf4, groups of 64": {"weights": "nf4", "group": 64},
}


def with_variants(model, names=VARIANTS):
    return {"float": model} | {name: swap_linears(copy.deepcopy(model), **VARIANTS[name]) for name in names}


def report(timings, tokens, models):
    for name, (seconds, spread) in timings.items():
        held = sum(each.nbytes for each in models[name].parameters())
        print(
            f"{name:20}{tokens / seconds:7.1f} tokens/s ±{spread:.0%} {timings['float'].seconds / seconds:5.2f}x"
            f"  parameters {held / 1e6:.0f} MB"
        )


def decode(tokens=32):
    models = with_variants(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))
    prompt = AutoTokenizer.from_pretrained(NAME)("The three laws of motion are", return_tensors="pt")
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "do_sample": False}
    works = {name: lambda turn, model=model: model.generate(**prompt, **options) for name, model in models.items()}
    report(compare(works, schedule=Schedule(iterations=5, rounds=5)), tokens, models)


def perplexity():
    text = "".join(topics[name] for name in sorted(topics))[:60_000]
    passages = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[0, :8192].view(-1, 1, 1024)
    for name, model in with_variants(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)).items():
        print(f"{name:20}{torch.stack([model(each, labels=each).loss for each in passages]).mean().exp():7.2f}")


def graphs(compiled=False):
    config = LlamaConfig(
        vocab_size=128256, hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_key_value_heads=8
    )
    with torch.device("cuda"):
        models = with_variants(
            LlamaForCausalLM(config).bfloat16().eval(), ["int4"] if compiled else ["int8, int8 rows", "int4"]
        )
        token, position, mask = torch.tensor([[1]]), torch.tensor([[64]]), torch.ones(1, 1, 1, 128, dtype=torch.bool)

    def step_of(model):
        cache = StaticCache(config, max_cache_len=128)
        model(token, attention_mask=mask, position_ids=position, past_key_values=cache)  # which allocates it
        model = torch.compile(model) if compiled else model

        def step(turn):
            model(token, attention_mask=mask, position_ids=position, past_key_values=cache)
            torch._foreach_zero_([layer.cumulative_length for layer in cache.layers])  # so that it never fills

        return step

    schedule = Schedule(iterations=36, back_to_back=True)
    report(compare({name: step_of(model) for name, model in models.items()}, "cuda", schedule), 1, models)


with torch.no_grad():
    for part in sys.argv[1:] or sys.exit(__doc__):
        {"decode": decode, "perplexity": perplexity, "graphs": graphs, "compiled": lambda: graphs(True)}[part]()
