"""Defines `WeightLink`, through which `torch.compile` reaches a layer's packed bytes without seeing its weight.

A compiled model checks every tensor that its code has touched, before each step. For a tensor subclass those guards run
in Python, and take as long as a small product. So a compiled layer reads its `WeightStorage` by a path that does not
pass through the `QuantizedWeight`. The compiler then guards the bytes and their header, and recompiles if they change.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from anygemm.torch.weight import QuantizedWeight


def _following_the_weight(change: Callable[..., Any]) -> Any:
    """Wraps one of the methods that change a `dict`."""

    def method(self: "Parameters", *arguments: Any, **keywords: Any) -> Any:
        try:
            return change(self, *arguments, **keywords)
        finally:
            self.follow()

    return method


class WeightLink:
    """Leads from a layer to its weight's storage.

    `attributes` is the `__dict__` of the quantised weight itself, so its "held" is always the current storage. If it is
    empty, the layer must read its weight in the usual way.

    Compiled code must reach the link from the layer. PyTorch 2.11 skips the guards on the attributes of a `dict` whose
    items have not changed, so it would not notice a change that lay behind `Parameters.link`.
    """

    attributes: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle holds None, until the new layer makes its own link."""
        return type(None), ()


class Parameters(dict[str, Any]):
    """A quantised layer's `_parameters`, which keep its link up to date.

    `functional_call` and other tools replace a weight in this `dict`, without telling the layer.
    """

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        super().__init__(parameters)
        self.link = WeightLink()
        self.follow()

    def follow(self) -> None:
        weight = None if torch.compiler.is_dynamo_compiling() else self.get("weight")  # a traced weight has no link
        self.link.attributes = weight.__dict__ if isinstance(weight, QuantizedWeight) else {}

    def __setitem__(self, name: str, value: Any) -> None:
        """Written out so that Dynamo can trace it, as it does for a `functional_call` in compiled code."""
        super().__setitem__(name, value)
        self.follow()

    __delitem__ = _following_the_weight(dict.__delitem__)
    __ior__ = _following_the_weight(dict.__ior__)
    clear = _following_the_weight(dict.clear)
    pop = _following_the_weight(dict.pop)
    popitem = _following_the_weight(dict.popitem)
    setdefault = _following_the_weight(dict.setdefault)
    update = _following_the_weight(dict.update)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle holds a plain `dict`, which the new layer wraps again."""
        return dict, (), None, None, iter(self.items())


def watch(layer: Any) -> None:
    """Gives a layer `Parameters` and their link, if it is a swapped layer whose weight is quantised."""
    if not hasattr(type(layer), "_link"):
        return
    if type(layer._parameters) is dict and isinstance(layer._parameters.get("weight"), QuantizedWeight):
        vars(layer)["_parameters"] = Parameters(layer._parameters)
    if isinstance(layer._parameters, Parameters):
        vars(layer)["_link"] = layer._parameters.link
