"""Recognises the modules that hold a Hugging Face model's experts, without importing transformers.

Such a module has one parameter of three dimensions for each of its two products. transformers gives it flags that say
how they are laid out, and lets a configuration name the function that runs it.
"""

from typing import Any

from torch import nn


def is_experts(module: nn.Module) -> bool:
    if not (hasattr(type(module), "_apply_gate") and all(hasattr(module, name) for name in ("has_gate", "config"))):
        return False
    weights = [module._parameters.get(name) for name in weight_names(module)]
    # The classes of other quantisation methods have weights of one byte.
    return all(
        each is not None and each.ndim == 3 and each.is_floating_point() and each.itemsize > 1 for each in weights
    )


def weight_names(experts: Any) -> tuple[str, str]:
    """Returns the names of the weights of the first product and of the second. A bias adds "_bias" to the name."""
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def routers_of(model: nn.Module) -> set[nn.Module]:
    """Returns the modules that choose and weigh experts. They lie beside the experts, and are named for their job."""
    routers = [
        child
        for block in model.modules()
        for name, child in block.named_children()
        if name.endswith(("gate", "router")) and not is_experts(child)
        if name == "router" or "experts" in block._modules or any(map(is_experts, block.children()))
    ]
    return {module for router in routers for module in router.modules()}
