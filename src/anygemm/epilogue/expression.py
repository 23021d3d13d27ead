"""The epilogue as kernels see it: a typed, straight-line expression from one sum to one stored value.

Every node has a working type (`dtypes.working`), and the inputs of an operation already share one, so a printer
never promotes. The last node has the working type of the result. Storing it only narrows: floats round to nearest
even, integers wrap.

| op | meaning |
|---|---|
| sum | the product's sum, in the problem's accumulator type |
| operand | this element of `problem.operands[detail]`, widened to its working type |
| scalar | run-time scalar number `detail` |
| constant | the finite number `detail` |
| cast | to the node's type. Float to integer truncates and saturates, NaN gives 0; integers wrap; to bool is `!= 0`; never complex to real |
| round_to | a float32 rounded to the narrow float type `detail` and widened again |
| add, subtract, multiply, negative | any number; integers wrap |
| divide | any number; integers truncate, and the divisor is then never 0 or -1 |
| absolute, minimum, maximum | integers and reals; NaN propagates |
| exp, log, sqrt, tanh, erf, sin, cos, rint, floor | reals |
| equal, not_equal, less, less_equal | integers and reals, giving bool |
| bitwise_and, bitwise_or, bitwise_xor | integers and bool |
| left_shift, right_shift | integers, by 0 to width - 1; signed values shift arithmetically |
| where | the second input where the first holds, else the third |
| conjugate | complex |
"""  # noqa: E501

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from anygemm.support import dtypes
from anygemm.support.dtypes import DType


class Node(NamedTuple):
    op: str
    dtype: DType
    inputs: tuple[int, ...] = ()  # positions of earlier nodes
    detail: Any = None


@dataclass(frozen=True)
class Expression:
    nodes: tuple[Node, ...]

    @classmethod
    def plain(cls, accumulator: DType) -> "Expression":
        """The sum itself."""
        return cls((Node("sum", accumulator),))

    @property
    def is_plain(self) -> bool:
        return len(self.nodes) == 1 and self.nodes[0].op == "sum"

    @property
    def dtype(self) -> DType:
        return self.nodes[-1].dtype

    @property
    def scalars(self) -> dict[int, DType]:
        """The type of each run-time scalar that is read, by its number."""
        return {node.detail: node.dtype for node in self.nodes if node.op == "scalar"}

    @property
    def reads_sum(self) -> bool:
        return any(node.op == "sum" for node in self.nodes)

    def rewritten(self, rule: Callable[[Node, Callable[[Node], int]], int]) -> "Expression":
        """`rule` gets a node, and a function that appends one and gives its position. It returns its stand-in's."""
        nodes: list[Node] = []
        moved: list[int] = []

        def append(node: Node) -> int:
            nodes.append(node)
            return len(nodes) - 1

        for node in self.nodes:
            moved.append(rule(node._replace(inputs=tuple(moved[position] for position in node.inputs)), append))
        return Expression(tuple(nodes))

    def resuming(self, operand: int, factor: int = 1) -> "Expression":
        """With a multiple of earlier sums, which that operand holds, added to the sum ahead of all else."""

        def rule(node: Node, append: Callable[[Node], int]) -> int:
            if node.op != "sum":
                return append(node)
            total, earlier = append(node), append(Node("operand", node.dtype, detail=operand))
            if factor != 1:
                multiple = append(Node("constant", node.dtype, detail=factor))
                earlier = append(Node("multiply", node.dtype, (earlier, multiple)))
            return append(Node("add", node.dtype, (total, earlier)))

        return self.rewritten(rule)

    def evaluate(self, total: NDArray[Any], operands: Sequence[NDArray[Any]], scalars: Sequence[Any]) -> NDArray[Any]:
        """The expression in NumPy: the oracle for every printer."""
        values: list[Any] = []
        with np.errstate(all="ignore"):
            for node in self.nodes:
                inputs = [values[position] for position in node.inputs]
                match node.op:
                    case "sum":
                        value = total
                    case "operand":
                        value = operands[node.detail]
                    case "scalar":
                        value = scalars[node.detail]
                    case "constant":
                        value = node.detail
                    case "cast":
                        value = _cast(inputs[0], node.dtype)
                    case "round_to":
                        value = inputs[0].astype(node.detail)
                    case "divide" if dtypes.is_exact(node.dtype):
                        value = (inputs[0] - np.fmod(*inputs)) // inputs[1]
                    case "erf":
                        value = _erf(inputs[0])
                    case _:
                        value = getattr(np, node.op)(*inputs)
                values.append(np.asarray(value).astype(node.dtype))
        return np.broadcast_to(values[-1], total.shape)


_erf: Callable[[Any], Any] = np.vectorize(math.erf, otypes=[float])


def _cast(value: NDArray[Any], dtype: DType) -> NDArray[Any]:
    if dtypes.is_exact(value.dtype) or dtype not in dtypes.INTEGERS:
        return value
    lowest, highest = (dtype.type(limit) for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    inside = np.nan_to_num(value).astype(dtype)
    return np.where(value >= float(highest), highest, np.where(value <= float(lowest), lowest, inside))
