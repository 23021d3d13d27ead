"""What can be checked of the tensor-core kernels with no GPU: that they compile cleanly and keep to the limits."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anygemm.call import precompile
from anygemm.core import rewrite
from anygemm.core.algebra import Algebra
from anygemm.core.encoding import Coded
from anygemm.core.gate import Gate
from anygemm.core.matrix import Groups, Matrix, Run
from anygemm.core.problem import Problem
from anygemm.core.promotion import decide_types
from anygemm.core.reduction import Reduction
from anygemm.core.views import View
from anygemm.epilogue.expression import Expression, Node
from anygemm.epilogue.tracing import gemm_formula
from anygemm.generators.family import Workspace
from anygemm.generators.gpu import CudaDevice, TensorMap
from anygemm.generators.tensor_core import families, routing
from anygemm.generators.tensor_core.mma import Mma, MmaConfig
from anygemm.generators.tensor_core.schedule import band_height
from anygemm.generators.tensor_core.source import divisor
from anygemm.generators.tensor_core.wgmma import Wgmma
from anygemm.generators.tensor_core.wgmma_layout import WgmmaConfig
from anygemm.generators.tensor_core.wgmma_tail import cut_tail
from anygemm.ops.quantised.gguf_types import TYPES as GGUF
from anygemm.ops.quantised.rounding import FORMATS as OWN
from anygemm.planning import tuning
from anygemm.planning.choice import candidates
from anygemm.support import dtypes
from anygemm.support.dtypes import BFLOAT16, FLOAT8_E4M3, FLOAT16, FLOAT32, FLOAT64, INT8, INT32
from anygemm.support.sizes import ceil_div, round_up
from tests.support import cuda_compiler

# The most for one block, by compute capability.
SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
TYPES = [
    (FLOAT16, "ieee"),
    (BFLOAT16, "ieee"),
    (INT8, "ieee"),
    (FLOAT8_E4M3, "ieee"),
    (FLOAT32, "tf32"),
    (FLOAT32, "split"),
    (FLOAT64, "ieee"),
]


def gpu(capability):
    return CudaDevice(
        kind="cuda",
        name="imaginary",
        architecture=f"sm_{capability}",
        capability=capability,
        cores=132,
        memory=80 << 30,
        shared_memory=SHARED_KIB.get(capability, 64) << 10,
        shared_memory_per_core=SHARED_KIB.get(capability, 63) + 1 << 10,
        l2_cache=50 << 20,
        max_threads=1024,
        max_grid=(2**31 - 1, 65535, 65535),
        warp_size=32,
        bandwidth=3.0e12,
        clock=1.98e9,
    )


H100 = gpu(90)


def product(m, n, k, dtype=FLOAT16, precision="ieee", layout="rr", batch=(1, 1), **others):
    def matrix(slot, dtype, rows, columns, order):
        if order == "r":
            return Matrix.dense(slot, dtype, (*batch, rows, columns))
        return Matrix.dense(slot, dtype, (*batch, columns, rows)).transposed()

    accumulator = dtypes.working(dtype)
    result = {INT8: INT32, FLOAT8_E4M3: BFLOAT16}.get(dtype, dtype)
    a, b = matrix(0, dtype, m, k, layout[0]), matrix(1, dtype, k, n, layout[1])
    out = matrix(2, result, m, n, "r")
    return Problem(a, b, out, accumulator, Expression.plain(accumulator), precision=precision, **others)


def in_groups(problem, count):
    groups = Groups(count, Matrix.dense(3, INT32, (1, 1, 1, count)), problem.b.span[1])
    return replace(problem, b=replace(problem.b, groups=groups))


def best_launches(family, problem, workspace=None):
    config = min(family.configs(problem), key=lambda config: family.estimate(problem, config))
    return family.emit(problem, config, workspace or Workspace(8))


def assert_compiles_cleanly(launches, device):
    compiler = cuda_compiler()
    for launch in launches:
        report = compiler.resource_report(launch.source, device.capability)
        assert " 0 bytes spill stores" in report, report
        # ptxas numbers its notes C75xx when it serialises wgmma or ignores setmaxnreg.
        assert not re.search(r"warning|C75\d\d", report), report
        assert launch.shared_memory <= device.shared_memory


@pytest.mark.parametrize(("dtype", "precision"), TYPES[:-1])
@pytest.mark.parametrize("shape", [(4096, 4096, 4096), (4095, 4095, 4095), (16, 4096, 4096), (64, 64, 131072)])
def test_wgmma_compiles(shape, dtype, precision):
    assert_compiles_cleanly(best_launches(Wgmma(H100), product(*shape, dtype, precision)), H100)


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (WgmmaConfig(64, 8, 8, cluster_n=8), "rc"),
        (WgmmaConfig(64, 120, 4, cluster_m=4, cluster_n=2, swap=True), "cr"),
        (WgmmaConfig(64, 248, 4, cluster_k=3), "rr"),
        (WgmmaConfig(128, 56, 3, split_k=2, cluster_m=2), "cc"),
        (WgmmaConfig(128, 248, 4, swap=True), "rc"),
        (WgmmaConfig(128, 256, 3, whole_rows=True), "rr"),
        (WgmmaConfig(192, 200, 3, cluster_m=2), "cr"),
        (WgmmaConfig(192, 184, 3, whole_rows=True), "rc"),
    ],
)
def test_the_extremes_of_wgmma_tiles_compile(config, layout):
    family, problem = Wgmma(H100), product(4096, 4104, 4096, layout=layout)
    assert family.config_refusal(problem, config) is None
    assert_compiles_cleanly(family.emit(problem, config, Workspace(8)), H100)


@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (1576, 2304, 768), (512, 6144, 4096), (3000, 5000, 2000)])
def test_the_chosen_tiles_nearly_fill_their_waves(shape):
    config = candidates(product(*shape, layout="rc"), H100)[0].config
    m, n = shape[1::-1] if config.swap else shape[:2]
    tiles = ceil_div(m, config.tile_m) * ceil_div(n, config.tile_n)
    assert m * n >= 0.7 * round_up(tiles, H100.cores) * config.tile_m * config.tile_n


@pytest.mark.parametrize("capability", SHARED_KIB)
@pytest.mark.parametrize(("dtype", "precision"), [TYPES[0], *TYPES[2:5], TYPES[6]])
def test_mma_compiles_for_each_gpu(capability, dtype, precision):
    family, problem = Mma(gpu(capability)), product(4096, 4096, 4096, dtype, precision)
    if capability == 75 and dtype.itemsize > 2:
        assert "cannot multiply" in family.refusal(problem)
    else:
        assert_compiles_cleanly(best_launches(family, problem), family.device)


def test_float8_is_widened_only_where_mma_has_no_float8():
    problem = product(4096, 4096, 4096, FLOAT8_E4M3, layout="rc")
    launches = {capability: best_launches(Mma(gpu(capability)), problem) for capability in SHARED_KIB}
    assert [capability for capability, each in launches.items() if "on e4m3" in each[0].summary] == [89, 120]


@pytest.mark.parametrize(("capability", "cores"), [(75, 40), (86, 82), (89, 128), (120, 170), (120, 84)])
@pytest.mark.parametrize("side", [3000, 4096, 5120])
def test_large_products_get_large_tiles_on_consumer_gpus(capability, cores, side):
    choice = candidates(product(side, side, side), replace(gpu(capability), cores=cores))[0]
    assert choice.family.name == "cuda.mma" and choice.config.tile_m == 128


@pytest.mark.parametrize(("can_launch", "aligned"), [(True, "triton.tma"), (False, "cuda.mma")])
def test_a_b200_prefers_triton_where_that_can_run(monkeypatch, can_launch, aligned):
    monkeypatch.setattr("anygemm.generators.triton.family._can_launch_on_cuda", lambda: can_launch)
    monkeypatch.setattr("anygemm.generators.triton.family._missing_module", lambda: None)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    b200 = replace(gpu(100), name=f"B200 {can_launch}")  # families are made once for each device
    problems = product(4096, 4096, 4096), product(4095, 4095, 4095), product(4096, 4096, 4096, FLOAT64)
    assert [candidates(each, b200)[0].family.name for each in problems] == [aligned, "cuda.mma", "cuda.mma"]


@pytest.mark.parametrize("family", families(H100), ids=str)
@pytest.mark.parametrize("function", [None, lambda x: x**1.5], ids=["bias", "power"])
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_powers_and_float64_epilogues_compile(family, dtype, function):
    plain, factor, bias = product(8192, 3072, 768, BFLOAT16), View.dense(BFLOAT16, (8, 8)), View.dense(dtype, (8,))
    formula, _, _ = gemm_formula(1, None, None, 1, None, bias, None, function, ())
    epilogue = decide_types(factor, factor, None, [bias], formula, None, True).epilogue
    row = replace(plain.out, slot=3, dtype=dtype, strides=(0, 0, 0, dtype.itemsize))
    assert_compiles_cleanly(best_launches(family, replace(plain, epilogue=epilogue, operands=(row,))), H100)


@pytest.mark.parametrize("family", families(H100), ids=str)
def test_epilogues_and_groups_compile(family):
    plain = product(8192, 3072, 768, BFLOAT16)
    bias, gate = replace(plain.out, slot=3, strides=(0, 0, 0, 2)), replace(plain.out, slot=4)
    nodes = [Node("sum", FLOAT32), Node("operand", FLOAT32, detail=0), Node("operand", FLOAT32, detail=1)]
    nodes += [Node("add", FLOAT32, (0, 1)), Node("tanh", FLOAT32, (3,)), Node("multiply", FLOAT32, (4, 2))]
    fused = replace(plain, epilogue=Expression(tuple(nodes)), operands=(bias, gate))
    grouped = in_groups(plain, 64)
    for problem in (fused, grouped):
        launches = best_launches(family, problem)
        assert len(launches) == 1
        assert_compiles_cleanly(launches, H100)


@pytest.mark.parametrize(
    ("coding", "rows", "dtype"),
    [
        *[
            (OWN[name].coding, rows, BFLOAT16)
            for name, rows in (("int4", 1), ("nf4", 4096), ("nvfp4", 16), ("fp8", 64))
        ],
        *[(GGUF["Q5_K"].coding, 200, FLOAT16), (GGUF["IQ4_XS"].coding, 1, FLOAT16), (GGUF["Q3_K"].coding, 1, BFLOAT16)],
    ],
)
def test_quantised_weights_compile(coding, rows, dtype):
    for family in (Wgmma(H100), Mma(gpu(75 if dtype == FLOAT16 else 86))):
        assert_compiles_cleanly(
            best_launches(family, quantised(product(rows, 4096, 4096, dtype), coding)), family.device
        )


def quantised(plain, coding):
    coded = Coded(coding, plain.k)
    return replace(plain, b=replace(plain.b, strides=(0, 0, 0, coded.panel_bytes // 16), encoding=coded))


@pytest.mark.parametrize("rows", [8, 2048, 65536])
@pytest.mark.parametrize("format", [None, "int4", "mxfp4"])
@pytest.mark.parametrize("gate", [None, Gate("silu"), Gate("clamped", True, 1.702, 7.0)])
def test_experts_compile(gate, format, rows):
    plain = product(rows, 1536, 2048, BFLOAT16, layout="rc")
    problem = in_groups(quantised(plain, OWN[format].coding) if format else plain, 128)
    if gate:
        picked = replace(problem.a, picks=Matrix.dense(4, INT32, (1, 1, 1, rows)))
        problem = replace(problem, a=picked, out=replace(problem.out, gate=gate))
    assert_compiles_cleanly(best_launches(Wgmma(H100), problem), H100)


def test_the_rest_of_a_layer_of_experts_compiles():
    batch = product(1536, 2048, 65536, BFLOAT16, layout="cr", batch=(1, 128))
    factors = (replace(each, strides=(0, 0, *each.strides[2:])) for each in (batch.a, batch.b))
    sums = replace(batch.with_matrices(*factors, batch.out), depth_ends=Matrix.dense(3, INT32, (1, 1, 1, 128)))
    index, rows = Matrix.dense(0, INT32, (1, 1, 16, 8)), Matrix.dense(1, BFLOAT16, (1, 1, 16, 2048))
    for family in (Wgmma(H100), Mma(gpu(75)), Mma(gpu(86))):
        device = family.device
        launches = [routing.sorting(device, index, 128, index), routing.summing_rows(device, rows, index, rows, rows)]
        assert_compiles_cleanly(launches + best_launches(family, sums) if device.capability > 75 else launches, device)


def test_rows_rounded_to_float8_compile():
    launches = best_launches(Wgmma(H100), quantised(product(4096, 8192, 4096, BFLOAT16, "fp8"), OWN["fp8"].coding))
    assert [launch.entry for launch in launches] == ["round_rows", "wgmma"]
    assert_compiles_cleanly(launches, H100)


@pytest.mark.parametrize(("op", "width", "family"), [("least_two", 256, Wgmma(H100)), ("argmax", 32, Mma(gpu(80)))])
def test_reductions_compile(op, width, family):
    plain = product(4096, 100_001, 128, BFLOAT16, layout="rc")
    reduced = replace(plain, out=replace(plain.out, dtype=FLOAT32).reduced(Reduction(op, width)))
    assert_compiles_cleanly(best_launches(family, reduced), family.device)


@pytest.mark.parametrize("family", [Wgmma(H100), Mma(H100), Mma(gpu(80))])
def test_counts_of_common_bits_compile(family):
    problem = product(4096, 100_001, 128, dtypes.UINT8, layout="rc", algebra=Algebra("common_bits"))
    assert_compiles_cleanly(
        best_launches(family, replace(problem, out=Matrix.dense(2, INT32, problem.out.shape))), family.device
    )
    assert Mma(gpu(75)).refusal(problem) and Mma(gpu(120)).refusal(problem)


def test_a_product_that_sums_squares_compiles():
    plain = product(64, 100_001, 768, BFLOAT16, layout="rc", fills_squares=True)
    squares = Matrix(3, FLOAT32, plain.out.shape, (0, 0, 0, 4))
    reduced = replace(plain, out=replace(plain.out, dtype=FLOAT32).reduced(Reduction("least_two", 128)))
    assert_compiles_cleanly(best_launches(Wgmma(H100), rewrite.resumed(reduced, squares)), H100)
    assert "only in a reduced product" in Wgmma(H100).refusal(plain)


def test_families_by_generation():
    names = {capability: list(map(str, families(gpu(capability)))) for capability in (70, 75, 90, 100)}
    assert names == {70: [], 75: ["cuda.mma"], 90: ["cuda.wgmma", "cuda.mma"], 100: ["cuda.mma"]}
    turings = "Tesla T4", "NVIDIA GeForce RTX 2060", "Quadro RTX 4000", "NVIDIA GeForce GTX 1660 Ti", "NVIDIA T1000"
    assert [len(families(replace(gpu(75), name=name))) for name in turings] == [1, 1, 1, 0, 0]


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (256, 7168), (1000, 1001)])
def test_the_kernels_that_are_compiled_ahead_serve_nearly_any_number_of_rows(n, k):
    def sources(m):
        return {launch.source for launch in best_launches(Wgmma(H100), product(m, n, k, BFLOAT16, layout="rc"))}

    foreseen = set().union(*map(sources, precompile._ROW_COUNTS))
    assert len(foreseen) <= 100 and sum(not sources(m) <= foreseen for m in range(3, 4097, 83)) <= 3


def tensor_maps(argument):
    if isinstance(argument, tuple):
        return [found for item in argument for found in tensor_maps(item)]
    return [argument] if isinstance(argument, TensorMap) else []


sizes = st.integers(0, 14).flatmap(lambda bits: st.integers(1, 1 << bits))


@settings(max_examples=120, derandomize=True, deadline=None)
@given(sizes, sizes, sizes, st.sampled_from(TYPES), st.sampled_from(["rr", "rc", "cr", "cc"]), st.booleans())
def test_launches_keep_to_the_limits_of_tma_and_the_device(m, n, k, types, layout, batched):
    problem = product(m, n, k, *types, layout, (2, 3) if batched else (1, 1))
    for family in (family for family in families(H100) if family.refusal(problem) is None):
        configs = list(family.configs(problem))
        assert configs and all(family.config_refusal(problem, config) is None for config in configs)
        for launch in family.emit(problem, configs[(m + n + k) % len(configs)], Workspace(8)):
            assert launch.shared_memory <= H100.shared_memory and launch.grid[2] <= H100.max_grid[2]
            assert launch.cluster in ((1, 1), launch.grid[:2])
            for each in tensor_maps(launch.arguments):
                row_bytes = each.box[0] * each.itemsize
                assert row_bytes % 16 == 0 and each.swizzle in (0, row_bytes) and all(1 <= n <= 256 for n in each.box)
                assert each.base.offset % 16 == 0 and all(0 < s < 2**40 and s % 16 == 0 for s in each.strides)


@pytest.mark.parametrize("family", families(H100), ids=str)
def test_workspace_is_one_padded_copy_of_what_is_unaligned(family):
    aligned, odd = Workspace(8), Workspace(8)
    best_launches(family, product(4096, 50257, 768, layout="rc"), aligned)
    best_launches(family, product(4095, 4095, 4095), odd)
    assert (aligned.sizes, odd.sizes) == ([], [4095 * 4096 * 2] * 2)


def test_a_tuning_entry_of_format_1_still_applies(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "cache_dir", lambda: tmp_path)
    name = "cuda.wgmma:tile_m=64:tile_n=64:stages=4:cluster_m=1:cluster_n=1:cluster_k=2:{}=1:swap=0:tail=0:alternate=0"
    problem, stored = product(16, 4096, 4096), name.format("slices") + ":realign=1"
    tuning.append(tuning.user_path(), [tuning.Entry(tuning.device_key(H100), tuning.problem_key(problem), stored)])
    found = candidates(problem, H100, tuning.tuned_kernel(problem, H100))[0]
    assert found.name == name.format("split_k") + ":whole_rows=0"


@pytest.mark.parametrize("family", families(H100), ids=str)
def test_a_grouped_a_is_always_read_along_k(family):
    problem = in_groups(product(256, 256, 256, layout="cr"), 4)
    for config in family.configs(problem):
        *copies, launch = family.emit(problem, config, Workspace(8))
        assert "#define A_K_MAJOR 1" in launch.source
        assert [each.entry for each in copies] == ["copy"] or "#define A_CHUNK 2" in launch.source


def test_batch_invariant_products_never_split_k():
    problem = product(1, 64, 131072, batch_invariant=True)
    for family in families(H100):
        assert {config.split_k * getattr(config, "cluster_k", 1) for config in family.configs(problem)} == {1}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (WgmmaConfig(100, 128, 3), "tile_m"),
        (WgmmaConfig(128, 256, 5), "shared memory"),
        (WgmmaConfig(192, 256, 2), "registers"),
        (WgmmaConfig(64, 64, 0), "stages"),
        (WgmmaConfig(64, 64, 4, cluster_k=0), "cluster"),
        (WgmmaConfig(64, 64, 4, cluster_m=2, cluster_k=2), "either"),
        (WgmmaConfig(64, 64, 4, swap=True, whole_rows=True), "whole_rows"),
        (WgmmaConfig(64, 64, 4, split_k=9), "8 steps deep"),
        (MmaConfig(128, 128, 8), "shared memory"),
        (MmaConfig(0, 0, 3), "tile"),
    ],
)
def test_a_bad_configuration_is_refused_with_its_reason(config, reason):
    family = Wgmma(H100) if isinstance(config, WgmmaConfig) else Mma(H100)
    assert reason in family.config_refusal(product(512, 512, 512), config)


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
@settings(derandomize=True)
def test_division_by_multiplication_is_exact(value, number):
    _, multiplier, shift = map(int, divisor(value))
    for each in (number, number // value * value, max(number // value * value - 1, 0)):
        assert int(np.uint32((each * multiplier >> 32) + each)) >> shift == each // value


@pytest.mark.parametrize("swap", [False, True])
def test_body_and_tail_cover_the_result_once(swap):
    config, kinds = WgmmaConfig(128, 256, 4, cluster_m=2, swap=swap, tail=True), set()
    for m, n in itertools.product(range(2100, 9000, 760), range(1000, 9000, 1128)):
        if not (cut := cut_tail(H100, product(m, n, 512), config)):
            continue
        covered = np.zeros((-(-m // 256), -(-n // 256)), int)
        top, left = divmod(cut.tail.out.offset // 2, n)
        covered[top // 256 : -(-(top + cut.tail.m) // 256), left // 256 : -(-(left + cut.tail.n) // 256)] += 1
        body = rewrite.transposed(cut.body) if swap else cut.body
        down, across = -(-body.m // 256), -(-body.n // 256)
        height = band_height(body, 256)
        order = [
            (row, column)
            for band, first in enumerate(range(0, down, height))
            for column in range(across)[:: -1 if band % 2 else 1]
            for row in range(first, min(first + height, down))
        ]
        for job in order[: len(order) - cut.skipped_jobs]:
            covered[job[::-1] if swap else job] += 1
        assert (covered == 1).all()
        kinds.add(cut.skipped_jobs > 0)
    assert kinds == {False, True}


@pytest.mark.parametrize(("ratio", "family"), [(2, "cuda.mma"), (64, "cuda.blocked")], ids=["H100", "H20"])
def test_float32_goes_to_the_float64_units_only_where_they_are_fast(ratio, family):
    device = replace(H100, float64_ratio=ratio)
    assert candidates(product(4096, 4096, 4096, FLOAT32), device)[0].family.name == family


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT64, dtypes.COMPLEX64])
@pytest.mark.parametrize(("run", "split_k"), [(64, 1), (21, 4)])
def test_scattered_products_compile(dtype, run, split_k):
    def scattered(matrix):
        item = dtype.itemsize
        rows, columns = (Run(run, item * run), Run(16, item * run**2 * 16)), (Run(run, item), Run(16, item * run**2))
        return replace(matrix, strides=(0, 0, item * run, item), scatter=(rows, columns))

    plain = product(16 * run, 16 * run, 16 * run, dtype)
    problem = plain.with_matrices(*map(scattered, plain.matrices))
    assert Wgmma(H100).refusal(problem)
    assert_compiles_cleanly(Mma(H100).emit(problem, MmaConfig(32, 32, 4, split_k), Workspace(8)), H100)


def test_named_stages_that_leave_no_room_for_an_operands_buffers_still_run():
    plain = product(4096, 4096, 4096, BFLOAT16, layout="rc")
    problem = rewrite.resumed(plain, replace(plain.out, slot=3))
    for stages, buffered in ((3, 1), (4, 0)):
        config = WgmmaConfig(192, 200, stages)
        assert Wgmma(H100).config_refusal(problem, config) is None
        [launch] = Wgmma(H100).emit(problem, config, Workspace(8))
        assert f"#define BUFFERED {buffered}" in launch.source
