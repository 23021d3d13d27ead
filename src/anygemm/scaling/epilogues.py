"""Rewrites of a problem's epilogue: to carry partial sums, and to do without the types that a device lacks."""

from collections.abc import Callable, Collection
from dataclasses import replace

from anygemm.problem import dtypes
from anygemm.problem.dtypes import DType
from anygemm.problem.expression import Expression, Node
from anygemm.problem.problem import Matrix, Problem

# Given a node, and a function that appends one and returns its position, returns the position of its stand-in.
_Rule = Callable[[Node, Callable[[Node], int]], int]


def _rewritten(expression: Expression, rule: _Rule) -> Expression:
    nodes: list[Node] = []
    moved: list[int] = []

    def append(node: Node) -> int:
        nodes.append(node)
        return len(nodes) - 1

    for node in expression.nodes:
        moved.append(rule(node._replace(inputs=tuple(moved[position] for position in node.inputs)), append))
    return Expression(tuple(nodes))


def storing_sums(problem: Problem, sums: Matrix) -> Problem:
    """Stores its sums as they are, with no epilogue."""
    return replace(problem, out=sums, epilogue=Expression.plain(problem.accumulator), operands=())


def resuming(problem: Problem, sums: Matrix) -> Problem:
    """Adds earlier sums to its own, ahead of the epilogue."""
    if all(node.op != "sum" for node in problem.epilogue.nodes):
        return problem

    def rule(node: Node, append: Callable[[Node], int]) -> int:
        if node.op != "sum":
            return append(node)
        terms = append(node), append(Node("operand", node.dtype, detail=len(problem.operands)))
        return append(Node("add", node.dtype, terms))

    return replace(problem, epilogue=_rewritten(problem.epilogue, rule), operands=(*problem.operands, sums))


def narrowed(problem: Problem, lacking: Collection[DType]) -> tuple[Expression, list[DType]]:
    """The epilogue, and the types in which to send it its operands.

    An operand of a type that the device lacks is cast on the way, if that one cast is all that is done with it.
    """
    nodes, types = problem.epilogue.nodes, [dtypes.native(operand.dtype) for operand in problem.operands]
    for position, node in enumerate(nodes):
        if node.op == "operand" and node.dtype in lacking:
            users = [user for user in nodes if position in user.inputs]
            is_only_cast = len(users) == 1 and users[0].op == "cast"
            # Unlike a kernel, NumPy does not saturate a float that becomes an integer.
            if is_only_cast and (dtypes.is_exact(node.dtype) or not dtypes.is_exact(users[0].dtype)):
                types[node.detail] = users[0].dtype
    held: dict[int, DType] = {}

    def rule(node: Node, append: Callable[[Node], int]) -> int:
        if node.op == "cast" and held.get(node.inputs[0]) == node.dtype:
            return node.inputs[0]
        if node.op != "operand":
            return append(node)
        dtype = dtypes.working(types[node.detail])
        position = append(node._replace(dtype=dtype))
        held[position] = dtype
        return position

    return _rewritten(problem.epilogue, rule), types
