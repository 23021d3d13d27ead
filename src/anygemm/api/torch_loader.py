"""Imports `torch_routes` on first use, in a way that `torch.compile` can trace."""

import sys
from typing import Any

from anygemm.frameworks.torch.autograd import require_supported_torch
from anygemm.support.fork_safety import preparation


def torch_routes() -> Any:
    """The module `anygemm.api.torch_routes`. Raises ImportError if PyTorch is too old for it."""
    import torch

    if torch.compiler.is_compiling():
        require_supported_torch()  # the compiler would report only that an import failed
    elif "anygemm.api.torch_routes" not in sys.modules:
        require_supported_torch()
        with preparation():  # the compiler could not follow this guard
            from anygemm.api import torch_routes
    from anygemm.api import torch_routes

    return torch_routes
