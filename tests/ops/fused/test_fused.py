"""The fused operation against float64: on Hopper's kernel if there is one, and otherwise taken apart by its rules."""

import functools
from types import SimpleNamespace
from typing import NamedTuple

import pytest

import anygemm as ag
from anygemm.call import dispatch
from anygemm.call.operation import Call
from anygemm.core.normalise import CallArrays
from anygemm.core.options import Options
from anygemm.epilogue.formula import BIASED, PLAIN, Term
from anygemm.frameworks import has_adapter, views_of
from anygemm.ops.fused.operation import Fused
from anygemm.ops.quantised.weights import header_of
from anygemm.planning.choice import candidates
from anygemm.planning.program import Program
from anygemm.planning.rules import apply_rules
from anygemm.runtimes.registry import runtime_for
from tests.generators.tensor_core.test_generation import H100, assert_compiles_cleanly

torch = pytest.importorskip("torch")
has_adapter(torch.empty(0))  # which loads it

SWIGLU = (Term("operand", detail=0), Term("silu", (0,)), Term("operand", detail=1), Term("multiply", (1, 2)))
GELU = (*BIASED.terms, Term("gelu", (2,)))


class Case(NamedTuple):
    m: int
    widths: tuple
    k: int
    weights: str = "columns"  # or "rows", or a format of `quantize`
    bias: bool = False
    gate: bool = False
    second: bool = False
    norm: tuple | None = None
    matrices: int = 0  # operands by which the result is multiplied
    records: bool = False
    dtype: str = "bfloat16"

    def __str__(self):
        return "-".join(f"{name}={value}".replace(" ", "") for name, value in self._asdict().items() if value)


CASES = [
    Case(300, (200,), 136, bias=True, second=True),
    Case(5000, (1544,), 200, bias=True, second=True),
    Case(5, (328,), 1000, bias=True, second=True, dtype="float16"),
    Case(3, (200,), 384, "int4", bias=True, second=True),
    Case(5000, (1544,), 200, matrices=1),
    Case(3001, (2200,), 136, bias=True, second=True, matrices=2, dtype="float16"),
    Case(130, (72,), 72, matrices=3),
    Case(5000, (1237,), 136, records=True),
    Case(77, (4104,), 264, bias=True, records=True, dtype="float16"),
    Case(1, (256, 64, 72), 520),
    Case(700, (384, 128, 128), 264, bias=True),
    Case(70, (128, 192, 64, 16), 264),
    Case(2, (256, 64, 88), 640, "int4", bias=True),
    Case(40, (128, 128), 256, "nf4", dtype="float16"),
    Case(1, (200, 200), 1032, gate=True),
    Case(19, (328, 328), 264, gate=True, bias=True, dtype="float16"),
    Case(1, (208, 208), 2048, "int4", gate=True),
    Case(70, (336, 336), 384, "int8", gate=True, bias=True),
    Case(1, (200,), 1000, norm=(False, 1e-5, 1)),
    Case(7, (136,), 72, "rows", norm=(True, 1e-3, 2), bias=True, second=True),
    Case(1, (256, 64, 64), 2048, "int4", norm=(False, 1e-6, 1)),
    Case(3, (208, 208), 600, "int4", gate=True, norm=(True, 1e-5, 2), dtype="float16"),
    Case(4, (20000, 20000), 256, gate=True, norm=(False, 1e-5, 0)),
]
# No kernel of Hopper's takes these whole.
AWKWARD = [
    Case(9, (150,), 70, records=True, dtype="float32"),
    Case(70, (128, 64), 264, "rows"),
    Case(9, (50, 30), 70, bias=True),
    Case(9, (51,), 70, bias=True, second=True),
    Case(20, (24, 24), 33, gate=True, norm=(True, 1e-5, 1), dtype="float32"),
    Case(1, (24,), 1, norm=(False, 1e-5, 1), dtype="float32"),
    Case(2, (40, 40), 256, "int4", gate=True),
]


