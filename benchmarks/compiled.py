"""Models under `torch.compile(backend="anygemm")` on a CUDA GPU, beside plain `torch.compile`. Name the parts to run.

bert        BERT-base inference, 128 x 512
gpt2        GPT-2 training, 16 x 1024, under autocast and with AdamW; also with a padded vocabulary, and swapped
curve       GPT-2's loss over 200 steps
llama       the forward and backward passes of a Llama of 1.2 billion weights, 4 x 2048
decode      one token's step of that Llama, replayed from a CUDA graph
generate    the whole of `generate` for that Llama, with the static cache, for 100 tokens
compiling   the first step of BERT and of GPT-2, with Inductor's caches empty and anygemm's kernels on disk
others      each of the OTHERS below, which can also be named singly. Those from timm need it installed.

The weights are random, and attention has a causal flag in place of a dense mask. Each line gives a step's time, and
its speed over the first line's.
"""

import copy
import functools
import itertools
import sys
import time
import timeit
from pathlib import Path

import torch
import transformers
from torch._inductor.utils import fresh_cache
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, StaticCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from anygemm.compiler.backend import backend
from anygemm.profiler.clock import Clock, Schedule
from anygemm.profiler.timing import Runner, compare, interleave
from anygemm.runtimes.registry import runtime_for
from anygemm.torch import swap_linears

transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)  # no mask is built for an unknown name
torch._dynamo.config.recompile_limit = 64  # each variant of a model compiles the same functions again
BACKENDS = {"inductor": "inductor", "anygemm": backend}
LLAMA = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA |= {"num_key_value_heads": 8, "tie_word_embeddings": True}
DECODER = {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
DECODER |= {"num_attention_heads": 16}
# Each has its settings, the shape of its input, and whether it is trained. Most have four layers, to compile quickly.
OTHERS = {
    "vit": ({"num_hidden_layers": 4}, (128, 3, 224, 224), True),
    "roberta": ({"num_hidden_layers": 4, "vocab_size": 50265}, (32, 256), True),
    "deberta-v2": ({"num_hidden_layers": 4}, (16, 512), False),
    "modernbert": ({"num_hidden_layers": 4}, (16, 1024), False),
    "qwen3": ({**DECODER, "num_key_value_heads": 4}, (8, 1024), False),
    "gemma": ({**DECODER, "num_key_value_heads": 16, "head_dim": 64}, (8, 1024), True),
    "gpt_neox": (DECODER, (8, 1024), True),
    "timm/convnext_tiny": ({"depths": (1, 1, 3, 1)}, (128, 3, 224, 224), False),
    "timm/swin_tiny_patch4_window7_224": ({"depths": (1, 1, 2, 1)}, (128, 3, 224, 224), False),
    "timm/mixer_b16_224": ({}, (128, 3, 224, 224), False),
}


def timed(steps, is_replayed):
    """Times steps in alternation. Unless they are replayed from a CUDA graph, the host's time counts too."""
    if is_replayed:
        return compare(steps, "cuda", Schedule(iterations=36, back_to_back=True))
    clock, schedule = Clock(runtime_for("cuda")), Schedule(duration=2, rounds=21, warmup=2)
    clock.timer = lambda work, calls, _: functools.partial(wall_seconds, work, calls)
    return dict(zip(steps, interleave([Runner(step, clock, schedule) for step in steps.values()]), strict=True))


def wall_seconds(step, calls, _):
    step(0)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for turn in range(calls):
        step(turn)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def report(title, steps, is_replayed=False):
    for step in steps.values():
        step(0)
    timings = timed(steps, is_replayed)
    peer = next(iter(timings.values())).seconds
    for name, (seconds, spread) in timings.items():
        print(f"{title:16.16} {name:20}{seconds * 1e3:8.3f} ms ±{spread:3.0%} {peer / seconds:5.2f}x", flush=True)


def made(kind, maker=AutoModel, attention="unmasked", **settings):
    torch.manual_seed(0)
    with torch.device("cuda"):
        return maker.from_config(AutoConfig.for_model(kind, **settings), attn_implementation=attention)


def inference(model, compiler, *inputs):
    fast = torch.compile(model.eval(), backend=compiler)
    return torch.no_grad()(lambda turn: fast(*inputs))


def training(model, compiler, loss_of, optimiser=None):
    """Returns a function that runs one step, and returns its loss. Only the loss leaves the compiled graph."""
    fast = torch.compile(loss_of, backend=compiler)

    def step(turn):
        with torch.autocast("cuda", torch.bfloat16, enabled=bool(optimiser)):
            loss = fast(model)
        loss.backward()
        if optimiser:
            optimiser.step()
        model.zero_grad()
        return loss.detach()

    return step


def language_loss(tokens, model):
    return model(tokens, labels=tokens, use_cache=False).loss


def bert():
    model, tokens = made("bert").bfloat16(), torch.randint(30_000, (128, 512), device="cuda")
    report("bert", {name: inference(model, compiler, tokens) for name, compiler in BACKENDS.items()})


def gpt2_step(compiler, tokens, vocab_size=50257, change=lambda model: model):
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = change(made("gpt2", AutoModelForCausalLM, vocab_size=vocab_size, **dropouts))
    model.loss_type = "ForCausalLM"  # or else transformers logs a warning, which splits the graph in two
    optimiser = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    return training(model, compiler, functools.partial(language_loss, tokens), optimiser)


def gpt2():
    tokens = torch.randint(50_000, (16, 1024), device="cuda")
    steps = {name: gpt2_step(compiler, tokens) for name, compiler in BACKENDS.items()}
    steps["inductor, padded"] = gpt2_step("inductor", tokens, 50304)
    steps["inductor, swapped"] = gpt2_step("inductor", tokens, change=swap_linears)
    report("gpt2", steps)


def curve():
    """Trains on the bytes of one of transformers' source files."""
    text = torch.tensor(list(Path(transformers.modeling_utils.__file__).read_bytes()), device="cuda")
    tokens = torch.zeros(16, 1024, dtype=torch.long, device="cuda")
    for name, compiler in BACKENDS.items():
        step, losses = gpt2_step(compiler, tokens), []
        for turn in range(200):
            starts = torch.randint(len(text) - 1024, (16, 1), generator=torch.Generator().manual_seed(turn))
            tokens.copy_(text[starts + torch.arange(1024)])
            losses.append(step(turn))
        print(f"{name:10}", *(f"{mean:.4f}" for mean in torch.stack(losses).view(10, -1).mean(1)), flush=True)


def llama():
    model = made("llama", AutoModelForCausalLM, **LLAMA).bfloat16()
    loss = functools.partial(language_loss, torch.randint(100_000, (4, 2048), device="cuda"))
    report("llama", {name: training(model, compiler, loss) for name, compiler in BACKENDS.items()})


@torch.no_grad()
def decoding(model, compiler, **options):
    with torch.device("cuda"):
        token, position, mask = torch.tensor([[1]]), torch.tensor([[64]]), torch.ones(1, 1, 1, 128, dtype=torch.bool)
    cache = StaticCache(model.config, max_cache_len=128)
    model(token, attention_mask=mask, position_ids=position, past_key_values=cache)  # which allocates it
    fast = torch.compile(model, backend=compiler, options=options)

    @torch.no_grad()
    def step(turn):
        logits = fast(token, attention_mask=mask, position_ids=position, past_key_values=cache).logits
        torch._foreach_zero_([layer.cumulative_length for layer in cache.layers])  # so that it never fills
        return logits

    return step


def decode():
    model = made("llama", AutoModelForCausalLM, "sdpa", **LLAMA).bfloat16().eval()
    packed = swap_linears(copy.deepcopy(model), weights="int4")
    steps = {
        "inductor, tuned": decoding(model, "inductor", coordinate_descent_tuning=True),
        "inductor": decoding(model, "inductor"),
        "anygemm": decoding(model, backend),
        "inductor, int4": decoding(packed, "inductor"),
        "anygemm, int4": decoding(packed, backend),
        "anygemm, int4, tuned": decoding(packed, backend, coordinate_descent_tuning=True),
    }
    report("decode", steps, is_replayed=True)


def generate():
    model = made("llama", AutoModelForCausalLM, "sdpa", **LLAMA).bfloat16().eval()
    packed, prompt = swap_linears(copy.deepcopy(model), weights="int4"), torch.arange(3, 15, device="cuda")[None]
    options = {"max_new_tokens": 100, "eos_token_id": None, "attention_mask": torch.ones_like(prompt)}

    def step(model, compiler):
        model, config = copy.deepcopy(model), transformers.CompileConfig(backend=compiler)
        return lambda turn: model.generate(prompt, cache_implementation="static", compile_config=config, **options)

    steps = {name: step(model, compiler) for name, compiler in BACKENDS.items()}
    report("generate", steps | {f"{name}, int4": step(packed, compiler) for name, compiler in BACKENDS.items()})


def compiling(names=("bert", "gpt2")):
    tokens = {"bert": (128, 512), "gpt2": (16, 1024)}
    for name, (label, compiler) in itertools.product(names, [("warming up", backend), *BACKENDS.items()]):
        data = torch.randint(30_000, tokens[name], device="cuda")
        step = inference(made(name).bfloat16(), compiler, data) if name == "bert" else gpt2_step(compiler, data)
        torch.compiler.reset()
        with fresh_cache():
            print(f"{name:16} {label:20}{timeit.timeit(functools.partial(step, 0), number=1):6.1f} s", flush=True)


def other(name):
    settings, shape, is_trained = OTHERS[name]
    if name.startswith("timm/"):
        import timm

        model = timm.create_model(name := name.removeprefix("timm/"), **settings).cuda()
    else:
        model = made(name, attention={"deberta-v2": "eager", "modernbert": "sdpa"}.get(name, "unmasked"), **settings)
    model, data = model.bfloat16(), torch.randint(3, 30_000, shape, device="cuda")
    data = data if len(shape) == 2 else (data / 15_000 - 1).bfloat16()

    def step(compiler):
        if is_trained:
            return training(model.train(), compiler, lambda model: model(data)[0].float().sin().mean())
        return inference(model, compiler, data)

    report(name, {label: step(compiler) for label, compiler in BACKENDS.items()})


PARTS = {part.__name__: part for part in (bert, gpt2, curve, llama, decode, generate, compiling)}
PARTS |= {name: functools.partial(other, name) for name in OTHERS} | {"others": lambda: list(map(other, OTHERS))}

if __name__ == "__main__":
    for part in sys.argv[1:] or sys.exit(__doc__):
        PARTS[part]()
