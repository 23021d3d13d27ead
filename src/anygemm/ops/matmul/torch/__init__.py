"""The products as PyTorch operators, for the calls that it has to cast, differentiate or compile."""

from anygemm.frameworks.torch.autograd import require_supported_torch

require_supported_torch()
