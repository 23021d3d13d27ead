"""Opens a model in a GGUF file, the format of llama.cpp.

transformers gives the configuration, and undoes the changes that llama.cpp makes to some tensors. gguf gives the names.
"""

import contextlib
import functools
import os
import struct
import tempfile
import warnings
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor

from anygemm.ops.quantised import gguf_types
from anygemm.ops.quantised.encoded import Encoded, require
from anygemm.transformers import gguf_attention, gguf_experts
from anygemm.transformers.tensors import Deferred

# For these, transformers changes a matrix only by moving whole rows, which can be done while the rows are packed.
ARCHITECTURES = ("gemma2", "gemma3", "gpt-oss", "llama", "phi3", "qwen2", "qwen3", "qwen3moe")
_LONGEST_LIST = 4096  # a longer list among a file's fields belongs to the tokenizer
_NOT_COPIED = ("GGUF.", "general.architecture", "general.alignment", "tokenizer.ggml.tokens")  # the writer adds these


class GgufFile(gguf.GGUFReader):
    """A reader that skips the tokenizer's lists. Parsing those takes seconds, and more memory than a small model."""

    def __init__(self, path: str) -> None:
        try:
            super().__init__(path)
            self.path, self.metadata = path, self._readable_fields()
            parts = int(self.metadata.get("split.count", 1))
            self.architecture = self.metadata["general.architecture"] if parts <= 1 else ""  # later parts have none
        except (ValueError, IndexError, KeyError, OverflowError, struct.error) as error:
            raise ValueError(f"{path} is truncated, damaged or not a GGUF file: {error}") from None
        require(parts <= 1, f"{path} is one of {parts} parts of a model; join them with llama-gguf-split --merge")
        require(self.byte_order == "I", f"{path} is a big-endian GGUF file; convert it with gguf-convert-endian")
        require(
            self.architecture in ARCHITECTURES,
            f"{path} has the architecture {self.architecture!r}; anygemm opens {', '.join(ARCHITECTURES)}",
        )

    def _readable_fields(self) -> dict[str, Any]:
        """Returns each field's value, but for nested arrays and text that is not UTF-8, which no setting has."""
        values = {}
        for name, field in self.fields.items():
            if field.data and field.types.count(gguf.GGUFValueType.ARRAY) < 2:
                with contextlib.suppress(UnicodeDecodeError):
                    values[name] = field.contents()
        return values

    def _get_field_parts(self, offset: int, kind: int) -> Any:
        if kind == gguf.GGUFValueType.ARRAY and self.byte_order == "I":
            (item, count), end = struct.unpack_from("<IQ", self.data, offset), offset + 12
            if count > _LONGEST_LIST and item == gguf.GGUFValueType.STRING:
                for _ in range(count):
                    end += 8 + struct.unpack_from("<Q", self.data, end)[0]
                return end - offset, [], [], []
            if count > _LONGEST_LIST and item in self.gguf_scalar_to_np:
                return 12 + count * np.dtype(self.gguf_scalar_to_np[item]).itemsize, [], [], []
        return super()._get_field_parts(offset, kind)

    def config(self, **overrides: Any) -> tuple[Any, dict[str, Any]]:
        """Does for this file what `AutoConfig.from_pretrained` does. The keywords include `return_unused_kwargs`.

        transformers reads the configuration from a copy of the file that has no long lists and no weights.
        """
        shapes = {tensor.name: tensor.shape for tensor in self.tensors}
        require("token_embd.weight" in shapes, f"{self.path} lacks the tensor token_embd.weight")
        with tempfile.TemporaryDirectory() as folder:
            writer = gguf.GGUFWriter(os.path.join(folder, "outline.gguf"), self.architecture)
            for name, value in self.metadata.items():
                if not name.startswith((*_NOT_COPIED, f"{self.architecture}.rope.scaling.")):
                    writer.add_key_value(name, value, *self.fields[name].types[:2])
            writer.add_token_list(["token"] * 2)  # transformers would warn that it cannot count the tokens
            for name in shapes:
                writer.add_tensor(name, np.zeros(1, np.float32))
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            settings, _ = PreTrainedConfig.get_config_dict(folder, gguf_file="outline.gguf")
        prefix = f"{self.architecture}."
        own = {name.removeprefix(prefix): value for name, value in self.metadata.items() if prefix in name}
        settings |= {"vocab_size": int(shapes["token_embd.weight"][-1])} | gguf_experts.settings(self.architecture, own)
        config, unused = CONFIG_MAPPING[settings["model_type"]].from_dict(settings, **overrides)
        if overrides.keys().isdisjoint(("rope_parameters", "rope_scaling")):
            divisors = {each.name: each.data for each in self.tensors if each.name in gguf_attention.ROPE_TENSORS}
            gguf_attention.complete(config, own, divisors)
        return config, unused

    def state_dict(self, model: Any) -> dict[str, Deferred]:
        """Returns the file's tensors, under their names in `model`."""
        processor = TENSOR_PROCESSORS.get(self.architecture, TensorProcessor)
        if self.architecture == "qwen3moe":  # its processor would merge the experts, as floats
            processor = TensorProcessor
        read = functools.partial(self._read, processor(config=model.config.to_dict()))
        entries = {
            tensor.name: Deferred(tensor.name, functools.partial(read, tensor))
            for tensor in self.tensors
            if tensor.name not in gguf_attention.ROPE_TENSORS  # they are part of the configuration
        }
        state = gguf_experts.taken_from(entries, model)
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        name_map = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
        names = {
            name_map.get_name(key + ".weight" * key.endswith(".sinks"), try_suffixes=(".weight", ".bias")): key
            for key in model.state_dict()
        }
        for name, entry in entries.items():
            require(name in names, f"{self.path} has a tensor {name}, which {type(model).__name__} lacks")
            state[names[name]] = entry
        if widened := sorted({tensor.tensor_type.name for tensor in self.tensors} & set(gguf_types.WIDENED)):
            held = ", ".join(f"{name} in {gguf_types.WIDENED[name].bits} bits" for name in widened)
            warnings.warn(f"anygemm holds {held}. No weight changes, but each takes more memory.", stacklevel=4)
        return state

    def _read(self, processor: Any, tensor: Any) -> Tensor | Encoded | list[Encoded]:
        """Reads a tensor from the file. The pages of the reader's mapping would stay in memory if it were used."""
        data = np.fromfile(self.path, tensor.data.dtype, tensor.data.size, offset=tensor.data_offset)
        data = data.reshape(tensor.data.shape)
        if _is_quantised(tensor):
            return gguf_types.from_gguf(tensor._replace(data=processor.process(data, tensor.name).weights))
        floats = gguf.dequantize(data, tensor.tensor_type)
        return torch.from_numpy(np.ascontiguousarray(processor.process(floats, tensor.name).weights))


def _is_quantised(tensor: Any) -> bool:
    return len(tensor.shape) > 1 and gguf.GGML_QUANT_SIZES[tensor.tensor_type][0] > 1
