"""Imports `torch_routes` on first use, in a way that `torch.compile` can trace."""

import sys
from typing import Any

from anygemm.frameworks.torch.autograd import require_supported_torch
from anygemm.support.fork_safety import preparation


def torch_routes() -> Any:
    """Returns the module `anygemm.api.torch_routes`. Raises ImportError if PyTorch is too old for it."""
    import torch

    if torch.compiler.is_compiling():
        require_supported_torch()  # without this, the compiler would report only that an import failed
    elif "anygemm.api.torch_routes" not in sys.modules:
        require_supported_torch()
        with preparation():  # the compiler cannot trace this guard, so it is used only in eager mode
            from anygemm.api import torch_routes
    from anygemm.api import torch_routes

    return torch_routes
