"""Recognises a graph's products: PyTorch's own, and those of swapped and quantised layers."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

import anygemm.torch  # noqa: F401  (defines the operators of swapped layers)
from anygemm.compiler import graphs
from anygemm.compiler.graphs import aten, hint, value
from anygemm.core.options import DEFAULT_OPTIONS
from anygemm.frameworks.torch.arguments import Terms, operator_options
from anygemm.ops.fused.operation import Header
from anygemm.ops.matmul.arguments import layer_terms
from anygemm.ops.quantised.stored import shape_in
from anygemm.runtimes.registry import runtime_for
from anygemm.support import dtypes
from anygemm.support.errors import UnavailableError
from anygemm.takeover import rules

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_GEMM, _QUANTISED = torch.ops.anygemm.gemm.default, torch.ops.anygemm.quantized_linear.default
_PLAIN = (aten.mm.default, aten.addmm.default)
_FEW_ROWS = 16  # with at most this many rows, a product's time goes to reading its weights
_BATCHED = (aten.bmm.default, aten.baddbmm.default)


@dataclass(eq=False)
class GraphProduct:
    """A node that computes `a @ b + bias`. All the axes of `a` but the last are rows.

    The arrays are looked up in the node each time, because the rewriting of other products may replace them.
    """

    node: Node
    header: Header = ()  # describes `b`, if that holds quantised weights
    precision: str = "ieee"
    norm: Any = None  # a `norms.FoldedNorm`, if `a` is to be normalised first

    @property
    def is_ours(self) -> bool:
        """Whether the product already runs on anygemm, so that Inductor is no alternative."""
        return self.node.target not in _PLAIN

    @property
    def a_position(self) -> int:
        return int(self.node.target is aten.addmm.default)

    @property
    def a(self) -> Node:
        return self.node.args[self.a_position]

    @property
    def b(self) -> Node:
        return self.node.args[self.a_position + 1]

    @property
    def bias(self) -> Node | None:
        if self.node.target is _GEMM:
            return next(iter(self.node.args[2]), None)
        return self.node.args[3] if self.header else self.node.args[0] if self.a_position else None

    @property
    def m(self) -> Any:
        return math.prod(value(self.node).shape[:-1])

    @property
    def n(self) -> Any:
        return value(self.node).shape[-1]

    @property
    def k(self) -> Any:
        return value(self.a).shape[-1]

    @property
    def extent(self) -> rules.Extent:
        return rules.Extent(1, hint(self.m), hint(self.n), hint(self.k))

    @property
    def device(self) -> Any:
        return runtime_for(str(value(self.node).device)).device

    @property
    def is_on_hopper(self) -> bool:
        """Whether the product is one for Hopper's 16-bit tensor cores, which are all that has been timed on GPUs."""
        result = value(self.node)
        return result.is_cuda and result.dtype.itemsize == 2 and getattr(self.device, "capability", 0) == 90

    def __str__(self) -> str:
        weights = " by quantised weights" * bool(self.header)
        return f"{self.m} x {self.n} x {self.k} {dtypes.parse(value(self.node).dtype)}{weights}"


def product_at(node: Node) -> GraphProduct | str | None:
    """Returns the product that a node computes, or the reason why it is left as it is. None if it is no product."""
    if node.target in _BATCHED:
        return "it is a batch of products"
    if node.target is _QUANTISED:
        header, _, is_backward, precision, is_batch_invariant = node.args[2:]
        if is_backward or is_batch_invariant or len(shape_in(header)) > 2:
            return "it is batch-invariant, or the gradient of a quantised layer"
        product = GraphProduct(node, tuple(header), precision)
    elif node.target is _GEMM:
        if not _is_a_layer(node):
            return "it is a call of anygemm with settings of its own"
        product = GraphProduct(node)
    elif node.target in _PLAIN:
        if any(factor != 1 for factor in node.kwargs.values()):
            return "it has an alpha or a beta"
        product = GraphProduct(node)
    else:
        return None
    return _refusal(product) or product


def _is_a_layer(node: Node) -> bool:
    _, b, tensors, numbers, forms, *others = node.args
    terms = Terms(tensors, numbers, forms).joined()
    is_plain = others == [None, None, *operator_options(DEFAULT_OPTIONS)]
    return is_plain and value(b).ndim == 2 and tuple(terms) == layer_terms(terms[-1]) and len(numbers) == 2


def _refusal(product: GraphProduct) -> str | None:
    result, floats = value(product.node), [product.a] if product.header else [product.a, product.b]
    if result.dtype not in FLOATS or any(value(each).dtype != result.dtype for each in floats):
        return "it is not in float32, bfloat16 or float16"
    if product.bias and (value(product.bias).dtype not in FLOATS or value(product.bias).device != result.device):
        return "its bias has another type or device"
    strides = [hint(step) for each in (product.a, product.b) for step in value(each).stride()]
    if not all(product.extent) or None in strides or result.ndim < 2:
        return "it is empty or a vector, or its sizes depend on a tensor's values"
    if not (result.is_cpu or result.is_cuda) or (result.is_cuda and torch.version.hip):
        return f"it is on {result.device}"
    try:
        is_timed = product.device.is_host or product.is_on_hopper
    except UnavailableError as error:
        return str(error)
    return None if is_timed or product.is_ours else "on GPUs, only 16-bit products on Hopper are known to gain"


def claim_before_padding(graph: Graph) -> None:
    """Turns products that gain even with nothing fused into calls of `anygemm::gemm`, before Inductor can pad them.

    On Hopper, those are the products with few rows, and the large ones whose rows are unaligned.
    """
    for node in [each for each in graph.nodes if each.target in _PLAIN]:
        product = product_at(node)
        if not (isinstance(product, GraphProduct) and product.is_on_hopper):
            continue
        pitches = [hint(max(value(each).stride(), key=hint)) for each in (product.a, product.b)]
        is_aligned = not any(pitch % 8 for pitch in (*pitches, product.extent.n))
        if (
            product.extent.m <= _FEW_ROWS
            or rules.torch_cuda(product.extent, dtypes.BFLOAT16, is_aligned, False, False, 90).is_taken
        ):
            terms, options = Terms.of(layer_terms(None)), operator_options(DEFAULT_OPTIONS)
            if product.bias:
                terms = Terms([product.bias], terms.numbers, terms.forms[:-1] + "t")
            claimed = graphs.add(node, _GEMM, product.a, product.b, *terms, None, None, *options)
            claimed.meta = node.meta | claimed.meta  # the old node's tags tell checkpointing what to recompute
            node.replace_all_uses_with(claimed)
            graph.erase_node(node)
