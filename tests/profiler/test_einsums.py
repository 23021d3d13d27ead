import pytest

from anygemm.profiler.suites import SUITES
from anygemm.runtimes.registry import runtime_for


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ("--einsum=ikac,kbcj->ijab --sizes=6,ij=2,k=3", ("1", "12", "12", "18")),
        ("--einsum=bij,bjk,kl --sizes=5,b=2 --A=bf16:col", ("1", "5", "5", "10")),
        ("--einsum=ii --A=s8", ("1", "1", "1", "32")),
    ],
)
def test_an_einsum_is_checked_and_timed(bench, device, options, sizes):
    outcome, [row] = bench(f"--device={device} {options}")
    assert (outcome.code, row["Disposition"], row["OperationKind"]) == (0, "passed", "einsum")
    assert (row["batch_count"], row["m"], row["n"], row["k"]) == sizes and float(row["Runtime"]) > 0
    assert options.split()[0].removeprefix("--einsum=") in row["A"]


def test_an_einsum_is_reported(bench, command):
    pytest.importorskip("matplotlib")
    bench("--einsum=ikac,kbcj->ijab --sizes=6")
    assert command("report out.csv").code == 0


@pytest.mark.parametrize(("peer", "library"), [("numpy", "numpy"), ("pytorch", "torch"), ("tblis", "pytblis")])
def test_peers(bench, peer, library):
    pytest.importorskip(library)
    _, rows = bench(f"--einsum=abc,cdb->da --sizes=7 --peers={peer}")
    assert [(row["Provider"], row["Disposition"]) for row in rows] == [("anygemm", "passed"), (peer, "passed")]


def test_a_planted_fault_shows(bench, plant):
    plant("cpu.naive")
    outcome, [row] = bench("--einsum=abc,cd->dba --sizes=9 --kernels=cpu.naive")
    assert (outcome.code, row["Disposition"]) == (1, "incorrect")


def test_explain_shows_each_product(command):
    text = command("explain --einsum=ikac,kbcj,ab->ij --sizes=40,ij=8").out
    assert text.count("kernel: ") == text.count("indices: ") == 2
    assert "scattered" in text or "step: neon" in text  # on Arm, copies are expected to be quicker


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bench --einsum=ij,jk->iz", "index 'z' is in no operand"),
        ("bench --einsum=ij,jk --sizes=ij=3", "'k' has no size"),
        ("bench --einsum=ij,jk --sizes=3,z=4", "not in 'ij,jk'"),
        ("bench --einsum=ij,jk --sizes=i:3", "not a size"),
        ("bench --einsum=...j,jk", "ellipsis"),
        ("bench --einsum=ij,jk --m=4", "--m would be ignored"),
        ("bench --sizes=4", "give --einsum too"),
        ("explain --einsum=ij,jk --bias", "no epilogue"),
        ("tune --suite=einsum", "not tuned"),
    ],
)
def test_bad_options(command, line, words):
    outcome = command(line)
    assert outcome.code == 2 and words in " ".join(outcome.err.split())


def test_the_suite_has_three_fields():
    assert {shape["type"] for shape in SUITES["einsum"](runtime_for("cpu").device, 0).shapes} == {"f64", "cf32", "f32"}
