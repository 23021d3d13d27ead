"""Tokens a second of google/flan-t5-small on the CPU, before and after `swap_linears`. Needs transformers."""

import argparse
import copy

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from anygemm.profiler.clock import Schedule
from anygemm.profiler.timing import compare
from anygemm.torch import swap_linears

NAME = "google/flan-t5-small"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, nargs="+", default=[1, 16])
parser.add_argument("--tokens", type=int, default=16)
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--int8", action="store_true", help="also time int8 weights with int8 rows")
arguments = parser.parse_args()

tokenizer, original = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)
models = {"original": original, "swapped": swap_linears(copy.deepcopy(original))}
if arguments.int8:
    models["int8"] = swap_linears(copy.deepcopy(original), weights="int8", precision="int8")
lengths = {"min_new_tokens": arguments.tokens, "max_new_tokens": arguments.tokens}

for batch in arguments.batch:
    prompts = [f"Translate to German: The {number + 2} houses by the river are wonderful." for number in range(batch)]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    tokens = {}

    def generate(name, inputs=inputs, tokens=tokens):
        tokens[name] = models[name].generate(**inputs, **lengths, do_sample=False)

    works = {name: lambda turn, name=name: generate(name) for name in models}
    timings = compare(works, schedule=Schedule(iterations=arguments.rounds, rounds=arguments.rounds))
    for name, timing in timings.items():
        ratio, agrees = timings["original"].seconds / timing.seconds, tokens[name].equal(tokens["original"])
        print(
            f"batch {batch:2}, {torch.get_num_threads()} threads, {name:8}"
            f" {batch * arguments.tokens / timing.seconds:6.1f} tokens/s (spread {timing.spread:.0%})"
            f" {ratio:.2f}x, same tokens: {agrees}"
        )
