"""The types of the keywords that several public functions share."""

from typing import Any, Literal

from anygemm.generators.family import Device, Family

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
DeviceLike = str | Device | None
KernelLike = str | Family[Any] | None


def single_out(out: Any) -> Any:
    """NumPy also takes `out` as a tuple of one."""
    return out[0] if type(out) is tuple and len(out) == 1 else out
