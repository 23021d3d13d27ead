"""`anygemm bench` and its smaller kin, as people type them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import anygemm
from anygemm.core import rewrite
from anygemm.core.problem import ROWS
from anygemm.profiler import measure
from anygemm.profiler.measure import Bench
from anygemm.profiler.peers import routes
from anygemm.profiler.suites import SUITES, Suite
from anygemm.profiler.summary import Summary
from anygemm.profiler.timing import Timing
from anygemm.runtimes.registry import runtime_for
from tests.support import require

SMALL = "--m=33 --n=20 --k=50"
CUTLASS_COLUMNS = (
    "Problem,Provider,OperationKind,Operation,Disposition,Status,m,n,k,A,B,C,D,alpha,beta,batch_count,Bytes,Flops,"
    "Flops/Byte,Runtime,GB/s,GFLOPs,"
)


def test_a_sweep_is_the_product_of_its_options(bench):
    outcome, rows = bench("--m=16:64:*2 --n 24 --k=8:24:+16 --A=f32:* --B=float32:n --alpha=0.5 --beta=0,0.7 --batch=2")
    assert outcome.code == 0
    assert Path("out.csv").read_text().startswith(CUTLASS_COLUMNS)
    assert [(row["A"], row["m"], row["k"], row["beta"]) for row in rows] == [
        (a, m, k, beta)
        for a in ("f32:row", "f32:col")
        for m in ("16", "32", "64")
        for k in ("8", "24")
        for beta in ("0", "0.7")
    ]
    assert {(row["Provider"], row["Disposition"], row["B"]) for row in rows} == {("anygemm", "passed", "f32:col")}
    assert (rows[1]["Flops"], rows[1]["Bytes"]) == (
        str(2 * 2 * 16 * 24 * 8),
        str(2 * 4 * (16 * 8 + 8 * 24 + 2 * 16 * 24)),
    )
    assert float(rows[1]["GFLOPs"]) == pytest.approx(12288 / float(rows[1]["Runtime"]) / 1e6, rel=1e-4)


def test_the_ratio_is_to_the_fastest_peer_of_the_same_run(bench):
    pytest.importorskip("torch")
    _, (ours, *peers) = bench(f"{SMALL} --peers=numpy,pytorch")
    best = min(peers, key=lambda row: float(row["Runtime"]))
    assert ours["Peer"] == best["Provider"]
    assert float(ours["Ratio"]) == pytest.approx(float(best["Runtime"]) / float(ours["Runtime"]), rel=1e-4)


def test_old_names_choose_types_and_layouts(bench):
    _, rows = bench(f"{SMALL} --operation=gemm --kernels=igemm_*,dgemm_tn --ignore-kernels=*_nn,igemm_t?")
    assert [tuple(row[column] for column in ("Operation", "A", "B", "C", "Disposition")) for row in rows] == [
        ("igemm_nt", "s8:col", "s8:row", "s32:row", "passed"),
        ("dgemm_tn", "f64:row", "f64:col", "f64:row", "passed"),
    ]


def test_a_planted_fault_is_incorrect_and_its_operands_are_kept(bench, plant):
    plant("cpu.blocked")
    outcome, rows = bench(f"{SMALL} --kernels=cpu.blocked,cpu.naive --save-workspace=incorrect")
    assert outcome.code == 1
    assert [(row["Disposition"], bool(row["Runtime"])) for row in rows] == [("incorrect", False), ("passed", True)]
    (saved,) = map(np.load, Path().glob("*.npz"))
    np.testing.assert_allclose(saved["out"], saved["a"][:, :-1] @ saved["b"][:-1], atol=1e-4)


def test_a_kernel_cannot_pass_on_the_result_of_the_one_before(bench, plant):
    def skip_last_row(problem):
        return rewrite.along(problem, ROWS, 0, 32)

    plant("cpu.blocked", skip_last_row)
    _, rows = bench(f"{SMALL} --kernels=cpu.naive,cpu.blocked")
    assert "at (32, 0) there is nan" in rows[1]["Status"]


def test_unverified_rows_say_so(bench, plant):
    plant("cpu.blocked")
    outcome, rows = bench(f"{SMALL} --kernels=cpu.blocked --verification-enabled=false")
    assert (outcome.code, rows[0]["Disposition"]) == (0, "not_verified")


def test_no_failure_ends_the_sweep(bench, plant):
    plant("cpu.blocked", lambda problem: 1 / (problem.m - 7) and problem)
    outcome, rows = bench("--m=7,1000000000000,9 --n=40 --k=40 --kernels=cpu.blocked,cpu.blocked:vectors=999")
    assert outcome.code == 1
    assert [row["Disposition"] for row in rows[::2]] == ["failed", "not_run", "passed"]
    assert {row["Disposition"] for row in rows[1::2]} == {"not_supported"}
    assert "out of memory" in rows[2]["Status"]


def test_ctrl_c_keeps_the_rows_so_far(bench, monkeypatch):
    uninterrupted = Bench.measure

    def interrupted(self, case, selections):
        if case.m == 3:
            raise KeyboardInterrupt
        return uninterrupted(self, case, selections)

    monkeypatch.setattr(Bench, "measure", interrupted)
    outcome, rows = bench("--m=1:5 --n=20 --k=50")
    assert (outcome.code, [row["m"] for row in rows]) == (130, ["1", "2"])


@pytest.mark.parametrize(
    ("dist", "holds"),
    [
        ("uniform,min:2,max:3", lambda a: 2 <= a.min() < 2.1 and 2.9 < a.max() <= 3),
        ("gaussian,mean:5,stddev:0.1", lambda a: abs(a.mean() - 5) < 0.02 and abs(a.std() - 0.1) < 0.02),
        ("sequential", lambda a: (a == np.arange(33 * 50).reshape(33, 50)).all()),
        ("identity", lambda a: (a == np.eye(33, 50)).all()),
    ],
)
def test_distributions(bench, dist, holds):
    assert bench(f"{SMALL} --A=f32:col --dist={dist} --save-workspace=always")[0].code == 0
    assert holds(np.load("anygemm-33x20x50-0.npz")["a"])


def test_the_seed_alone_decides_the_data(bench):
    for seed in (1, 1, 2):
        bench(f"{SMALL} --seed={seed} --save-workspace=always")
    first, again, other = (np.load(f"anygemm-33x20x50-{number}.npz")["a"] for number in range(3))
    assert (first == again).all() and (first != other).all()


def test_append_adds_rows_and_refuses_other_columns(bench, command):
    bench(f"{SMALL} --tags=run:1,host:a")
    _, rows = bench(f"{SMALL} --append --tags=host:b,run:2")
    assert [(row["run"], row["host"]) for row in rows] == [("1", "a"), ("2", "b")]
    before = Path("out.csv").read_bytes()
    refused = command(f"bench {SMALL} --peers=none --output=out.csv --append")
    assert refused.code == 2 and "host, run" in refused.err
    assert Path("out.csv").read_bytes() == before


def test_labels_and_tags_stay_text(bench):
    Path("shapes.csv").write_text('m,n,k,=name\n8,20,50,"=1+1 [bold]x[/bold] \x1b[31m"\n')
    outcome, (row,) = bench("--shapes=shapes.csv --tags=note:@SUM(A1)")
    assert (row["'=name"], row["note"]) == ("'=1+1 [bold]x[/bold] \x1b[31m", "'@SUM(A1)")
    assert r"=1+1 [bold]x[/bold] \x1b[31m" in outcome.out


@pytest.mark.parametrize(("old_runtime", "code"), [(1e6, 0), (1e-9, 1)])
def test_a_regression_fails_the_run(command, old_runtime, code):
    short = f"bench {SMALL} --alpha=0.123456789 --iterations=2 --peers=none --no-roofline"
    command(f"{short} --output=old.jsonl")
    Path("old.jsonl").write_text(json.dumps(json.loads(Path("old.jsonl").read_text()) | {"Runtime": old_runtime}))
    outcome = command(f"{short} --threshold=old.jsonl --perf-margin=0.97")
    assert (outcome.code, "regression:" in outcome.out) == (code, bool(code))
    assert "no row of this run has a counterpart" in command(f"{short} --threshold=old.jsonl --beta=1").err


def test_a_dry_run_chooses_kernels_and_runs_none(bench):
    _, rows = bench("--suite=dot --mode=dry_run")
    assert len(rows) == 160
    assert all(row["Disposition"] == "not_run" and row["Kernel"].startswith("cpu.") for row in rows)


@pytest.mark.parametrize("name", SUITES)
def test_each_suite_has_distinct_shapes(name):
    shapes = SUITES[name](runtime_for("cpu").device, 0).shapes
    assert len({tuple(shape.items()) for shape in shapes}) == len(shapes) > 0


def test_the_seed_draws_the_aligned_suite(command):
    line = "bench --suite=aligned --mode=dry_run --kernels=cpu.naive"
    first, again, other = (command(line, f"--seed={seed}") for seed in (1, 1, 2))
    assert first == again != other
    shapes = SUITES["aligned"](runtime_for("cpu").device, 3).shapes
    assert all(shape[side] % 8 == 0 and shape[side] >= 16 for shape in shapes for side in "mnk")
    assert len({(shape["type"], shape["a_layout"], shape["b_layout"]) for shape in shapes}) == 8


def test_enumerate_lists_every_kernel(command):
    listed = [line.split()[0] for line in command("bench --mode=enumerate").out.splitlines()]
    assert listed == list(map(str, anygemm.kernels("cpu")))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bench --m=12x", "--m: '12x' is not a size"),
        ("bench --k=8:64:0", "'8:64:0' never reaches"),
        ("bench --A=f17", "unknown type 'f17'; choose from f16"),
        ("bench --B=f16:diagonal", "unknown layout 'diagonal'"),
        ("bench --A=f16:row:ld=0", "unknown setting 'ld=0'"),
        ("bench --C=f16:row:shared", "always compact"),
        ("bench --symmetric --n=4", "takes no --n"),
        ("bench --random=3 --A=f16", "takes no --A"),
        ("bench --alpha=nan", "'nan' is not a finite"),
        ("bench --kernels=cuda.*", "matches 'cuda.*'; choose from default, cpu."),
        ("bench --kernels=cpu.blocked:size=1", "no parameter 'size'"),
        ("bench --m=1:1000000000000", "the limit is 1,000,000"),
        ("bench --m=1:1000 --n=1:1000 --k=1:1000", "the limit is 1,000,000"),
        ("bench --suite=slow", "choose from quick, dot"),
        ("bench --suite=dot --m=4", "--m would be ignored"),
        ("bench --shapes=absent.csv", "absent.csv"),
        ("bench --dist=uniform,low:1", "unknown parameter"),
        ("bench --device=tpu", "unknown device 'tpu'"),
        ("bench --peers=clblast", "does not run on cpu"),
        ("bench --peers=none --output=out.xlsx", "must end in .csv"),
        ("bench --peers=none --output=out.csv --tags=m:1", "'m' is a column"),
        ("explain --m=1,2", "takes one problem"),
        ("tune", "give one of these"),
    ],
)
def test_bad_input_gets_one_line(command, line, words):
    outcome = command(line)
    assert (outcome.code, outcome.err.count("\n"), outcome.out) == (2, 1, "")
    assert words in outcome.err
    assert not list(Path().iterdir())


def test_an_unknown_option_gets_a_suggestion(command):
    outcome = command("bench --kernals=x")
    assert outcome.code == 2 and "--kernels" in outcome.err


def test_the_ladder_has_every_rung_in_order(command):
    outcome = command(f"ladder {SMALL} --profiling-duration=1 --peers=numpy")
    rungs = sorted((each for each in anygemm.kernels("cpu") if each.rung is not None), key=lambda each: each.rung)
    lines = re.sub(r"\n +", " ", outcome.out).splitlines()[2:]  # with the wrapped ideas joined
    assert [line.split()[0] for line in lines] == [*map(str, rungs), "numpy"]
    assert all(line.endswith(rung.idea) and "%" in line for line, rung in zip(lines, rungs, strict=False))


def test_explain_prints_the_plan_or_its_source(command):
    plan = anygemm.plan(np.ones((33, 50), np.float32), np.ones((50, 20), np.float32))
    assert command(f"explain {SMALL}").out == f"{plan}\n"
    assert command(f"explain {SMALL} --source").out == f"{plan.source}\n"


def test_devices_accounts_for_every_back_end(command):
    headings = [line for line in command("devices").out.splitlines() if not line.startswith(" ")]
    assert {line.split()[0].partition(":")[0] for line in headings} == {"cpu", "cuda", "opencl", "webgpu", "rocm"}
    assert [line.split()[0] for line in headings if "not available" not in line] == list(map(str, anygemm.devices()))


@pytest.mark.parametrize("device", ["cuda", "opencl", "webgpu"])
def test_the_small_dot_product_tile_has_its_old_name(bench, device):
    _, (row,) = bench(f"{SMALL} --device={require(device)} --kernels=igemm_32x32x128_nt")
    assert row["Disposition"] == "passed"
    assert ".dot4:tile_m=32:tile_n=32:tile_k=128:" in row["Kernel"]


def test_a_suite_prints_its_other_kernels_under_the_default(command, monkeypatch):
    suite = Suite([{"m": 33, "n": 20, "k": 50}], other_kernels=("best:cpu.n*",))
    monkeypatch.setitem(SUITES, "dot", lambda device, seed: suite)
    problem, *rows = command("bench --suite=dot --iterations=2 --peers=numpy").out.splitlines()[3:6]
    assert problem == "33x20x50 f32 row,row"
    assert [(row.split()[0], row.split()[-1]) for row in rows] == [
        ("default", "numpy.matmul"),
        ("best:cpu.n*", "numpy.matmul"),
    ]


def test_a_workaround_is_named_and_the_plain_call_follows_it(bench, monkeypatch):
    """NumPy's own loop is taken to be too slow here, so that the cast wins whatever the timings are."""
    monkeypatch.setattr(routes, "too_slow", lambda *_: True)
    monkeypatch.setattr(routes, "_SAMPLE_FLOPS", 1)
    monkeypatch.setattr(measure, "interleave", lambda runners: [Timing(1e-3, 0)] * len(runners))
    outcome, rows = bench("--m=128 --n=20 --k=50 --A=s32 --peers=numpy")
    assert outcome.out.splitlines()[3].endswith("1.00x   0.0%  1.00 ms  numpy, cast to float32")
    assert outcome.out.splitlines()[4].split() == ["4.00x", "0.0%", "~4.00", "ms", "numpy.matmul"]
    assert [(row["Kernel"], row["Status"]) for row in rows[1:]] == [("cast to float32", "numpy.matmul takes ~4.00 ms")]
    assert rows[0]["Ratio"] == "1"
    (row,) = Summary([Path("out.csv")]).rows
    assert (row.peer, row.plain_calls) == ("numpy, cast to float32", ["numpy.matmul takes ~4.00 ms"])


