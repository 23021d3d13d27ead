"""Embeds sentences with a MiniLM in float32. The weights are random, which does not change the time."""

import torch
from transformers import BertConfig, BertModel

torch.manual_seed(0)
config = BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
model = BertModel(config).eval()

with torch.inference_mode():
    for _ in range(160):
        tokens, mask = torch.randint(30_000, (32, 128)), torch.arange(128) < torch.randint(64, 129, (32, 1))
        print(model(tokens, mask).last_hidden_state[0, 0].abs().max().item())
