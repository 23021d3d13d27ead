"""Translates the element-wise nodes that follow a product into the terms of a formula.

Each such node holds one value for each element of the product's M x N result, perhaps reshaped. Any other tensor that
it reads is either computed in the formula too, or becomes an *operand*. As in Inductor's own kernels, all arithmetic is
in float32, and a value is rounded only when it is stored.
"""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from anygemm.compiler import graphs
from anygemm.compiler.graphs import CAST, RESHAPES, are_equal, aten, have_one_shape, value
from anygemm.compiler.products import FLOATS, GraphProduct
from anygemm.epilogue.builder import needed_positions
from anygemm.epilogue.formula import Term
from anygemm.support import dtypes

_MOST_DEPTH = 24  # the longest chain of other nodes that is computed in a formula

# The operators that a formula has under a name of its own, with the same arguments.
_SAME = {
    **{name: name for name in ("exp", "exp2", "expm1", "log", "log1p", "log2", "sqrt", "tanh", "erf", "sin", "cos")},
    **{name: name for name in ("reciprocal", "relu", "minimum", "maximum", "where")},
    **{"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "abs": "absolute"},
    **{"sigmoid": "expit", "clamp_min": "maximum", "clamp_max": "minimum"},
}
_COMPARISONS = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_COMPARISONS |= {"eq": "equal", "ne": "not_equal"}
_LOGICAL = {f"{kind}_{name}": f"logical_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "not")}


class Operand(NamedTuple):
    """A tensor that a formula reads, and whether it varies along the product's rows and along its columns."""

    node: Node
    has_rows: bool
    has_columns: bool


class Translated(NamedTuple):
    """What is known of a node that has been translated."""

    term: int  # its position among the translator's terms
    chain: frozenset[Node] = frozenset()  # the nodes that lead from the product to it, including both ends
    operands: frozenset[Operand] = frozenset()
    shaped_by: Any = None  # the nearest node of the chain that is a reshape or a product, and so has the same shape


class Translator:
    """Translates as much as it can of what follows some products, which all have the same shape.

    `starts` gives the term that stands for each product's sum. With `adds_bias`, the product's bias is added to it.
    `chained` then holds the translated nodes that depend on a product, in the graph's order, up to `most_nodes`.
    """

    def __init__(self, starts: dict[GraphProduct, Term], most_nodes: int, adds_bias: bool) -> None:
        self.terms: dict[Any, int] = {}  # the position of each term. An operand's `detail` is its `Operand`.
        self.chained: dict[Node, Translated] = {}
        self._others: dict[tuple[Node, str], Translated | None] = {}  # the other nodes, by their frames
        first = next(iter(starts))
        self._m, self._n, self._device = first.m, first.n, value(first.node).device
        for product, term in starts.items():
            start: Translated | None = self._apply(term.op, detail=term.detail)
            if adds_bias and product.bias:
                start = self._apply("add", start, self._other(product.bias, value(product.node).shape, _MOST_DEPTH))
            if start:
                self.chained[product.node] = start._replace(chain=frozenset([product.node]), shaped_by=product.node)
        waiting = sorted(user for node in self.chained for user in node.users)
        while waiting and len(self.chained) < most_nodes:
            if (node := heapq.heappop(waiting)) not in self.chained and (found := self._next(node)):
                self.chained[node] = found._replace(chain=found.chain | {node})
                for user in node.users:
                    heapq.heappush(waiting, user)

    def _apply(self, op: str, *inputs: Any, detail: Any = None) -> Any:
        """Adds a term, or returns None if one of its inputs could not be translated."""
        if not all(inputs):
            return None
        term = Term(op, tuple(each.term for each in inputs), detail)
        chain, operands = (frozenset().union(*(each[field] for each in inputs)) for field in (1, 2))
        # The detail's text is part of the key, so that 0.0 and -0.0 stay apart.
        return Translated(self.terms.setdefault((term, repr(detail)), len(self.terms)), chain, operands)

    def _next(self, node: Node) -> Translated | None:
        """Translates a node that uses one of the chain."""
        if node.target in RESHAPES:
            return self.chained[node.args[0]]._replace(shaped_by=node)
        source = next(each for each in node.all_input_nodes if each in self.chained)
        if not self._is_readable(node) or not have_one_shape(value(node).shape, value(source).shape):
            return None
        found = self._computed(node, value(node).shape, _MOST_DEPTH)
        return found and found._replace(shaped_by=self.chained[source].shaped_by)

    def _is_readable(self, node: Node) -> bool:
        tensor = value(node)
        is_tensor = isinstance(tensor, torch.Tensor) and tensor.dtype in (*FLOATS, torch.bool)
        return is_tensor and tensor.device == self._device and None not in map(graphs.hint, tensor.shape)

    def _computed(self, node: Node, frame: Sequence[Any], depth: int) -> Translated | None:
        """Translates an element-wise node. `frame` is the shape of M x N elements to which it is broadcast."""

        def argument(each: Any) -> Translated | None:
            return self._other(each, frame, depth - 1)

        is_bool = value(node).dtype is torch.bool
        if node.target is CAST:
            source = None if is_bool else argument(node.args[0])
            is_from_bool = source and value(node.args[0]).dtype is torch.bool
            return self._apply("astype", source, detail="float32") if is_from_bool else source
        name = node.target.overloadpacket.__name__ if getattr(node.target, "namespace", "") == "aten" else None
        if node.kwargs:  # such as the factor of `add`, or the rounding mode of `div`
            return None
        if op := (_COMPARISONS | _LOGICAL if is_bool else _SAME).get(name or ""):
            inputs = len(node.args) <= 2 + (op == "where") and list(map(argument, node.args))
            if inputs and name in _COMPARISONS:  # a last bit can decide a comparison, so round as eager mode does
                dtype = torch.result_type(*map_arg(node.args, value))
                inputs = [self._rounded(each, dtype) for each in inputs]
            return self._apply(op, *inputs) if inputs else None
        return None if is_bool else self._power(name, node.args, argument)

    def _rounded(self, number: Translated | None, dtype: torch.dtype) -> Translated | None:
        is_narrow = dtype in (torch.float16, torch.bfloat16)
        return self._apply("astype", number, detail=dtypes.parse(dtype).name) if is_narrow else number

    def _power(self, name: str | None, arguments: Any, argument: Callable[[Any], Any]) -> Translated | None:
        if name == "rsqrt":
            return self._apply("reciprocal", self._apply("sqrt", argument(arguments[0])))
        if name == "pow" and isinstance(arguments[1], int | float) and arguments[1] in range(2, 9):
            return self._apply("raise_to", argument(arguments[0]), detail=int(arguments[1]))
        return None

    def _other(self, node: Any, frame: Sequence[Any], depth: int) -> Translated | None:
        """Translates any argument of an element-wise node. It is computed if that saves storing it."""
        if not isinstance(node, Node):
            is_finite = isinstance(node, int | float) and abs(node) <= torch.finfo(torch.float32).max
            return self._apply("constant", detail=float(node)) if is_finite else None
        if node in self.chained:
            return self.chained[node]
        if (key := (node, str(frame))) not in self._others:
            self._others[key] = self._tensor(node, frame, depth) if self._is_readable(node) else None
        return self._others[key]

    def _tensor(self, node: Node, frame: Sequence[Any], depth: int) -> Translated | None:
        tensor = value(node)
        if node.target is aten.full.default and tensor.dtype in FLOATS and not isinstance(node.args[1], Node):
            return self._rounded(self._other(node.args[1], frame, depth), tensor.dtype)
        if node.target is aten.expand.default:
            return self._other(node.args[0], frame, depth)
        is_whole = are_equal(tensor.numel(), self._m * self._n)
        if depth > 0 and not graphs.is_stored(node):
            if is_whole and node.target in RESHAPES:
                found = self._other(node.args[0], value(node.args[0]).shape, depth - 1)
            else:  # a broadcast value is not computed again for each element, unless it is only a cast
                found = self._computed(node, frame, depth) if is_whole or node.target is CAST else None
            if found:
                return found
        if not (operand := self._operand(node, frame, is_whole)):
            return None
        return self._apply("operand", detail=operand)._replace(operands=frozenset([operand]))

    def _operand(self, node: Node, frame: Sequence[Any], is_whole: bool) -> Operand | None:
        """Returns None unless the node can be seen as a matrix, a row or a column without a copy."""
        tensor = value(node)
        if is_whole:
            is_matrix = graphs.is_contiguous(tensor) or have_one_shape(tensor.shape, (self._m, self._n))
            return Operand(node, True, True) if is_matrix else None
        shape = (1,) * (len(frame) - tensor.ndim) + tuple(tensor.shape)
        cut = next((axis for axis in range(len(frame) + 1) if are_equal(math.prod(frame[:axis]), self._m)), None)
        if cut is None:
            return None
        rows, columns = math.prod(shape[:cut]), math.prod(shape[cut:])
        if not all(are_equal(own, 1) or are_equal(own, whole) for own, whole in ((rows, self._m), (columns, self._n))):
            return None
        return Operand(node, not are_equal(rows, 1), not are_equal(columns, 1))

    def formula(self, results: Sequence[Node]) -> tuple[tuple[Term, ...], tuple[int, ...], list[Operand]]:
        """Returns just the terms that some chained nodes need, those nodes' positions in them, and their operands."""
        terms = [term for term, _ in self.terms]
        moved = needed_positions(terms, (self.chained[node].term for node in results))
        operands = [terms[old].detail for old in moved if isinstance(terms[old].detail, Operand)]
        kept = (
            Term(op, tuple(moved[each] for each in inputs), operands.index(detail) if detail in operands else detail)
            for op, inputs, detail in map(terms.__getitem__, moved)
        )
        return tuple(kept), tuple(moved[self.chained[node].term] for node in results), operands
