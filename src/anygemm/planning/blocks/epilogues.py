"""Rewrites a problem's epilogue to do without the types that a device lacks."""

from collections.abc import Callable, Collection

from anygemm.core.problem import Problem
from anygemm.epilogue.expression import Expression, Node
from anygemm.support import dtypes
from anygemm.support.dtypes import DType


def narrowed(problem: Problem, lacking: Collection[DType]) -> tuple[Expression, list[DType]]:
    """Returns the rewritten epilogue, and the type in which each of its operands is to be sent to the device.

    If the device lacks an operand's type, and the epilogue only casts that operand, then NumPy does the cast during the
    transfer instead. Any other use of a lacking type remains in the epilogue.
    """
    nodes, types = problem.epilogue.nodes, [dtypes.native(operand.dtype) for operand in problem.operands]
    for position, node in enumerate(nodes):
        if node.op == "operand" and node.dtype in lacking:
            users = [user for user in nodes if position in user.inputs]
            is_only_cast = len(users) == 1 and users[0].op == "cast"
            # A cast from a float to an integer must stay in the kernel, because NumPy's does not saturate.
            if is_only_cast and (dtypes.is_exact(node.dtype) or not dtypes.is_exact(users[0].dtype)):
                types[node.detail] = users[0].dtype
    held: set[tuple[int, DType]] = set()  # the position and the type of each operand's node in the new epilogue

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
