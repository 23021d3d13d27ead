"""The class that `swap_linears` gives to Hugging Face's `Conv1D`. It is imported only for a model that has one."""

from transformers.pytorch_utils import Conv1D as Original

from anygemm.torch.layer import Layer


class Conv1D(Layer, Original):
    """A linear layer whose weight is (inputs, outputs), as in GPT-2."""

    _has_inputs_last = False

    def __repr__(self) -> str:
        return f"Conv1D(nf={self.nf}, nx={self.weight.shape[0]}, {self._options_text()})"
