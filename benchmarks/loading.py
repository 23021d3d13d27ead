"""The cost of getting a model onto quantised kernels. Needs Linux and the extra [transformers].

loading.py memory CHECKPOINT    the time and the peak memory of `load`, above those of the imports
loading.py quantise DEVICE      the time that `swap_linears` takes for a random Llama of 1.2 billion weights
"""

import re
import sys
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from anygemm.torch import swap_linears
from anygemm.transformers import load


def status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def memory(checkpoint):
    path = Path(checkpoint)
    size = sum(each.stat().st_size for each in (path.glob("*.safetensors") if path.is_dir() else [path]))
    before, start = status("VmRSS"), time.perf_counter()
    model = load(path)
    seconds, peak = time.perf_counter() - start, status("VmHWM") - before
    held = sum(each.nbytes for each in model.parameters())
    print(f"{size / 1e6:.1f} MB in {seconds:.1f} s, held in {held / 1e6:.1f} MB")
    print(f"a peak of {peak / 1e6:.0f} MB, which is {peak / size:.2f} times the checkpoint")


def quantise(device):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(vocab_size=128256, tie_word_embeddings=True, **sizes))
    model.bfloat16().to_empty(device=device).tie_weights()
    for each in model.parameters():
        each.data.normal_(0, 0.02)
    count, start = model.num_parameters(), time.perf_counter()
    swap_linears(model, weights="int4")
    print(f"{count / 1e9:.2f} billion weights in {time.perf_counter() - start:.1f} s")


if len(sys.argv) != 3:
    sys.exit(__doc__)
{"memory": memory, "quantise": quantise}[sys.argv[1]](sys.argv[2])
