"""Where each public function sends a call that PyTorch has to see. Importing this module defines all our operators."""

from anygemm.frameworks.torch.routing import without_operator
from anygemm.ops.einsum.torch_gradient import route as einsum
from anygemm.ops.grouped.torch_gradient import route as grouped_matmul
from anygemm.ops.matmul.torch.routing import gemm, matmul

__all__ = ["einsum", "gemm", "grouped_matmul", "matmul", "without_operator"]
