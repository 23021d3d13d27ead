"""Runs a layer of experts on PyTorch's tensors, unseen by autograd. On a GPU, nothing here waits for the device."""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anygemm.call import dispatch
from anygemm.call.operation import Call, first_equal, pinned
from anygemm.core.gate import Gate
from anygemm.core.options import Options
from anygemm.ops.experts.operation import SortChoices, SumRows
from anygemm.ops.grouped.operation import Grouped

_SUM_ROWS = pinned(Call(SumRows()))


class Routes(NamedTuple):
    """The choices in the order of their experts, as lists of int32. Those of one expert keep their own order.

    On a GPU, a choice whose expert does not exist comes after the last end, where a grouped product gives zeros.
    """

    ends: Tensor  # the row at which each expert's rows end
    choices: Tensor  # the choice of each row
    tokens: Tensor  # the token of each row
    rows: Tensor  # the row of each choice, with the shape (tokens, top)

    @classmethod
    def within(cls, table: Tensor, index: Tensor, experts: int) -> "Routes":
        """Returns views of the four lists, which `table` holds end to end."""
        ends, choices, tokens, rows = table.split_with_sizes([experts, *[index.numel()] * 3])
        return cls(ends, choices, tokens, rows.view(index.shape))


def sorted_choices(index: Tensor, experts: int) -> Tensor:
    """Returns the table of `Routes` for each token's chosen experts. On the host, it checks that they exist."""
    if index.is_cuda:
        return dispatch.run(first_equal(Call(SortChoices(experts))), (index, index, None))
    chosen = index.numpy().reshape(-1)
    if chosen.size and not 0 <= chosen.min() <= chosen.max() < experts:
        wrong = chosen.min() if chosen.min() < 0 else chosen.max()
        raise ValueError(f"top_k_index holds {wrong}, but the experts are numbered from 0 to {experts - 1}")
    choices = chosen.argsort(kind="stable")
    ends, tokens = np.bincount(chosen, minlength=experts).cumsum(), choices // max(index.shape[1], 1)
    return torch.from_numpy(np.concatenate([ends, choices, tokens, choices.argsort()], dtype=np.int32))


def summed_rows(rows: Tensor, picks: Tensor, weights: Tensor | None) -> Tensor:
    return dispatch.run(_SUM_ROWS, (rows, picks, None, weights))


class Projection(NamedTuple):
    """One of a layer's two products."""

    weights: Any  # a tensor or a `Quantized`, with the axes (expert, input, output)
    bias: Tensor | None
    options: Options

    def applied(
        self,
        rows: Tensor,
        ends: Tensor,
        picks: Tensor | None = None,
        gate: Gate | None = None,
        is_settled: bool = False,
    ) -> Tensor:
        """Runs the grouped product. `Grouped` describes the last three arguments."""
        call = _grouped_call(self.options, self.bias is not None, picks is not None, gate, is_settled)
        others = [each for each in (self.bias, ends, picks) if each is not None]
        return dispatch.run(call, (rows, self.weights, None, *others))


@functools.lru_cache(maxsize=64)
def _grouped_call(options: Options, *fields: Any) -> Call:
    return first_equal(Call(Grouped(*fields), options))


def both_products(hidden: Tensor, routes: Routes, up: Projection, gate: Gate, down: Projection) -> Tensor:
    """Returns each row's result."""
    return down.applied(up.applied(hidden, routes.ends, routes.tokens, gate), routes.ends, is_settled=True)


def fused_layer(hidden: Tensor, index: Tensor, weights: Tensor, up: Projection, gate: Gate, down: Projection) -> Tensor:
    """Returns the layer's result for the tokens `hidden`, given each one's experts and their routing weights."""
    experts = up.weights.shape[0]
    routes = Routes.within(sorted_choices(index, experts), index, experts)
    return summed_rows(both_products(hidden, routes, up, gate, down), routes.rows, weights)
