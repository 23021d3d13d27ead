"""The operation that a compiled graph runs in place of its products, their epilogues and the norm before them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING

from anygemm.call.operation import Operation
from anygemm.core.gate import Gate
from anygemm.core.matrix import Matrix
from anygemm.core.norm import Norm
from anygemm.core.normalise import CallArrays, Product, checked_views, row_of, unturned_matmul, with_gate
from anygemm.core.options import Options
from anygemm.core.problem import Problem
from anygemm.core.promotion import Types, decide_types
from anygemm.core.reduction import Reduction
from anygemm.core.slots import B_SLOT, FIRST_OPERAND_SLOT, OUT_SLOT
from anygemm.core.views import View
from anygemm.epilogue.expression import Expression, Node
from anygemm.epilogue.formula import PLAIN, Formula, Term
from anygemm.ops.quantised.weights import view_from, view_of
from anygemm.support import dtypes

if TYPE_CHECKING:
    from anygemm.planning.rules import Rule

Header = tuple[int, ...]  # describes quantised weights, as in `ops/quantised/weights.py`. It is empty for floats.
SOFTMAX_RECORDS = Reduction("logsumexp", 64)


@dataclass(frozen=True)
class Fused(Operation):
    """Multiplies a matrix by one or more matrices of weights, whose results lie side by side in one array.

    The arrays are A, the first weights and `out` or None. Then come the epilogue's operands, any second result, any
    records, the other weights, and the norm's vectors. Quantised weights are passed as bytes.

    Every field is plain data, so that a compiled graph can hold the operation as text.
    """

    headers: tuple[Header, ...] = ((),)  # one for each matrix of weights
    terms: tuple[Term, ...] = PLAIN.terms  # the epilogue, as in a `Formula`
    results: tuple[int, ...] = (0,)  # the term that is stored in `out`, and the one for any second result
    gate: tuple[Term, ...] = ()  # a function of two weights' results, which are its operands. Its last term is stored.
    norm: tuple[bool, float, int] | None = None  # `Norm.is_centred`, `Norm.epsilon`, and the number of its vectors
    has_records: bool = False  # whether the result's `SOFTMAX_RECORDS` are stored too, as contiguous float32

    def text(self) -> str:
        plain = replace(self, terms=tuple(map(tuple, self.terms)), gate=tuple(map(tuple, self.gate)))  # type: ignore[arg-type]
        return repr(tuple(getattr(plain, field.name) for field in fields(self)))

    @classmethod
    def from_text(cls, text: str) -> Fused:
        plain = cls(*ast.literal_eval(text))
        return replace(plain, terms=tuple(map(Term._make, plain.terms)), gate=tuple(map(Term._make, plain.gate)))

    @property
    def operand_count(self) -> int:
        return sum(term.op == "operand" for term in self.terms)

    @property
    def array_names(self) -> tuple[str, ...]:
        names = ["a", "b", "out", *["an operand"] * self.operand_count, *["the second result"] * len(self.results[1:])]
        names += (
            ["the records"] * self.has_records
            + ["b"] * len(self.headers[1:])
            + ["the norm"] * (self.norm[2] if self.norm else 0)
        )
        return tuple(names)

    def slots_of(self, name: str) -> list[int]:
        return [slot for slot, each in enumerate(self.array_names) if each == name]

    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        views, weight_slots = arrays.views, self.slots_of("b")
        a, out = views[0], views[OUT_SLOT]
        weights = [
            checked_views((a, weights_view(views[slot], header), out), ("a", "b", "out"), options)[B_SLOT]
            for slot, header in zip(weight_slots, self.headers, strict=True)
        ]
        whole = replace(weights[0], shape=(weights[0].shape[0], sum(each.shape[1] for each in weights)))
        operands = views[FIRST_OPERAND_SLOT : FIRST_OPERAND_SLOT + self.operand_count + len(self.results[1:])]
        names = self.array_names[FIRST_OPERAND_SLOT:][: len(operands)]
        formulas = [Formula(self.terms, result, names, is_traced=True) for result in self.results]
        types, *others = (
            _reading_all(decide_types(a, whole, None, operands, each, options.dtype, True), len(operands))
            for each in formulas
        )
        product = unturned_matmul(formulas[0], options, CallArrays((a, whole, out, *operands)), types)
        if not (problem := product.problem):
            return product

        def part(slot: int, view: View) -> Matrix:
            alone = unturned_matmul(PLAIN, options, CallArrays((a, view, None))).problem
            assert alone
            return replace(alone.b, slot=slot)

        problem = replace(
            problem,
            second_epilogue=others[0].epilogue if others else None,
            b_parts=tuple(map(part, weight_slots, weights)) if len(weights) > 1 else (),
            norm=self.norm
            and Norm(*self.norm[:2], tuple(row_of(views[slot], slot) for slot in self.slots_of("the norm"))),
        )
        for slot in self.slots_of("the records"):
            records = Matrix.dense(slot, dtypes.FLOAT32, problem.out.shape).reduced(SOFTMAX_RECORDS)
            problem = replace(problem, records=records)
        return with_gate(Product(product.result, problem), self._gate() if self.gate else None)

    def _gate(self) -> Gate:
        sums = View.dense(dtypes.FLOAT32, (1, 1))
        formula = Formula(self.gate, len(self.gate) - 1, ("the gate", "the up value"), is_traced=True)
        function = _reading_all(decide_types(sums, sums, None, (sums, sums), formula, sums.dtype, True), 2).epilogue
        return Gate(function)

    @property
    def rules(self) -> Sequence[Rule[Problem]]:
        from anygemm.ops.fused.lowering import FUSED_RULES

        return FUSED_RULES


def weights_view(array: View, header: Header) -> View:
    """Returns the view of B. If there is a header, `array` is the view of the bytes that it describes."""
    if not header:
        return array
    lines = view_from(header, array.shape[0])
    assert lines.coded
    return view_of(lines.coded, lines.shape, False)


def _reading_all(types: Types, count: int) -> Types:
    """Numbers the epilogue's operands as the formula does, so that two epilogues can share one list of them."""

    def rule(node: Node, append: Callable[[Node], int]) -> int:
        return append(node._replace(detail=types.operands_read[node.detail]) if node.op == "operand" else node)

    epilogue: Expression = types.epilogue.rewritten(rule)
    return types._replace(epilogue=epilogue, operands_read=tuple(range(count)))
