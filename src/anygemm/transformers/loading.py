"""Defines `load`, which opens anygemm's checkpoints and those of other tools."""

import copy
import functools
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.utils import (
    CONFIG_NAME,
    GENERATION_CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    cached_file,
)

from anygemm.torch.owners import PACKED
from anygemm.torch.pretrained import METHOD, AnygemmConfig
from anygemm.torch.weight import is_packed
from anygemm.transformers import checkpoints
from anygemm.transformers.gguf_files import GgufFile
from anygemm.transformers.quantizer import has_own_weights
from anygemm.transformers.tensors import Deferred, Safetensors, read_json, shard_names

# The keywords of `from_pretrained` that say where its files come from.
_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_ADAPTER_CONFIG_NAME = "adapter_config.json"

Keywords = dict[str, Any]


def load(source: str | os.PathLike[str], **keywords: Any) -> Any:
    """Loads a Hugging Face model whose linear layers run on anygemm, and keeps any quantised weights packed.

    The checkpoint may be anygemm's own, a GGUF file, or GPTQ, AWQ, bitsandbytes' NF4, compressed-tensors, float8,
    MXFP4 or NVFP4 in safetensors. The packages that made it are not needed, and no weight changes. It may also hold
    floats.

    Args:
        source: A folder, a model's name on the Hugging Face Hub, or the path of a ".gguf" file.
        **keywords: Those of `from_pretrained`, such as `dtype`, `device_map` and `gguf_file`. A `quantization_config`
            must be an `AnygemmConfig`. It gives the layers their options, and quantises those that hold floats.

    Returns:
        The model, of the class that its configuration names, in evaluation mode.

    Raises:
        ValueError: A file is truncated, a tensor is missing or has the wrong shape, the architecture or the method
            of quantisation is unknown, or `source` holds only a peft adapter.
        OSError: The checkpoint cannot be found.
        TypeError: `quantization_config` is not an `AnygemmConfig`.

    Example:
        >>> import tempfile
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> from anygemm.torch import swap_linears
        >>> from anygemm.transformers import load
        >>> model = swap_linears(GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=48)), weights="int4")
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save_pretrained(folder)
        ...     load(folder).transformer.h[0].mlp.c_fc.weight
        QuantizedWeight(int4, group=32, shape=(48, 192), dtype=torch.float32, device=cpu)
    """
    request = _Request(os.fspath(source), keywords)
    if gguf_file := keywords.pop("gguf_file", None):
        return _from_gguf(request, cached_file(request.source, gguf_file, **request.hub))
    if os.path.isfile(source) and request.source.lower().endswith((".safetensors", ".bin", ".json")):
        raise ValueError(f"{source} is one file of a checkpoint; pass its folder, {os.path.dirname(source) or '.'}")
    if os.path.isfile(source) or (request.source.lower().endswith(".gguf") and not os.path.isdir(source)):
        return _from_gguf(request, request.source)
    if request.file(_ADAPTER_CONFIG_NAME) and not request.file(CONFIG_NAME):
        base = request.json(_ADAPTER_CONFIG_NAME).get("base_model_name_or_path")
        raise ValueError(
            f"{source} is a peft adapter, and holds no model; load {base or 'its base model'}, quantised as it was in "
            f"training, and then call peft.PeftModel.from_pretrained(model, {request.source!r})"
        )

    config = request.config(functools.partial(AutoConfig.from_pretrained, request.source, **request.hub))
    settings = _taken_settings(config) or _settings_in_files(request)
    files = Safetensors(_safetensors_in(request))
    if settings.get("quant_method") == METHOD:
        if has_own_weights(files) or not files.files:  # with `variant`, the files have other names
            config.quantization_config = _changed(settings, request.options)
            if files.files:
                config.dtype = config.dtype or files.float_type()  # transformers would look only in the first shard
            return request.model(config, request.source, **request.hub)
        settings = {}  # the configuration is that of a larger model, or was shared with one
    if settings:
        checkpoints.check_settings(settings)
    elif any(name + PACKED in files.files and files.is_header(name) for name in files.files):
        raise ValueError(
            f"{source} holds anygemm's packed weights, but its {CONFIG_NAME} lacks the key quantization_config"
        )
    elif not checkpoints.quantised_layers(files):
        options = request.options or AnygemmConfig(None)
        return request.model(config, request.source, quantization_config=options, **request.hub)
    if not files.files:
        raise OSError(f"{source} has no {SAFE_WEIGHTS_NAME}, and anygemm imports only safetensors")
    if "generation_config" not in request.keywords and request.file(GENERATION_CONFIG_NAME):
        request.keywords["generation_config"] = GenerationConfig.from_pretrained(request.source, **request.hub)
    state = checkpoints.state_dict_of(files, settings, functools.cache(lambda: request.outline(config)))
    return _from_state(request, config, state, files.byte_count)


