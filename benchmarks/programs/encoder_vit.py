"""Embeds images with a ViT-base in float32. The weights are random, which does not change the time."""

import torch
from transformers import ViTConfig, ViTModel

torch.manual_seed(0)
config = ViTConfig()
model = ViTModel(config).eval()

with torch.inference_mode():
    for _ in range(24):
        print(model(torch.randn(8, 3, 224, 224)).last_hidden_state[0, 0].abs().max().item())
