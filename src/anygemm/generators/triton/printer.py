"""This module prints the epilogue, and the conversions of loaded and stored values, as Triton source."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anygemm.epilogue.expression import Expression, Node
from anygemm.support import dtypes
from anygemm.support.dtypes import DType

# The Triton expression for each operation of an epilogue. The two tables after this one amend it for floats.
_FORMS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "negative": "-{}",
    "divide": "{} // {}",
    "absolute": "tl.abs({})",
    "minimum": "tl.minimum({}, {})",
    "maximum": "tl.maximum({}, {})",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "bitwise_and": "{} & {}",
    "bitwise_or": "{} | {}",
    "bitwise_xor": "{} ^ {}",
    "left_shift": "{} << {}",
    "right_shift": "{} >> {}",
    "where": "tl.where({}, {}, {})",
}
_FLOAT64_FORMS = _FORMS | {
    "negative": "{} * -1.0",  # Triton's minus is 0 - x, which loses the sign of zero
    "divide": "{} / {}",
    "sqrt": "tl.sqrt({})",
    "rint": "nearest_whole({})",
    "minimum": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "maximum": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    **{name: f"libdevice.{name}({{}})" for name in ("exp", "log", "tanh", "erf", "sin", "cos", "floor")},
}
# In float32, Triton's `/` and `tl.sqrt` are approximate. The `_rn` functions round correctly.
_FLOAT32_FORMS = _FLOAT64_FORMS | {"divide": "tl.div_rn({}, {})", "sqrt": "tl.sqrt_rn({})"}
_FORMS_BY_TYPE = {dtypes.FLOAT32: _FLOAT32_FORMS, dtypes.FLOAT64: _FLOAT64_FORMS}


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == dtypes.BOOL else f"tl.{dtype.name}"


@dataclass(frozen=True)
class Printer:
    # Types that are loaded and stored as unsigned bits, and converted by the functions in templates/floats.py.jinja.
    emulated: tuple[DType, ...]

    def stored_type(self, dtype: DType) -> DType:
        """Returns the type in which the kernel loads and stores elements of `dtype`."""
        return np.dtype(f"u{dtype.itemsize}") if dtype in self.emulated or dtype == dtypes.BOOL else dtype

    def widen(self, value: str, dtype: DType, to: DType) -> str:
        """Returns source that converts `value`, an element of `dtype` as it was loaded, to the wider type `to`."""
        if dtype == dtypes.BOOL:
            value = f"({value} != 0)"
        elif dtype in self.emulated:
            value, dtype = f"from_{dtype.name}({value})", dtypes.FLOAT32
        return value if dtype == to else f"{value}.to({type_name(to)})"

    def narrow(self, value: str, dtype: DType) -> str:
        """Returns source that converts `value`, from the type that `dtype` is computed in, to its stored form."""
        if dtype in self.emulated:
            return f"to_{dtype.name}({value})"
        return f"{value}.to({type_name(self.stored_type(dtype))})"

    def statements(self, epilogue: Expression, operand_types: Sequence[DType], result_type: DType) -> list[str]:
        """Returns the epilogue as lines of source, which leave the result in `value`, ready to store.

        The lines read the sums from `total`, operands from `loaded0`, `loaded1`..., and scalars from `scalar0`...
        """
        lines, blocks = [], set[int]()  # `blocks` holds the positions of the nodes that are not scalars
        for position, node in enumerate(epilogue.nodes):
            value = self._node(node, epilogue, operand_types)
            if node.op in ("sum", "operand") or blocks.intersection(node.inputs):
                blocks.add(position)
            elif node.op in ("equal", "not_equal", "less", "less_equal"):
                # Triton's interpreter would broadcast a comparison of scalars in the type of its inputs.
                value = f"tl.where({value}, True, False)"
            lines.append(f"v{position} = {value}")
        return [*lines, f"value = {self.narrow(f'v{len(lines) - 1}', result_type)}"]

    def _node(self, node: Node, epilogue: Expression, operand_types: Sequence[DType]) -> str:
        inputs = [f"v{position}" for position in node.inputs]
        match node.op:
            case "sum":
                return "total"
            case "operand":
                return self.widen(f"loaded{node.detail}", operand_types[node.detail], node.dtype)
            case "scalar":
                return f"scalar{node.detail}"
            case "constant":
                return _constant(node.detail, node.dtype)
            case "cast":
                return _cast(inputs[0], epilogue.nodes[node.inputs[0]].dtype, node.dtype)
            case "view":
                return f"{inputs[0]}.to({type_name(node.dtype)}, bitcast=True)"
            case "round_to":
                return self.widen(self.narrow(inputs[0], node.detail), node.detail, node.dtype)
            case _:
                return _FORMS_BY_TYPE.get(node.dtype, _FORMS)[node.op].format(*inputs)


def _constant(value: float, dtype: DType) -> str:
    return f"tl.full((), {int(value) if dtypes.is_exact(dtype) else float(value)!r}, {type_name(dtype)})"


def _cast(value: str, source: DType, target: DType) -> str:
    """Returns source for a conversion. A float that becomes an integer saturates, and NaN becomes 0."""
    if target == dtypes.BOOL:
        return f"{value} != 0"
    if dtypes.is_exact(source) or not dtypes.is_exact(target):
        return f"{value}.to({type_name(target)})"
    limits = np.iinfo(target)
    return f"saturate({value}, {_constant(limits.min, target)}, {_constant(limits.max, target)})"
