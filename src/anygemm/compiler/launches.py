"""A `FusedLaunch` is one call of `anygemm::fused` that is to replace some of a graph's nodes."""

import functools
import operator
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import Node

from anygemm.compiler import graphs, operators
from anygemm.compiler.epilogues import Ending
from anygemm.compiler.graphs import RESHAPES, add, aten, hint, size_of, value
from anygemm.compiler.products import GraphProduct
from anygemm.compiler.softmax import Softmax, feed
from anygemm.compiler.translation import Operand
from anygemm.core.normalise import CallArrays
from anygemm.core.options import Options
from anygemm.core.views import View
from anygemm.epilogue.formula import BIASED, PLAIN, Term
from anygemm.ops.fused.operation import Fused
from anygemm.planning.program import Program
from anygemm.planning.rules import apply_rules
from anygemm.runtimes.registry import runtime_for
from anygemm.support import dtypes
from anygemm.support.sizes import round_up


@dataclass(frozen=True)
class FusedLaunch:
    """One product and its epilogue, or several products of the same A, which add their biases and may be gated."""

    products: tuple[GraphProduct, ...]
    ending: Ending | None = None  # None if each product's own result is stored
    terms: tuple[Term, ...] = ()  # the ending's formula, which for several products is their gate
    results: tuple[int, ...] = (0,)
    operands: tuple[Operand, ...] = ()
    softmax: Softmax | None = None  # a softmax over the result's rows, which the launch's records are to feed

    @property
    def first(self) -> GraphProduct:
        return self.products[0]

    @property
    def is_merged(self) -> bool:
        return len(self.products) > 1

    @property
    def operation(self) -> Fused:
        norm = (each.is_centred, each.epsilon, len(each.vectors)) if (each := self.first.norm) else None
        operation = Fused(tuple(product.header for product in self.products), norm=norm, has_records=bool(self.softmax))
        if not self.is_merged:
            return replace(operation, terms=self.terms, results=self.results)
        formula = BIASED if self.first.bias else PLAIN
        return replace(operation, terms=formula.terms, results=(formula.result,), gate=self.terms)

    @property
    def dtype(self) -> Any:
        return value(self.ending.results[0] if self.ending else self.first.node).dtype

    @property
    def pads(self) -> bool:
        """Whether the result's rows are padded in memory, which lets a GPU store and load them at full speed."""
        n, results = self.first.n, self.ending.results if self.ending else ()
        if self.is_merged or self.first.device.is_host or not isinstance(self.first.m * n, int):
            return False
        is_worth_it = n * self.dtype.itemsize % 16 and n * self.dtype.itemsize > 8 * operators.PITCH_BYTES
        return bool(is_worth_it) and not any(map(graphs.has_fixed_strides, results))

    def estimate(self) -> tuple[float, int]:
        """Returns the seconds that the planner expects, at the sizes being compiled, and its count of steps."""
        first, dtype = self.first, dtypes.parse(self.dtype)
        (_, m, _, k), n = first.extent, sum(product.extent.n for product in self.products)
        pitch = round_up(n, operators.PITCH_BYTES // dtype.itemsize) if self.pads else n
        out = replace(View.dense(dtype, (m, pitch)), shape=(m, n))
        shapes = [(each.node, (m if each.has_rows else 1, n if each.has_columns else 1)) for each in self.operands]
        shapes += [(first.bias, (1, n))] if self.is_merged and first.bias else []
        views: list[View | None] = [_view(first.a, None if value(first.a).ndim == 2 else (m, k)), _view(first.b)]
        views += [None if self.is_merged else out, *(_view(*each) for each in shapes), *[out] * len(self.results[1:])]
        views += [out] * bool(self.softmax)  # `out` stands in for the records, whose view is not read
        views += map(_view, self._later_arrays())
        options = Options(dtype, precision=first.precision)  # type: ignore[arg-type]
        return _planned(self.operation, options, tuple(views), str(first.device))

    def _later_arrays(self) -> list[Node]:
        return [*(each.b for each in self.products[1:]), *(self.first.norm.vectors if self.first.norm else ())]

    def write(self) -> None:
        """Puts the launch into the graph, in place of the nodes that it computes."""
        first = self.first
        place = self.ending.last_input.next if self.ending else first.node
        for product in self.products[1:]:
            for node in filter(None, (product.b, product.bias)):
                _hoist(node, place)
        a = first.a if value(first.a).ndim == 2 else _reshaped(place, first.a, -1, size_of(place, first.a, -1))
        operands = [self._as_matrix(place, each) for each in self.operands]
        if self.is_merged and first.bias:
            operands = [add(place, aten.cat.default, [product.bias for product in self.products])]
        arrays, text = [a, first.b, *operands, *self._later_arrays()], self.operation.text()
        count = len(self.results) + bool(self.softmax)
        target = operators.fused.several if count > 1 else operators.fused.default
        launch = add(place, target, arrays, text, self.dtype, first.precision, self.pads)
        results = [add(place, operator.getitem, launch, number) for number in range(count)] if count > 1 else [launch]

        if self.ending:
            sources = {node: (results[number], like) for node, (number, like) in self.ending.replaced.items()}
        else:
            sources, start = {}, 0
            for product in self.products:
                columns = add(place, aten.slice.Tensor, results[0], 1, start, start := start + product.n)
                sources[product.node] = columns, product.node
        chain = self.ending.chain if self.ending else ()
        for node, (matrix, like) in sorted(sources.items()):
            first_user = min(user for user in node.users if user not in chain)
            shaped = self._shaped(first_user, matrix, like)
            node.replace_all_uses_with(shaped, lambda user: user not in chain)
        if self.softmax:
            feed(self.softmax, results[-1])
        for node in sorted(sources, reverse=True):
            graphs.erase_if_unused(node)

    def _as_matrix(self, place: Node, operand: Operand) -> Node:
        if not (operand.has_rows and operand.has_columns):
            return _reshaped(place, operand.node, -1 if operand.has_rows else 1, -1 if operand.has_columns else 1)
        n = self.first.n if isinstance(self.first.n, int) else size_of(place, self.first.b, 1)
        return _reshaped(place, operand.node, -1, n)

    def _shaped(self, place: Node, matrix: Node, like: Node) -> Node:
        """Reshapes a result as `like` is, which is a reshape or one of the products."""
        if like.target in RESHAPES:
            return _reshaped(place, matrix, *like.args[1])
        a = next(product.a for product in self.products if product.node is like)
        sizes = [size_of(place, a, axis) for axis in range(value(a).ndim - 1)]
        return matrix if len(sizes) == 1 else _reshaped(place, matrix, *sizes, -1)


def _reshaped(place: Node, node: Node, *sizes: Any) -> Node:
    return add(place, aten.reshape.default, node, list(sizes))


def is_hoistable(node: Node, place: Node, depth: int = 4) -> bool:
    """Whether a node comes before `place`, or is a view or a cast of one that does, and so can move there."""
    is_light = depth > 0 and (graphs.is_view(node) or node.target is graphs.CAST)
    return node < place or (is_light and all(is_hoistable(each, place, depth - 1) for each in node.all_input_nodes))


def _hoist(node: Node, place: Node) -> None:
    if node > place:
        for each in node.all_input_nodes:
            _hoist(each, place)
        place.prepend(node)


def _view(node: Node, shape: tuple[int, int] | None = None) -> View:
    """Describes a node's tensor, or a contiguous one of its type that has this shape."""
    tensor = value(node)
    dtype = dtypes.parse(tensor.dtype)
    if shape:
        return View.dense(dtype, shape)
    strides = tuple(hint(step) * dtype.itemsize for step in tensor.stride())
    return View(dtype, tuple(map(hint, tensor.shape)), strides)


@functools.lru_cache(maxsize=1024)
def _planned(operation: Fused, options: Options, views: tuple[View | None, ...], device: str) -> tuple[float, int]:
    runtime = runtime_for(device)
    program = Program(options, functools.partial(apply_rules, operation.rules), runtime, runtime, len(views))
    operation.lower(program, operation.normalise(options, CallArrays(views)))
    return program.estimate, len(program.steps)
