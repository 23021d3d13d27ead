"""Runs the calls of `matmul` and `gemm` that PyTorch has to see, in order to cast, differentiate or compile them.

- routing.py is the entry point, and chooses how each call runs.
- operators.py defines the custom operators, which compilers and tracers record.
- epilogues.py passes an epilogue function through such an operator.
- gradients.py is the backward pass.
- stages.py splits a product in two, so that the backward pass need not compute it again.
- linear.py is a shorter path for linear layers.
"""

from anygemm.frameworks.torch.autograd import require_supported_torch

require_supported_torch()