@pytest.mark.parametrize(
    "line",
    [
        f"bench {SMALL} --batch=3 --A=f16:col:ld=4096:shared --B=bf16:col:step=2 --alpha=0.123456 --beta=2 --bias "
        "--activation=gelu_tanh --iterations=1 --peers=numpy --show-peers",
        f"bench {SMALL} --A=f16 --iterations=1 --peers=numpy --kernels=cpu.blocked,cpu.tiny --all-configs",
        f"ladder {SMALL} --profiling-duration=1 --peers=numpy",
    ],
)
def test_rows_fit_100_columns(command, line):
    assert 70 < max(map(len, command(line).out.splitlines())) <= 100


def test_parameters_are_printed_on_request_and_always_recorded(bench):
    for flags, is_printed in (("", False), ("--show-kernels", True), ("--mode=dry_run", True)):
        outcome, (row,) = bench(f"{SMALL} --kernels=cpu.blocked {flags}")
        assert ":depth=" in row["Kernel"] and (row["Kernel"] in outcome.out) == is_printed


def test_the_version(command):
    assert command("--version") == (0, f"anygemm {anygemm.__version__}\n", "")


def test_any_types_either_pass_or_are_not_supported(bench):
    outcome, rows = bench(f"{SMALL} --A=f32,cf32 --C=s8,cf32 --activation=none,relu")
    assert outcome.code == 0
    assert [row["Disposition"] == "passed" for row in rows] == [True, True, True, False, False, False, True, False]
