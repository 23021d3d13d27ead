"""PyTorch layers on anygemm's kernels. Gradients, autocast and `torch.compile` need no import of this package."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("anygemm.torch needs PyTorch: pip install torch", name=error.name) from error

from anygemm.api import torch_routes as _operators  # noqa: F401  (a saved graph may name any of our operators)
from anygemm.torch.linear import Linear, swap_linears

__all__ = ["Linear", "swap_linears"]
