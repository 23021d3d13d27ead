"""The functions to which the public ones hand a call that PyTorch must see, as for autograd, autocast or compiling.

Importing this module registers the custom operators of those products with PyTorch.
"""

from anygemm.frameworks.torch.routing import without_operator
from anygemm.ops.einsum.torch_gradient import route as einsum
from anygemm.ops.grouped.torch_gradient import route as grouped_matmul
from anygemm.ops.matmul.torch.routing import gemm, matmul

__all__ = ["einsum", "gemm", "grouped_matmul", "matmul", "without_operator"]
