"""Swaps the linear layers of google/flan-t5-small, which then gives the same greedy tokens.

Needs `pip install torch transformers`, and downloads the model (300 MB).
"""

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from anygemm.torch import swap_linears

NAME = "google/flan-t5-small"
PROMPTS = ["Translate to German: The house is wonderful.", "Answer the question: Why is the sky blue?"]


def generate(model, tokenizer):
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    return model.generate(**inputs, do_sample=False, max_new_tokens=32)


if __name__ == "__main__":
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForSeq2SeqLM.from_pretrained(NAME)
    before = generate(model, tokenizer)
    after = generate(swap_linears(model), tokenizer)
    print(*tokenizer.batch_decode(after, skip_special_tokens=True), sep="\n")
    print("same tokens:", after.equal(before))
