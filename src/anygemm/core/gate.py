"""A *gate* makes one value of each pair of a product's columns, as SwiGLU does in a language model.

One column of a pair is called the *gate* and the other the *up* column. The product's epilogue applies to both first.
"""

from typing import NamedTuple

from anygemm.epilogue.builder import Builder, Symbol
from anygemm.epilogue.composites import COMPOSITES
from anygemm.epilogue.expression import Expression
from anygemm.support.dtypes import DType


class Gate(NamedTuple):
    """The function `activation(gate) * up`, gpt-oss's clamped form of it, or any other function of the two."""

    # One of `gemm`'s activations, "clamped", or an expression whose two operands are the gate and the up value.
    activation: str | Expression
    is_interleaved: bool = False  # whether gate and up columns alternate. If not, all the gate columns come first.
    # The next two numbers are for "clamped": the sigmoid's slope, and the limit on both inputs.
    slope: float = 0
    limit: float = 0

    def value(self, gate: Symbol, up: Symbol) -> Symbol:
        """Builds the function. `gate` and `up` must be operands 0 and 1 of their builder."""
        if isinstance(self.activation, Expression):
            return gate.build.resume(self.activation)
        apply = gate.build.apply
        if self.activation != "clamped":
            return apply(self.activation, gate) * up
        gate, up = apply("minimum", gate, self.limit), apply("maximum", apply("minimum", up, self.limit), -self.limit)
        return gate * apply("expit", gate * self.slope) * (up + 1)

    def expression(self, dtype: DType) -> Expression:
        """Returns the function as an expression, whose two operands are the gate and the up value."""
        build = Builder(dtype, COMPOSITES)
        return build.expression(self.value(*(build.node("operand", dtype, detail=number) for number in (0, 1))))[0]
