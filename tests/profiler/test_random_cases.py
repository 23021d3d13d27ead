"""`anygemm bench --random`, and the kinds of case that it draws."""

import re
import shlex
from dataclasses import replace

import pytest

from anygemm.cli.table import Table
from anygemm.profiler import random_cases
from anygemm.profiler.cases import Case
from anygemm.profiler.results import OURS, Row
from anygemm.profiler.sweep import case_of
from anygemm.profiler.timing import Timing
from anygemm.runtimes.registry import runtime_for

PROBLEM = ("m", "n", "k", "batch_count", "A", "B", "C", "Epilogue")


def drawn(count, seed=0, **limits):
    device = replace(runtime_for("cpu").device, **limits)
    return [case_of(dict(shape)) for shape in random_cases.random_shapes(device, count, seed)]


def test_a_seed_gives_the_same_cases_and_they_are_of_every_kind():
    cases = drawn(400)
    assert cases[:20] == drawn(20) != drawn(20, seed=1)
    kinds = {
        "complex": lambda case: case.a.dtype.kind == "c",
        "column-major": lambda case: case.a.layout == "col",
        "padded": lambda case: case.b.ld,
        "stepped": lambda case: case.a.step > 1,
        "shared A": lambda case: case.a.shared,
        "shared B": lambda case: case.b.shared,
        "bias": lambda case: case.bias,
        "symmetric": lambda case: case.symmetric and case.n == case.m,
        "vector": lambda case: case.m == 1,
        "long": lambda case: max(case.m, case.n, case.k) > 20_000,
    }
    assert [name for name, holds in kinds.items() if not any(map(holds, cases))] == []
    assert sum(case.k % 8 > 0 for case in cases) > 250


def test_only_types_that_the_device_has_are_drawn():
    assert not {"f64", "cf64"} & {case.a.type for case in drawn(100, has_float64=False)}


def test_the_worst_cases_are_commands_that_repeat_them(bench, monkeypatch):
    monkeypatch.setattr(random_cases, "_HOST_RANGE", random_cases._Range({"f32": 1}, 40, 2**20, 2**20))
    outcome, rows = bench("--random=24 --seed=3 --peers=numpy --iterations=1")
    assert outcome.code == 0 and {row["Disposition"] for row in rows} == {"passed"}
    ours = sorted((row for row in rows if row["Provider"] == OURS), key=lambda row: float(row["Ratio"]))
    slow = sum(float(row["Ratio"]) < 0.9 for row in ours)
    assert f"{slow} of 24 ({slow / 24:.1%}) under 0.9x" in outcome.out
    commands = re.findall(r"^anygemm bench .*", outcome.out, re.MULTILINE)
    assert len(commands) == 10 and "--seed=3" in commands[0]
    for command, row in zip(commands, ours, strict=False):
        _, (again, _) = bench("", *shlex.split(command, comments=True)[2:])
        assert [again[column] for column in PROBLEM] == [row[column] for column in PROBLEM]


@pytest.mark.parametrize(
    ("options", "a", "b"),
    [
        ("--A=f32:ld=64 --B=f32:step=2", "f32:row:ld=64", "f32:row:step=2"),
        ("--symmetric --A=f32:col:ld=64", "f32:col:ld=64", "f32:row:ld=64:A.T"),
        ("--n=3 --batch=4 --A=f32:row:shared --B=f32:col:STEP=2 --dist=sequential", "f32:row:shared", "f32:col:step=2"),
    ],
)
def test_strides_sharing_and_symmetry_are_recorded(bench, options, a, b):
    _, rows = bench(f"--m=9 --k=20 --peers=numpy {options}")
    assert {(row["A"], row["B"], row["Disposition"]) for row in rows} == {(a, b, "passed")}


@pytest.mark.parametrize(
    ("options", "words"), [("--A=f32:row:ld=19", "too short"), ("--A=f32:row:shared --B=f32:row:shared", "not both")]
)
def test_an_impossible_arrangement_is_a_row_that_says_why(bench, options, words):
    _, (row,) = bench(f"--m=9 --n=3 --k=20 --batch=2 {options}")
    assert row["Disposition"] == "not_supported" and words in row["Status"]


@pytest.mark.parametrize(("spread", "is_noisy"), [(0.02, False), (0.2, True)])
def test_a_noisy_machine_gets_no_headline(capsys, spread, is_noisy):
    table, case = Table(), Case.of(8, 8, 8)
    peer = Row(case, "numpy", "numpy", timing=Timing(2, spread))
    for _ in range(3):
        table.print([Row(case, OURS, "default", timing=Timing(1, spread), peer=peer)])
    table.print_summary()
    table.print_slow_cases("anygemm bench")
    printed = capsys.readouterr().out
    assert ["too noisy" in printed, "2.000x the best peer" not in printed, "under 0.9x" not in printed] == [
        is_noisy
    ] * 3
