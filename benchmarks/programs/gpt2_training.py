"""Trains GPT-2 from scratch on random tokens, in bfloat16, on a GPU."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
with torch.device("cuda"):
    model = GPT2LMHeadModel(GPT2Config())
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

for step in range(400):
    tokens = torch.randint(model.config.vocab_size, (8, 1024), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 99:
        print(loss.item())
