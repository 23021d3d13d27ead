"""Models under `torch.compile(backend="anygemm")` on the CPU, beside other runtimes. Name the parts to run.

minilm      MiniLM embeds 1,000 sentences of Python's language reference, beside onnxruntime. It downloads the model.
smollm2     a SmolLM2-135M with random weights generates 128 tokens, beside llama.cpp. Needs llama-cpp-python and gguf.
"""

import copy
import functools
import re
import sys
import tempfile
from pydoc_data.topics import topics

import numpy as np
import torch
import transformers

from anygemm.compiler.backend import backend
from anygemm.profiler.clock import Schedule
from anygemm.profiler.timing import compare
from anygemm.torch import swap_linears

SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
THREADS = torch.get_num_threads()
torch._dynamo.config.recompile_limit = 64  # each variant of a model compiles the same functions again


def timed(works):
    return compare(
        {name: lambda turn, work=work: work() for name, work in works.items()}, "cpu", Schedule(iterations=5)
    )


def by_onnxruntime(file):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}"), options)
    return lambda **batch: [torch.from_numpy(session.run(None, {name: batch[name].numpy() for name in batch})[0])]


def embedded(model, batches):
    pooled = [(model(**batch)[0] * batch["attention_mask"][..., None]).sum(1) for batch in batches]
    return torch.nn.functional.normalize(torch.cat(pooled))


def neighbours(embeddings):
    return (embeddings @ embeddings.T).fill_diagonal_(-1).topk(10).indices


def minilm(name="sentence-transformers/all-MiniLM-L6-v2"):
    text = dict.fromkeys(re.split(r"(?<=\.) ", " ".join(" ".join(topics.values()).split())))
    sentences = sorted([each for each in text if 40 < len(each) < 400][:1000], key=len)
    tokenise = functools.partial(transformers.AutoTokenizer.from_pretrained(name), padding=True, return_tensors="pt")
    batches = [dict(tokenise(sentences[start : start + 40])) for start in range(0, len(sentences), 40)]
    model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False).eval()
    in_bytes = swap_linears(copy.deepcopy(model), weights="int8", precision="int8", skip=["embeddings"])
    models = {
        "onnxruntime": by_onnxruntime("model.onnx"),
        "inductor": torch.compile(model, dynamic=True),
        "anygemm": torch.compile(model, backend=backend, dynamic=True),
        "onnxruntime, int8": by_onnxruntime("model_quantized.onnx"),
        "anygemm, int8": torch.compile(in_bytes, backend=backend, dynamic=True),
    }
    truth = neighbours(embedded(model, batches))
    timings = timed({label: functools.partial(embedded, each, batches) for label, each in models.items()})
    for label, (seconds, spread) in timings.items():
        recall = (neighbours(embedded(models[label], batches))[:, :, None] == truth[:, None]).sum() / truth.numel()
        ratio = timings["onnxruntime, int8" if "int8" in label else "onnxruntime"].seconds / seconds
        print(f"{label:20}{seconds:6.2f} s ±{spread:3.0%} {ratio:5.2f}x   recall at 10 {recall:.3f}")


def write_gguf(path, model):
    """Writes the model as llama.cpp's Q4_0 does: its layers in 4 bits, and its tied output layer in 8."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType["F32" if weight.ndim == 1 else "Q8_0" if "embed" in name else "Q4_0"]
        writer.add_tensor(names.get_name(name, [".weight"]), gguf.quantize(weight.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def by_llama_cpp(model, prompt, tokens):
    import llama_cpp

    with tempfile.TemporaryDirectory() as folder:
        write_gguf(path := f"{folder}/model.gguf", model)
        settings = {"n_ctx": 256, "n_threads": THREADS, "n_threads_batch": THREADS, "use_mmap": False}
        runner = llama_cpp.Llama(path, verbose=False, **settings)

    def generate():
        runner.reset()
        runner.eval(prompt[0].tolist())
        for _ in range(tokens - 1):
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(runner.ctx), (model.config.vocab_size,))
            runner.eval([int(logits.argmax())])

    return generate


def by_transformers(model, prompt, tokens, compiler):
    model = swap_linears(copy.deepcopy(model), weights="int4", precision="int8")
    options = {"max_new_tokens": tokens, "attention_mask": torch.ones_like(prompt), "eos_token_id": None}
    if compiler:
        model.forward = torch.compile(model.forward, backend=compiler, dynamic=False)
        options["cache_implementation"] = "static"
    return functools.partial(model.generate, prompt, do_sample=False, **options)


def smollm2(tokens=128):
    model, prompt = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMOLLM2)).eval(), torch.arange(3, 15)[None]
    works = {"llama.cpp": by_llama_cpp(model.requires_grad_(False), prompt, tokens)}
    for name, compiler in {"not compiled": None, "anygemm": backend}.items():
        works[name] = by_transformers(model, prompt, tokens, compiler)
    timings = timed(works)
    for name, (seconds, spread) in timings.items():
        print(
            f"{name:16}{tokens / seconds:7.1f} tokens/s ±{spread:3.0%} {timings['llama.cpp'].seconds / seconds:5.2f}x"
        )


if __name__ == "__main__":
    with torch.no_grad():
        for part in sys.argv[1:] or sys.exit(__doc__):
            {"minilm": minilm, "smollm2": smollm2}[part]()
