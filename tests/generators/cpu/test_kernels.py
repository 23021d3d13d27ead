"""Every micro-kernel and packer, for each instruction set that this CPU has, in every configuration on offer."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from anygemm.core.normalise import CallArrays
from anygemm.core.options import Options
from anygemm.core.views import View
from anygemm.epilogue.expression import Expression, Node
from anygemm.generators.cpu.families.loop_family import LoopFamily
from anygemm.generators.cpu.isa import INSTRUCTION_SETS
from anygemm.generators.cpu.launch import SCRATCH_BYTES, RecordHead
from anygemm.generators.cpu.loops.blocking import SHARED_BYTES
from anygemm.generators.cpu.loops.nest import IN_SCRATCH, Nest
from anygemm.generators.cpu.microkernels.arithmetic import for_types
from anygemm.ops.einsum.operation import Einsum
from anygemm.ops.einsum.subscripts import Indices
from anygemm.support import dtypes
from tests.support import assert_product, exact_product, natural_result, random_values, small_integers
from tests.support.cpu import CODE_PATHS, USABLE, at_page_edge, choices, launch, problem_of

TYPES = [
    ("float32", "float32", "float32"),
    ("float64", ">f4", ">f8"),
    ("complex64", "complex64", "complex64"),
    ("complex128", "int16", "complex128"),
    ("float16", "float16", "float16"),
    ("bfloat16", "bfloat16", "float32"),
    ("float8_e4m3fn", "float8_e5m2", "bfloat16"),
    ("int8", "int8", "int32"),
    ("uint8", "int8", "int32"),
    ("int8", "uint8", "int32"),
    ("uint8", "uint8", "uint32"),
    ("uint16", "uint16", "uint16"),
    ("bool", "bool", "int32"),
    ("int32", "uint32", "int64"),
]
# Past one tile and one panel, with tails in every direction; a row; a column; deep enough for slices; K = 0.
SHAPES = [(35, 83, 70), (1, 131, 37), (150, 1, 20), (3, 5, 40_000), (9, 17, 0)]


def distinct_cases():
    """Leaves out an instruction set where the one below it has the same vectors and the same multiply-adds."""
    for names in TYPES:
        a, b, out = (dtypes.native(np.dtype(name)) for name in names)
        a, b = (dtypes.INT16 if out.itemsize == 2 and each == dtypes.UINT16 else each for each in (a, b))
        distinct = {}
        for isa in map(INSTRUCTION_SETS.get, reversed(USABLE)):
            best = for_types(a, b, dtypes.working(out), isa)[0]
            is_fused = best.unit == "int16 pairs" and isa.has("avx512vnni")
            distinct.setdefault((isa.vector_bytes, isa.registers, best, is_fused), isa.name)
        yield from (pytest.param(isa, names, id="-".join((isa, *names))) for isa in distinct.values())


def operands(shape, names, batch=()):
    (m, n, k), is_exact = shape, np.dtype(names[2]).kind in "iu"
    make = random_values if is_exact else small_integers
    a, b = make((*batch, m, k), names[0], seed=1), make((*batch, k, n), names[1], seed=2)
    return a, b, (a.astype(np.int64) @ b.astype(np.int64) if is_exact else exact_product(a, b)).astype(names[2])


def check(family, config, a, b, expected, threads=None):
    arrays = [a, b, at_page_edge(np.full_like(expected, 77))]
    launch(family, config, problem_of(arrays, dtypes.working(expected.dtype)), arrays, threads)
    np.testing.assert_array_equal(arrays[2], expected, err_msg=f"{family} {config} {a.strides} {b.strides}")


@pytest.mark.parametrize(("isa", "names"), list(distinct_cases()))
def test_every_configuration_stays_inside_its_operands(isa, names):
    for shape, layout in itertools.product(SHAPES, "CF"):
        a, b, expected = operands(shape, names)
        a, b = at_page_edge(a, layout), at_page_edge(b, layout)
        for family, config in choices(problem_of([a, b, expected], dtypes.working(expected.dtype)), isa):
            check(family, config, a, b, expected)


@pytest.mark.parametrize(("isa", "names"), list(distinct_cases()))
def test_a_few_rows_that_are_transposed_in_slabs(isa, names):
    for m, k in ((2, 131), (3, 128), (4, 65), (7, 200), (8, 67)):
        a, b, expected = operands((m, 9, k), names)
        a, b = at_page_edge(a, "F"), at_page_edge(b, "F")
        for family, config in choices(problem_of([a, b, expected], dtypes.working(expected.dtype)), isa):
            if family.name == "cpu.dot":
                check(family, config, a, b, expected)


@pytest.mark.parametrize("names", [TYPES[index] for index in (0, 2, 5, 7)], ids="-".join)
def test_any_blocks_strides_and_thread_counts(names):
    choose = random.Random(0).choice
    for _ in range(60):
        shape = [choose([2, 7, 33, 64, 150]), choose([5, 48, 100, 300]), choose([1, 6, 64, 200])]
        a, b, expected = operands(shape, names, batch=choose([(), (), (2, 3)]))
        a, b = (
            choose([x, np.repeat(x, 2, -1)[..., ::2], x[..., ::-1, :].copy()[..., ::-1, :], x.mT.copy().mT])
            for x in (a, b)
        )
        problem = problem_of([a, b, expected], dtypes.working(expected.dtype))
        family, config = choose([pair for pair in choices(problem, USABLE[-1]) if pair[0].name == "cpu.blocked"])
        changes = {"depth": [64, 128], "columns": [1, 100], "split_k": [1, 3], "pack_a": [0, 1], "pack_b": [0, 1]}
        for name, values in changes.items():
            changed = replace(config, **{name: choose(values)})
            config = config if family.config_refusal(problem, changed) else changed
        check(family, config, a, b, expected, threads=choose([1, 2, 3, 5]))


@pytest.mark.parametrize("isa", sorted({USABLE[0], *USABLE[1:2], USABLE[-1]}))
@pytest.mark.parametrize("names", [TYPES[index] for index in (0, 1, 2, 4, 7)], ids="-".join)
def test_tiny_and_tall_shapes(isa, names):
    flat = [((3, 3, 3), "C"), ((2, 5, 4), "F"), ((37, 2, 3), "C"), ((1, 50, 3), "F")]
    by_columns = [((37, 3, 4), "C"), ((41, 2, 3), "F"), ((35, 7, 9), "C"), ((50, 9, 11), "F")]
    for shape, layout in flat + by_columns:
        a, b, expected = operands(shape, names, batch=(2, 9))
        a, b = at_page_edge(a, layout), at_page_edge(b, layout)
        found = choices(problem_of([a, b, expected], dtypes.working(expected.dtype)), isa)
        check(*next(pair for pair in found if pair[0].name == "cpu.tiny"), a, b, expected, threads=3)


@pytest.mark.parametrize("isa", sorted({USABLE[0], USABLE[-1]}))
@pytest.mark.parametrize("names", [TYPES[index] for index in (0, 2, 7)], ids="-".join)
def test_tiny_and_tall_shapes_with_gaps_between_the_lines_of_a(isa, names):
    for shape, layout in [((3, 1, 3), "C"), ((5, 2, 3), "F"), ((37, 1, 3), "C"), ((41, 5, 6), "C")]:
        a, b, expected = operands(shape, names, batch=(9,))
        a = at_page_edge(np.pad(a, ((0, 0), (1, 0), (1, 0)), constant_values=1), layout)[:, 1:, 1:]
        found = choices(problem_of([a, b, expected], dtypes.working(expected.dtype)), isa)
        check(*next(pair for pair in found if pair[0].name == "cpu.tiny"), a, b, expected, threads=3)


@pytest.mark.parametrize("names", [TYPES[index] for index in (0, 3, 7)], ids="-".join)
def test_tall_shapes_with_gaps_in_b(names):
    for shape, layout in [((37, 1, 3), "C"), ((41, 3, 2), "F")]:
        a, b, expected = operands(shape, names, batch=(3,))
        b = at_page_edge(np.repeat(np.repeat(b, 2, 1), 3, 2), layout)[:, 1::2, 2::3]
        found = choices(problem_of([a, b, expected], dtypes.working(expected.dtype)), USABLE[-1])
        check(*next(pair for pair in found if pair[0].name == "cpu.tiny"), a, b, expected, threads=2)


@pytest.mark.parametrize("names", [TYPES[index] for index in (0, 2, 7)], ids="-".join)
def test_a_few_rows_with_gaps_both_ways(names):
    a, b, expected = operands((3, 9, 70), names)
    a = at_page_edge(np.repeat(a, 2, 0), "F")[1::2]
    for family, config in choices(problem_of([a, b, expected], dtypes.working(expected.dtype)), USABLE[-1]):
        check(family, config, a, b, expected)


@pytest.mark.parametrize("step", [0, 1])
def test_a_batch_whose_bs_are_one_or_overlap(step):
    """A shared B is packed only once, and one that differs at all is packed again."""
    a, b, _ = operands((5, 7, 90), TYPES[4], batch=(4,))
    b = np.lib.stride_tricks.as_strided(b, strides=(step * b.itemsize, *b.strides[1:]))
    expected = exact_product(a, b).astype(a.dtype)
    for family, config in choices(problem_of([a, b, expected], dtypes.FLOAT32), USABLE[-1]):
        check(family, config, a, b, expected, threads=1)


@pytest.mark.skipif("avx512_bf16" not in USABLE, reason="it needs the bfloat16 instructions")
@pytest.mark.parametrize("n", [1, 16, 17, 33, 50, 64, 65, 97, 1500])
def test_a_micro_kernel_that_rounds_its_sums_agrees_with_the_store(n):
    a, b = random_values((15, 21), "bfloat16"), random_values((21, n), "bfloat16", seed=1)
    a[1, 0], a[2, 3], a[4] = np.nan, np.inf, 1e-38
    results = []
    for layout in "CF":  # the micro-kernel cannot write a column-major result
        arrays = [a, b, at_page_edge(np.zeros((15, n), a.dtype), layout)]
        problem = problem_of(arrays, dtypes.FLOAT32)
        family, config = next(each for each in choices(problem, "avx512_bf16") if each[0].name == "cpu.blocked")
        assert family._oriented_blocking(problem, config).rounds_sums == (layout == "C" or n == 1)
        launch(family, config, problem, arrays)
        results.append(arrays[2].astype(np.float32))
    np.testing.assert_array_equal(*results)


def test_a_tiny_matrix_that_is_picked_from_across_many_vectors():
    a, b, expected = operands((4, 15, 15), TYPES[0])
    found = choices(problem_of([a, b := at_page_edge(b, "F"), expected], dtypes.FLOAT32), USABLE[-1])
    for family, config in found:
        check(family, config, a, b, expected)


@pytest.mark.parametrize(("isa", "level2_bytes"), [("avx2", 1 << 19), ("amx", 2 << 20)])
@pytest.mark.parametrize("names", [("f8",) * 3, *TYPES[3:8:2]], ids="-".join)
def test_scratch_holds_any_problem(isa, level2_bytes, names):
    """Plans huge products without running them."""
    for (m, n, k), layout in itertools.product(itertools.product([1, 30, 1000, 100_000], repeat=3), "CF"):
        shapes = [(m, k) if layout == "C" else (k, m), (k, n), (m, n)]
        a, *others = [
            np.lib.stride_tricks.as_strided(np.empty(1, t), s, (s[1] * np.dtype(t).itemsize, np.dtype(t).itemsize))
            for t, s in zip(names, shapes, strict=True)
        ]
        is_gram = layout == "F" and m == n
        problem = problem_of([a if layout == "C" else a.T, *others], dtypes.working(others[1].dtype), is_gram=is_gram)
        for family, config in choices(problem, isa, level2_bytes=level2_bytes):
            if isinstance(family, LoopFamily):
                assert family.config_refusal(problem, config) is None
                nest = Nest(
                    *family.emit(problem, config, None)[0].record(3)[len(RecordHead._fields) :][: len(Nest._fields)]
                )
                rows = min(nest.task_rows, nest.m) if nest.sums_row else nest.chunk_rows
                assert nest.sums_in != IN_SCRATCH or nest.sums + rows * nest.sums_pitch <= SCRATCH_BYTES - SHARED_BYTES


@pytest.mark.parametrize(("isa", "level2_bytes"), [("avx2", 1 << 19), ("amx", 2 << 20)])
@pytest.mark.parametrize("dtype", ["complex128", "bfloat16", "int8"])
def test_scratch_holds_any_scattered_problem(isa, level2_bytes, dtype):
    for i, a, j, k in itertools.product([1, 300], [2, 320], [1, 300], [3, 320]):
        sizes = {"i": i, "a": a, "j": j, "b": a, "k": k, "c": 64}
        for terms in (("ikac", "kbcj", "ijab"), ("cika", "jkbc", "iajb")):
            views = [View.dense(np.dtype(dtype), tuple(map(sizes.get, term))) for term in terms]
            problem, _ = next(
                Einsum(Indices(*terms)).normalise(Options(), CallArrays(views)).contraction.arrangements()
            )
            for family, config in choices(problem, isa, level2_bytes=level2_bytes):
                assert family.config_refusal(problem, config) is None
                assert family.emit(problem, config, None)[0].record(3)


@pytest.mark.parametrize("isa", CODE_PATHS)
@pytest.mark.parametrize("dtype", ["float32", "complex128", "bfloat16", "int8"])
def test_a_symmetric_result_has_the_same_bits_on_any_number_of_threads(isa, dtype):
    for shape, layout in [((203, 300), "F"), ((2, 77, 530), "C"), ((40, 9000), "F"), ((7, 300), "F")]:
        x = at_page_edge(random_values(shape, dtype), layout)
        arrays = [x, x.mT, at_page_edge(np.empty((*shape[:-1], shape[-2]), natural_result(dtype)))]
        problem = problem_of(arrays, dtypes.working(arrays[2].dtype), is_gram=True)
        for family, config in choices(problem, isa):
            results = set()
            for threads in (1, 2, 5):
                arrays[2][...] = 77
                launch(family, config, problem, arrays, threads)
                results.add(arrays[2].tobytes())
            assert_product(arrays[2], x, x.mT, config)
            assert len(results) == 1 and (arrays[2] == arrays[2].mT).all(), config


@pytest.mark.parametrize("level2_bytes", [1 << 19, 2 << 20])
def test_few_rows_against_a_b_that_streams_by(level2_bytes):
    a, b, expected = operands((13, 4101, 1100), TYPES[0])
    problem = problem_of([a, b := at_page_edge(b), expected], dtypes.FLOAT32)
    family, config = choices(problem, USABLE[-1], level2_bytes=level2_bytes)[0]
    assert config.depth <= 64 and not config.pack_b
    for threads in (1, 5):
        check(family, config, a, b, expected, threads)


@pytest.mark.skipif("avx2" not in USABLE, reason="it is the route of a CPU with 16 registers")
def test_few_rows_against_weights_that_are_read_in_place():
    a, b, expected = operands((13, 4101, 300), TYPES[0])
    problem = problem_of([a, b := at_page_edge(b.T.copy()).T, expected], dtypes.FLOAT32)
    [(family, config)] = [choice for choice in choices(problem, "avx2") if getattr(choice[1], "transposed", False)]
    assert not config.pack_a and family._oriented_blocking(problem, config).kernel.streams_a
    for threads in (1, 5):
        check(family, config, a, b, expected, threads)


@pytest.mark.parametrize("isa", CODE_PATHS)
@pytest.mark.parametrize("density", [0, 0.03, 0.2, 0.5, 1])
def test_sums_of_bools_stop_only_when_they_are_true(isa, density):
    generator = np.random.default_rng(0)
    truth = Expression((Node("sum", dtypes.INT32), Node("cast", dtypes.BOOL, (0,))))
    for (m, n, k), layout in itertools.product([(45, 150, 700), (1, 333, 200), (2, 70, 3000), (216, 22, 80)], "CF"):
        a, b = generator.random((m, k)) < density, generator.random((k, n)) < density
        if density < 1:  # one sum that only its last term settles, and a column that nothing does
            b[:, [5, n - 20]], a[-1, -1], b[-1, 5] = False, True, True
        arrays = [at_page_edge(a, layout), at_page_edge(b, layout), at_page_edge(expected := a @ b)]
        problem = problem_of(arrays, dtypes.INT32, truth)
        for (family, config), threads in itertools.product(choices(problem, isa), (1, 3)):
            arrays[2][...] = ~expected
            launch(family, config, problem, arrays, threads)
            np.testing.assert_array_equal(arrays[2], expected, err_msg=str(config))


@pytest.mark.parametrize("isa", CODE_PATHS)
@pytest.mark.parametrize(
    ("m", "n", "layouts"), [(1, 1, "CC"), (2, 3, "CF"), (1, 2, "CC"), (3, 8, "FC"), (2, 75, "CC"), (37, 2, "FF")]
)
def test_a_search_for_a_true_term_finds_it_anywhere_along_k(isa, m, n, layouts):
    truth = Expression((Node("sum", dtypes.INT32), Node("cast", dtypes.BOOL, (0,))))
    for k in (8, 17, 32, 33, 97):
        # Product i has true terms only at place i, and the last has none. A true byte need not be 1.
        generator, own_place = np.random.default_rng(k), np.eye(k + 1, k, dtype=bool)
        a, b = generator.random((k + 1, m, k)) < 0.7, generator.random((k + 1, k, n)) < 0.7
        b &= own_place[..., None] | ~a.any(1)[..., None]
        factors = (
            at_page_edge(each * np.uint8(byte), order)
            for each, byte, order in zip((a, b), (2, 129), layouts, strict=True)
        )
        arrays = [*(each.view(bool) for each in factors), at_page_edge(~(expected := a @ b))]
        problem = problem_of(arrays, dtypes.INT32, truth)
        searches = [each for each in choices(problem, isa) if each[0].name == "cpu.first_true"]
        assert len(searches) > 1 or layouts == "CF"
        for search in searches:
            arrays[2][...] = ~expected
            launch(*search, problem, arrays, threads=3)
            np.testing.assert_array_equal(arrays[2], expected, err_msg=str(search))


@pytest.mark.parametrize("isa", CODE_PATHS)
@pytest.mark.parametrize("step", [2, 3, 4])
def test_a_search_by_rows_ignores_the_gaps_in_b(isa, step):
    truth, generator = (
        Expression((Node("sum", dtypes.INT32), Node("cast", dtypes.BOOL, (0,)))),
        np.random.default_rng(0),
    )
    for n in (2, 32, 75):
        a, b = generator.random((3, 21)) < 0.2, at_page_edge(np.ones((21, (n - 1) * step + 1), bool))[:, ::step]
        b[...] = generator.random(b.shape) < 0.2
        arrays = [a, b, at_page_edge(~(expected := a @ b))]
        problem = problem_of(arrays, dtypes.INT32, truth)
        search = next(each for each in choices(problem, isa) if getattr(each[1], "by_rows", False))
        launch(*search, problem, arrays)
        np.testing.assert_array_equal(arrays[2], expected)


def test_settled_sums_read_no_further_terms():
    """All but the first rows of B lie on a page that it is fatal to read."""
    a, first_rows = np.ones((20, 300), bool), at_page_edge(np.ones((64, 12), bool))
    arrays = [a, np.lib.stride_tricks.as_strided(first_rows, (300, 12)), np.zeros((20, 12), bool)]
    truth = Expression((Node("sum", dtypes.INT32), Node("cast", dtypes.BOOL, (0,))))
    problem = problem_of(arrays, dtypes.INT32, truth)
    for family, config in choices(problem, USABLE[-1]):
        if isinstance(family, LoopFamily):
            launch(family, config, problem, arrays)
            assert arrays[2].all()
