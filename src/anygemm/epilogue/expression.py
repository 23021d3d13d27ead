"""The epilogue as kernels see it: a typed, straight-line expression from one sum to one stored value.

The *sum* is one element of A @ B, as the accumulator holds it. Every node has a working type (`dtypes.working`: bool,
or at least 32 bits wide). The inputs of an operation already share one type, so a kernel generator never promotes.
The last node is the value to store, and has the working type of the result. The store only narrows that value: floats
round to nearest even, and integers wrap. Every generator implements these operations:

| op | meaning |
|---|---|
| sum | the product's sum, in the problem's accumulator type |
| operand | this element of `problem.operands[detail]`, widened to its working type |
| scalar | run-time scalar number `detail` |
| constant | the finite number `detail` |
| cast | the input in the node's type. Float to integer truncates and saturates, NaN gives 0; integers wrap; to bool is `!= 0`; never complex to real |
| view | the bits of a real as a signed integer of the same size, or the other way round |
| round_to | a float32 rounded to the narrow float type `detail` and widened again |
| add, subtract, multiply, negative | any number; integers wrap |
| divide | any number; integers truncate, and the divisor is then never 0 or -1 |
| absolute, minimum, maximum | integers and reals; NaN propagates |
| exp, log, sqrt, tanh, erf, sin, cos, rint, floor | reals |
| equal, not_equal, less, less_equal | integers and reals, giving bool |
| bitwise_and, bitwise_or, bitwise_xor | integers and bool |
| left_shift, right_shift | integers, by 0 to width - 1; signed values shift arithmetically |
| where | the second input if the first is true, else the third |
| conjugate | complex |

The step of an algebra (see `core/algebra.py`) may use two more, which Triton's generator lacks:

| op | meaning |
|---|---|
| bit_count | 32-bit integers: the number of bits that are set |
| multiply_add | reals: the first input times the second, plus the third, fused if the device can |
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
    """One operation of an expression. The table above says what `detail` holds for each `op`."""

    op: str
    dtype: DType
    inputs: tuple[int, ...] = ()  # positions of earlier nodes
    detail: Any = None


@dataclass(frozen=True)
class Expression:
    nodes: tuple[Node, ...]

    @classmethod
    def plain(cls, accumulator: DType) -> "Expression":
        """Returns the expression that stores the sum unchanged."""
        return cls((Node("sum", accumulator),))

    @property
    def is_plain(self) -> bool:
        return len(self.nodes) == 1 and self.nodes[0].op == "sum"

    @property
    def dtype(self) -> DType:
        return self.nodes[-1].dtype

    @property
    def scalars(self) -> dict[int, DType]:
        """The type of each run-time scalar that the expression reads, keyed by the scalar's number."""
        return {node.detail: node.dtype for node in self.nodes if node.op == "scalar"}

    @property
    def reads_sum(self) -> bool:
        return any(node.op == "sum" for node in self.nodes)

    def rewritten(self, rule: Callable[[Node, Callable[[Node], int]], int]) -> "Expression":
        """Returns a copy of the expression in which `rule` has replaced each node.

        `rule(node, append)` is called on the nodes in order, with their inputs already renumbered. `append` adds a node
        to the new expression and returns its position. `rule` returns the position of the node that replaces `node`.
        """
        nodes: list[Node] = []
        moved: list[int] = []

        def append(node: Node) -> int:
            nodes.append(node)
            return len(nodes) - 1

        for node in self.nodes:
            moved.append(rule(node._replace(inputs=tuple(moved[position] for position in node.inputs)), append))
        return Expression(tuple(nodes))

    def evaluate(self, total: NDArray[Any], operands: Sequence[NDArray[Any]], scalars: Sequence[Any]) -> NDArray[Any]:
        """Evaluates the expression in NumPy on the sums `total`. This is the reference for every generator's code."""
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
                    case "view":
                        value = inputs[0].view(node.dtype)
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
    """Saturates a float that is cast to an integer, with NaN giving 0. Other casts are left to `evaluate`."""
    if dtypes.is_exact(value.dtype) or dtype not in dtypes.INTEGERS:
        return value
    lowest, highest = (dtype.type(limit) for limit in (np.iinfo(dtype).min, np.iinfo(dtype).max))
    inside = np.nan_to_num(value).astype(dtype)
    return np.where(value >= float(highest), highest, np.where(value <= float(lowest), lowest, inside))
