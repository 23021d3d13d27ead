"""PyTorch layers that run on anygemm's kernels: `Linear`, and `swap_linears`, which converts and quantises a model.

`anygemm.matmul` and the other products work with gradients, autocast and `torch.compile` without this package.
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("anygemm.torch needs PyTorch: pip install torch", name=error.name) from error

from anygemm.api import torch_routes as _operators  # noqa: F401  (a saved graph may name any of our operators)
from anygemm.torch.linear import Linear, swap_linears

__all__ = ["Linear", "swap_linears"]
