"""Whole language models after `swap_linears`. Name the parts to run. Needs transformers.

decode      SmolLM2-135M on the CPU: tokens generated in a second, and the memory of the parameters
prefill     the same model reading a prompt of 512 tokens
t5          flan-t5-small on the CPU, generating for batches of 1 and of 16
graphs      a Llama of 1.5 billion weights on a CUDA GPU: one token's step, replayed from a graph
plain       the same Llama through `generate`, with nothing compiled

The models have random weights, whose values do not affect the speed.
"""

import copy
import functools
import sys
import timeit

import torch
import transformers
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

from anygemm.call.precompile import wait_for_compilers
from anygemm.profiler.clock import Schedule
from anygemm.profiler.timing import compare
from anygemm.torch import swap_linears

SMOLLM2 = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)
FLAN_T5 = transformers.T5Config(
    d_ff=1024, num_layers=8, num_heads=6, feed_forward_proj="gated-gelu", decoder_start_token_id=0
)
VARIANTS = {
    "int8": {"weights": "int8"},
    "int8, int8 rows": {"weights": "int8", "precision": "int8"},
    "int4": {"weights": "int4"},
    "int4, groups of 128": {"weights": "int4", "group": 128},
    "int4, int8 rows": {"weights": "int4", "precision": "int8"},
    "nf4": {"weights": "nf4"},
}


def with_variants(model, names=VARIANTS):
    return {"float": model} | {name: swap_linears(copy.deepcopy(model), **VARIANTS[name]) for name in names}


def on_the_cpu(model, names):
    """Adds the model in bfloat16 if the CPU has instructions for that type, as it is then the peer to beat."""
    models = with_variants(model.eval(), names) | {"float, swapped": swap_linears(copy.deepcopy(model))}
    if torch.cpu._is_avx512_bf16_supported():
        models["bfloat16"] = copy.deepcopy(model).bfloat16()
        models["bfloat16, swapped"] = swap_linears(copy.deepcopy(models["bfloat16"]))
    return models


def report(timings, tokens, models):
    peers = [name for name in ("float", "bfloat16") if name in timings]
    for name, (seconds, spread) in timings.items():
        held = sum(each.nbytes for each in models[name].parameters())
        ratios = "".join(f" {timings[peer].seconds / seconds:5.2f}x of {peer}" for peer in peers)
        print(f"{name:20}{tokens / seconds:7.1f} tokens/s ±{spread:3.0%}{ratios}  parameters {held / 1e6:.0f} MB")


def time_models(models, run, tokens):
    works = {name: lambda turn, model=model: run(model) for name, model in models.items()}
    report(compare(works, schedule=Schedule(iterations=5, rounds=5)), tokens, models)


def generate(models, batch, tokens):
    prompts = torch.randint(3, 30_000, (batch, 12))
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "attention_mask": torch.ones_like(prompts)}
    time_models(models, lambda model: model.generate(prompts, do_sample=False, **options), batch * tokens)


def decode():
    generate(on_the_cpu(LlamaForCausalLM(SMOLLM2), VARIANTS), 1, 32)


def prefill(tokens=512):
    models, prompt = on_the_cpu(LlamaForCausalLM(SMOLLM2), ["int4", "int4, int8 rows"]), torch.arange(tokens)[None]
    time_models(models, lambda model: model(prompt, logits_to_keep=1), tokens)


def t5():
    model = transformers.T5ForConditionalGeneration(FLAN_T5)
    model.lm_head = copy.deepcopy(model.lm_head)  # flan-t5 does not tie its output layer to the embedding
    models = on_the_cpu(model, ["int8, int8 rows"])
    for batch in (1, 16):
        print(f"a batch of {batch}")
        generate(models, batch, 16)


def llama():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    return LlamaForCausalLM(LlamaConfig(vocab_size=128256, **sizes)).bfloat16().eval()


def graphs():
    with torch.device("cuda"):
        models = with_variants(llama(), ["int8", "int4", "int4, groups of 128"])
        token, position, mask = torch.tensor([[1]]), torch.tensor([[64]]), torch.ones(1, 1, 1, 128, dtype=torch.bool)

    def step_of(model):
        cache = StaticCache(model.config, max_cache_len=128)
        model(token, attention_mask=mask, position_ids=position, past_key_values=cache)  # which allocates it

        def step(turn):
            model(token, attention_mask=mask, position_ids=position, past_key_values=cache)
            torch._foreach_zero_([layer.cumulative_length for layer in cache.layers])  # so that it never fills

        return step

    schedule = Schedule(iterations=36, back_to_back=True)
    report(compare({name: step_of(model) for name, model in models.items()}, "cuda", schedule), 1, models)


def plain(tokens=100):
    with torch.device("cuda"):
        models, prompt = with_variants(llama(), ["int4"]), torch.arange(3, 15)[None]
    options = {"min_new_tokens": tokens, "max_new_tokens": tokens, "attention_mask": torch.ones_like(prompt)}
    for name, model in models.items():
        call = functools.partial(model.generate, prompt, do_sample=False, **options)
        first = timeit.timeit(call, number=1)
        wait_for_compilers()  # which are preparing kernels for other numbers of rows
        seconds = timeit.timeit(lambda call=call: call().tolist(), number=1)
        print(f"{name:8}{tokens / seconds:7.1f} tokens/s, after a first call of {first:.1f} s")


with torch.no_grad():
    parts = {part.__name__: part for part in (decode, prefill, t5, graphs, plain)}
    for name in sys.argv[1:] or sys.exit(__doc__):
        parts[name]()