def arranged(case, place):
    """Returns the operation, its arrays with a second result full of NaN, and its exact results."""
    generator, dtype = torch.Generator().manual_seed(0), getattr(torch, case.dtype)

    def normal(*shape, scale=1, shift=0):
        return (torch.randn(shape, generator=generator) * scale + shift).to(place, dtype)

    a, n = normal(case.m, case.k, shift=0.5), sum(case.widths)
    arrays, headers, values = [], [], []
    for width in case.widths:
        weight = normal(width, case.k, scale=case.k**-0.5)
        if case.weights in ("rows", "columns"):
            arrays.append(weight.T.contiguous() if case.weights == "rows" else weight.T)
            headers.append(())
        else:
            packed = ag.quantize(weight.float(), case.weights)
            arrays.append(packed._owner.view(torch.int8))
            headers.append(tuple(header_of(packed)))
            weight = packed.dequantize()
        values.append(weight.double())
    rows, vectors = a.double(), [normal(case.k) for _ in range(case.norm[2] if case.norm else 0)]
    if case.norm:
        rows = rows - rows.mean(1, keepdim=True) * case.norm[0]
        rows = rows / (rows.square().mean(1, keepdim=True) + case.norm[1]).sqrt()
        rows = (rows * vectors[0] if vectors else rows) + sum(vectors[1:])
    biases = [normal(n)] * case.bias
    sums = rows @ torch.cat(values).T + sum(biases)
    formula, expected = BIASED if case.bias else PLAIN, [sums]
    terms, results = formula.terms, (formula.result,)
    if case.second:
        terms, results, expected = GELU, (3, 2), [torch.nn.functional.gelu(sums), sums]
    matrices = [normal(case.m, n, scale=0.1, shift=1) for _ in range(case.matrices)]
    for number, matrix in enumerate(matrices, case.bias):
        terms = (*terms, Term("operand", detail=number), Term("multiply", (results[0], len(terms))))
        results, expected[0] = (len(terms) - 1, *results[1:]), expected[0] * matrix
    if case.gate:
        expected = [torch.nn.functional.silu(sums[:, : n // 2]) * sums[:, n // 2 :]]
    second = [torch.full((case.m, n), torch.nan, dtype=dtype, device=place)] * case.second
    records = [torch.full((case.m, -(-n // 64), 2), torch.nan, device=place)] * case.records
    operation = Fused(tuple(headers), terms, results, SWIGLU * case.gate, case.norm, case.records)
    others = *biases, *matrices, *second, *records, *arrays[1:], *vectors
    return operation, (a, arrays[0], None, *others), expected


def check(case, place, kernel=None):
    operation, arrays, expected = arranged(case, place)
    results = [dispatch.run(Call(operation, Options(kernel=kernel)), arrays)]
    results += [arrays[slot] for slot in operation.slots_of("the second result")]
    for slot in operation.slots_of("the records"):
        (maxima, totals), segments = arrays[slot].unbind(-1), results[0].float().split(64, 1)
        assert torch.equal(maxima, torch.stack([each.amax(1) for each in segments], 1))
        torch.testing.assert_close(maxima + totals.log(), torch.stack([each.logsumexp(1) for each in segments], 1))
    tolerance = max(3 * torch.finfo(results[0].dtype).eps, 1e-5)
    for result, exact in zip(results, expected, strict=True):
        torch.testing.assert_close(
            result.double(), exact, rtol=tolerance, atol=tolerance * float(exact.abs().max()) / 3
        )


@pytest.mark.parametrize("case", CASES + AWKWARD, ids=str)
def test_results(case, place):
    check(case, place)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_kind_of_tile(case, place):
    if place == "cpu" or runtime_for(place).device.capability != 90:
        pytest.skip("only Hopper's kernel takes these whole")
    operation, arrays, _ = arranged(case, place)
    problem = operation.normalise(Options(), CallArrays(views_of(arrays))).problem
    kinds = {}
    for choice in candidates(problem, runtime_for(place).device, "cuda.wgmma"):
        config = choice.config
        kinds.setdefault(
            (config.swap, config.alternate, config.cluster_k > 1, config.cluster > 1, config.tile_m), choice
        )
    for choice in kinds.values():
        check(case, place, choice.name)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_hopper_takes_it_in_one_launch_that_compiles(case):
    operation, arrays, _ = arranged(case, "cpu")
    runtime = SimpleNamespace(device=H100)
    program = Program(Options(), functools.partial(apply_rules, operation.rules), runtime, runtime, len(arrays))
    operation.lower(program, operation.normalise(Options(), CallArrays(views_of(arrays))))
    [step] = program.steps
    assert_compiles_cleanly([step.launch], H100)


@pytest.mark.parametrize("case", [CASES[0], CASES[-2]], ids=str)
def test_an_operation_survives_as_text(case):
    operation = arranged(case, "cpu")[0]
    assert Fused.from_text(operation.text()) == operation
