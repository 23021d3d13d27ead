"""The perplexity of quantised language models, beside other ways of rounding them. Needs the extra [transformers].

Name the models to download, or none for three small ones. The text is Python's language reference, or a file given as
--text. Up to 16,384 of its tokens are scored, in passages of 1,024.

Each row also gives the mean KL divergence from the float model's predictions, which varies less by chance than a
perplexity does.
"""

import argparse
import copy
import functools
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anygemm as ag
from anygemm.torch import swap_linears

NAMES = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "EleutherAI/pythia-160m"]


def by_gguf(name):
    kind = gguf.GGMLQuantizationType[name]
    return lambda weight: torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))


def by_anygemm(name, group):
    return lambda weight: ag.quantize(weight, name, group).dequantize()


def plainly(weight, group=32, seed=None):
    """Rounds as "int4" does, but takes each scale from the group's extremes.

    With a seed, each scale moves at random by up to 1%. That rounds as well, and so shows how much is chance.
    """
    groups = weight.reshape(-1, group)
    lowest, highest = groups.amin(1, True).clamp(max=0), groups.amax(1, True).clamp(min=0)
    moves = 0 if seed is None else torch.rand(lowest.shape, generator=torch.Generator().manual_seed(seed)) - 0.5
    scales = ((highest - lowest) / 15 * (1 + moves / 50)).bfloat16().float().clamp(min=1e-30)
    zeros = (-lowest / scales).round()
    return ((((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales).view_as(weight)


def with_sinq(rounding):
    """Balances the rows and columns before rounding, as SINQ does. A product would have to scale its input to match."""

    def balanced(weight):
        rows, columns = torch.ones(len(weight), 1), torch.ones(weight.shape[1])
        for _ in range(6):
            rows = rows * (weight / rows / columns).square().mean(1, True).sqrt().clamp(min=1e-12)
            columns = columns * (weight / rows / columns).square().mean(0).sqrt().clamp(min=1e-12)
        columns = (columns / columns.median()).clamp(0.1, 10)
        return rounding(weight / columns) * columns

    return balanced


def simulated(rounding, for_output=by_anygemm("int8", 128)):  # noqa: B008
    """Returns a function that rounds a model's weights, and leaves them as floats."""

    def apply(model):
        for layer in model.modules():
            if type(layer).__name__ in ("Linear", "Conv1D"):
                weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
                weight.copy_((for_output if layer is model.get_output_embeddings() else rounding)(weight.contiguous()))
        return model

    return apply


def swapped(weights, **options):
    return lambda model: swap_linears(model, weights=weights, **options)


COMMON = {
    "Q4_0, with a Q8_0 output layer": simulated(by_gguf("Q4_0"), by_gguf("Q8_0")),
    "plain rounding, groups of 32": simulated(plainly),
    **{f"plain rounding, seed {seed}": simulated(functools.partial(plainly, seed=seed)) for seed in range(3)},
    "int4": swapped("int4"),
}
MORE = {
    "int4, int8 rows": swapped("int4", precision="int8"),
    "int4, groups of 64": swapped("int4", group=64),
    "int4, groups of 128": swapped("int4", group=128),
    **{name: swapped(name) for name in ("nf4", "mxfp4", "nvfp4", "fp8", "int8")},
    **{f"SINQ, groups of {group}": simulated(with_sinq(by_anygemm("int4", group))) for group in (32, 128)},
}


def saved_megabytes(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return sum(each.stat().st_size for each in Path(folder).iterdir()) / 1e6


def report(name, variants, text):
    tokens = AutoTokenizer.from_pretrained(name)(text[:120_000], return_tensors="pt").input_ids[0, :16384]
    passages = tokens[: len(tokens) // 1024 * 1024].view(-1, 1, 1024)
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = [original(each).logits[0].log_softmax(-1) for each in passages]
    print(name)
    for label, change in {"float32": lambda model: model, **variants}.items():
        model, losses, divergences = change(copy.deepcopy(original)), [], []
        for passage, reference in zip(passages, expected, strict=True):
            found = reference if label == "float32" else model(passage).logits[0].log_softmax(-1)
            losses.append(-found[:-1].gather(1, passage[0, 1:, None]).mean())
            divergences.append((reference.exp() * (reference - found)).sum(-1).mean())
        size = f"{saved_megabytes(model):6.1f} MB" if hasattr(model, "hf_quantizer") else ""
        perplexity, divergence = torch.stack(losses).mean().exp(), torch.stack(divergences).mean()
        print(f"  {label:32}{perplexity:7.2f}  KL {divergence:.3f} {size}", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*")
parser.add_argument("--text", type=Path)
given = parser.parse_args()
text = given.text.read_text("utf-8") if given.text else "".join(topics[topic] for topic in sorted(topics))
with torch.no_grad():
    for name in given.names or NAMES:
        report(name, COMMON | (MORE if name == NAMES[0] else {}), text)
