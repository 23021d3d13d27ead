"""Encodes sound with a Whisper-base in float32. The weights are random, which does not change the time."""

import torch
from transformers import WhisperConfig, WhisperModel

torch.manual_seed(0)
config = WhisperConfig(d_model=512, encoder_layers=6, encoder_attention_heads=8, encoder_ffn_dim=2048, decoder_layers=0)
model = WhisperModel(config).encoder.eval()

with torch.inference_mode():
    for _ in range(64):
        print(model(torch.randn(1, 80, 3000)).last_hidden_state[0, 0].abs().max().item())