class _Request:
    """The arguments of `load`, sorted by what each is for."""

    def __init__(self, source: str, keywords: Keywords) -> None:
        self.source, self.keywords = source, keywords  # the keywords that remain are for `from_pretrained`
        self.hub = {name: keywords.pop(name) for name in _HUB_KEYWORDS if name in keywords}
        self.options, self.trusts_code = keywords.pop("quantization_config", None), keywords.get("trust_remote_code")
        if not isinstance(self.options, AnygemmConfig | None):
            raise TypeError(f"quantization_config must be an AnygemmConfig, not a {type(self.options).__name__}")
        types = keywords.pop("dtype", None), keywords.pop("torch_dtype", None)
        self.dtype = types[0] or types[1] or "auto"

    def file(self, name: str) -> str | None:
        """Returns the path of one of the checkpoint's files, or None if it has no such file."""
        return cached_file(self.source, name, _raise_exceptions_for_missing_entries=False, **self.hub)

    def json(self, name: str) -> Keywords:
        path = self.file(name)
        return read_json(path) if path else {}

    def config(self, read: Callable[..., Any]) -> Any:
        """Returns the configuration that was given, or else the one that `read` gives. It may be changed.

        `read` is like `AutoConfig.from_pretrained`, and uses up the keywords that are part of a configuration.
        """
        given = self.keywords.pop("config", None)
        if isinstance(given, PreTrainedConfig):
            return copy.deepcopy(given)
        if given is not None:
            read = functools.partial(AutoConfig.from_pretrained, given, token=self.hub.get("token"))
        config, unused = read(return_unused_kwargs=True, **self.keywords)
        self.keywords = {name: value for name, value in unused.items() if name in self.keywords}
        return config

    def model_class(self, config: Any) -> Any:
        name = next(iter(config.architectures or ()), "")
        remote = [each for each in getattr(config, "auto_map", {}).values() if str(each).endswith(f".{name}")]
        if remote and self.trusts_code:
            return get_class_from_dynamic_module(remote[0], self.source, **self.hub)
        if hasattr(transformers, name):
            return getattr(transformers, name)
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"transformers has no class for the architecture {name or config.model_type}")
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]

    def outline(self, config: Any) -> Any:
        """Returns the model on the meta device."""
        with torch.device("meta"):
            return self.model_class(config)(copy.deepcopy(config))

    def model(self, config: Any, source: str | None, **more: Any) -> Any:
        keywords = {"config": config, "dtype": self.dtype} | self.keywords | more
        return self.model_class(config).from_pretrained(source, **keywords)


def _changed(saved: Keywords, asked: AnygemmConfig | None) -> Keywords:
    """Returns a checkpoint's options, with those that the caller has set in their place."""
    if asked is None:
        return saved
    options = {name: getattr(asked, name) for name in ("precision", "batch_invariant")}
    options = {name: value for name, value in options.items() if value is not None}
    if asked.weights:
        options |= {"weights": asked.weights, "group": asked.group, "skip": asked.skip, "quantises_floats": True}
    return saved | options


def _from_gguf(request: _Request, path: str) -> Any:
    file = GgufFile(path)
    config = request.config(file.config)
    _taken_settings(config)
    return _from_state(request, config, file.state_dict(request.outline(config)), os.path.getsize(path))


def _from_state(request: _Request, config: Any, state: dict[str, Deferred], byte_count: int) -> Any:
    """Has transformers build the model from imported entries. `byte_count` is the size of their files."""
    options = copy.copy(request.options or AnygemmConfig(None))
    options.checkpoint_bytes = byte_count
    if request.dtype == "auto":
        request.dtype = config.dtype or torch.float32
    request.keywords.setdefault("generation_config", GenerationConfig.from_model_config(config))
    model, report = request.model(config, None, state_dict=state, quantization_config=options, output_loading_info=True)
    model.name_or_path = model.config.name_or_path = request.source
    if unused := sorted(name for name in report["unexpected_keys"] if "scale" in name):
        raise ValueError(f"anygemm does not know how to apply {unused[0]}, and the model would be wrong without it")
    imported = sum(entry.quantised_count for entry in state.values())
    kept = sum(each.numel() for _, each in model.named_parameters(remove_duplicate=False) if is_packed(each))
    if kept < imported:
        warnings.warn(
            f"{imported - kept:,} or more of the {imported:,} quantised weights are held as floats, as they are not "
            "the weights of one product, stored alike and grouped along its inputs",
            stacklevel=3,
        )
    return (model, report) if request.keywords.get("output_loading_info") else model


def _taken_settings(config: Any) -> Keywords:
    """Removes the `quantization_config` from a configuration, and returns it as a dictionary."""
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config(decoder=True))]
    settings = found[0] or found[1] or {}
    return settings if isinstance(settings, dict) else settings.to_dict()


def _settings_in_files(request: _Request) -> Keywords:
    """Returns the checkpoint's own settings, which a `config` that the caller gives may lack. AutoGPTQ has a file."""
    of_gptq = request.json("quantize_config.json")
    return request.json(CONFIG_NAME).get("quantization_config") or (of_gptq and {"quant_method": "gptq"} | of_gptq)


def _safetensors_in(request: _Request) -> list[str]:
    if whole := request.file(SAFE_WEIGHTS_NAME):
        return [whole]
    index = request.file(SAFE_WEIGHTS_INDEX_NAME)
    return [cached_file(request.source, name, **request.hub) for name in shard_names(index)] if index else []
