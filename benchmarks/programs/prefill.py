"""Reads prompts with SmolLM2-135M in bfloat16, and scores each."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)

for base in range(2, 8):
    prompt = " ".join(f"{base} times {number} is {base * number}." for number in range(40))
    tokens = tokenizer(prompt, return_tensors="pt").input_ids
    with torch.inference_mode():
        print(f"{model(tokens, labels=tokens).loss.item():.1f}")
