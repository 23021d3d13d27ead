"""Rewrites a problem's epilogue to do without the types that a device lacks."""

from collections.abc import Callable, Collection

from anygemm.core.problem import Problem
from anygemm.epilogue.expression import Expression, Node
from anygemm.support import dtypes
from anygemm.support.dtypes import DType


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
    held: set[tuple[int, DType]] = set()  # each operand's position, with its type

    def rule(node: Node, append: Callable[[Node], int]) -> int:
        if node.op == "cast" and (node.inputs[0], node.dtype) in held:
            return node.inputs[0]
        if node.op != "operand":
            return append(node)
        dtype = dtypes.working(types[node.detail])
        position = append(node._replace(dtype=dtype))
        held.add((position, dtype))
        return position

    return problem.epilogue.rewritten(rule), types
