"""Makes Hugging Face's `save_pretrained` save quantised weights. It is imported only once transformers has been.

`anygemm.transformers` loads what is saved here. Pickles of a model name the two classes, so they must not move.

In the checkpoint, a quantised weight has two entries. `weight` is the header, and `weight_packed` is the compact form
of the bytes: ops/quantised/stored.py describes both. A header has the wrong shape for a weight, so transformers refuses
the checkpoint if anygemm is absent, and does not give the layer random values.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from anygemm.core.options import Options
from anygemm.core.problem import Precision
from anygemm.ops.quantised import rounding, stored
from anygemm.ops.quantised.weights import WeightFormat
from anygemm.torch.owners import PACKED
from anygemm.torch.quantising import globs_in

METHOD = "anygemm"  # the `quant_method` in a checkpoint's configuration
FORMAT_VERSION = 1


class AnygemmConfig(QuantizationConfigMixin):
    """Has `from_pretrained` quantise each linear layer as it loads, so that the float model is never held whole.

    The model ends up as `anygemm.torch.swap_linears` would leave it, and `save_pretrained` keeps its weights packed.

    Args:
        weights, group, skip, precision, batch_invariant: As in `anygemm.torch.swap_linears`. With `weights=None`, the
            layers are swapped and nothing more is quantised.

    Raises:
        ValueError: `weights` or `precision` is unknown, or `group` does not suit the format.
        TypeError: `group` is not an integer, or `skip` holds something other than strings.

    Example:
        >>> from anygemm.transformers import AnygemmConfig
        >>> config = AnygemmConfig("int4", skip=["*.down_proj"])  # for from_pretrained's quantization_config
        >>> config.weights, config.skip
        ('int4', ['*.down_proj'])
    """

    def __init__(
        self,
        weights: WeightFormat | None = "int4",
        group: int | None = None,
        skip: Iterable[str] = (),
        *,
        precision: Precision | None = None,
        batch_invariant: bool | None = None,
    ) -> None:
        checked = None if weights is None else rounding.checked_group(weights, group)
        Options(precision="ieee" if precision is None else precision).checked()
        self.quant_method, self.format_version = METHOD, FORMAT_VERSION
        self.weights, self.group, self.skip = weights, None if group is None else checked, list(globs_in(skip))
        self.precision, self.batch_invariant = precision, batch_invariant

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **others: Any) -> Any:
        """Rebuilds the configuration that a checkpoint holds, after checking the version of its format."""
        options = {name: value for name, value in config_dict.items() if name != "quant_method"}
        if (version := options.pop("format_version", None)) != FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format version {version!r}, and this anygemm reads {FORMAT_VERSION}; upgrade it"
            )
        quantises_floats = options.pop("quantises_floats", False)  # `load` adds this, and the quantizer removes it
        made = super().from_dict(options, False, **others)
        if quantises_floats:
            made.quantises_floats = True
        return (made, {}) if return_unused_kwargs else made


class Saver(HfQuantizer):
    """The part of a quantizer that transformers consults once a model has its weights."""

    is_trainable = is_compileable = True  # adapters can be trained on top

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any, *_: Any, **__: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """Returns the checkpoint's tensors, and readies the model for the rest of `save_pretrained`."""
        for config in (model.config.get_text_config(decoder=True), model.config):  # a text-only class reads the first
            config.quantization_config = self.quantization_config
        model._weight_conversions = []  # transformers would split, merge and rename tensors as the original had them
        state = model.state_dict()
        made: dict[object, tuple[Tensor, Tensor]] = {}  # tied weights must be the same tensors, to be saved only once
        for key in [name for name in state if f"{name}_format" in state]:
            content, header = state[key], state.pop(f"{key}_format")
            if not header.numel():  # the weight has turned into floats, which loading leaves as they are
                continue
            if (address := (content.device, content.data_ptr())) not in made:
                compact = stored.compact(content.cpu().numpy().view(np.uint8), header.tolist())
                made[address] = header.cpu(), torch.from_numpy(compact)
            state[key], state[key + PACKED] = made[address]
        return state, {}


def enable_saving(model: nn.Module, **options: Any) -> None:
    """Gives a `Saver` to each outermost Hugging Face model in `model`. The options that are not None are recorded."""
    if not isinstance(model, PreTrainedModel):
        for child in model.children():
            enable_saving(child, **options)
        return
    if getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = Saver(AnygemmConfig(None))
    if isinstance(model.hf_quantizer, Saver):
        recorded = model.hf_quantizer.quantization_config.to_dict()
        recorded |= {name: value for name, value in options.items() if value is not None}
        model.hf_quantizer.quantization_config = AnygemmConfig.from_dict(recorded)
