"""The tuning search and store. Timings are replaced by fixed ones, so the outcomes are certain."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anygemm
from anygemm.call.cache import forget_plans
from anygemm.planning import tuning
from anygemm.profiler.cases import Case
from anygemm.profiler.measure import Bench
from anygemm.profiler.plans import CasePlan
from anygemm.profiler.timing import Timing
from anygemm.runtimes.registry import runtime_for

PROBLEM = "--m=60 --n=60 --k=60"
TUNE = f"tune {PROBLEM} --profiling-duration=0.01 --kernels=cpu.naive"


@pytest.fixture
def rig(monkeypatch):
    """Makes cpu.naive take the time given, where every other kernel takes a second."""
    measure = Bench.measure

    def install(seconds, spread=0.01):
        def rigged(*arguments):
            rows = measure(*arguments)
            for row in rows:
                row.timing = row.timing and Timing(seconds if row.kernel.startswith("cpu.naive") else 1, spread)
            return rows

        monkeypatch.setattr(Bench, "measure", rigged)

    return install


def chosen(m=60, dtype=np.float32, order="C", **options):
    forget_plans()
    return anygemm.plan(np.ones((m, 60), dtype), np.ones((60, 60), dtype, order), **options).kernel.partition(":")[0]


def store(path, kernel):
    cpu = runtime_for("cpu")
    key = tuning.problem_key(CasePlan(Case.of(60, 60, 60), cpu).problem)
    tuning.append(path, [tuning.Entry(tuning.device_key(cpu.device), key, kernel)])


def test_a_new_process_uses_the_winner(command, rig, tmp_path):
    rig(0.5)
    assert "2.00x with cpu.naive" in command(TUNE).out
    environment = os.environ | {"ANYGEMM_CACHE_DIR": str(tmp_path)}
    text = subprocess.check_output(
        [sys.executable, "-m", "anygemm", "explain", *PROBLEM.split()], env=environment, text=True
    )
    assert "kernel: cpu.naive" in text and "found by tuning" in text


@pytest.mark.parametrize(("seconds", "spread"), [(1.5, 0), (0.99, 0), (0.9, 0.06)])
def test_a_gain_within_the_noise_is_not_kept(command, rig, seconds, spread):
    rig(seconds, spread)
    assert "0 saved" in command(TUNE).out
    assert chosen() != "cpu.naive"


def test_a_fast_wrong_kernel_is_not_kept(command, rig, plant):
    rig(0.1)
    plant("cpu.naive")
    outcome = command(TUNE)
    assert "is incorrect" in outcome.out and "0 saved" in outcome.out


def test_the_budget_ends_the_search(command):
    assert "with 64 of 64 problems left" in command("tune --m=1:64 --budget=1e-9").out


def test_an_entry_serves_its_bucket_alone():
    store(tuning.user_path(), "cpu.naive")
    assert chosen(49) == chosen(64) == "cpu.naive"
    others = [chosen(48), chosen(65), chosen(dtype=np.float64), chosen(order="F"), chosen(batch_invariant=True)]
    assert "cpu.naive" not in others


@pytest.mark.parametrize("kernel", ["cpu.retired", "cpu.blocked:gone=1", "cpu.blocked:vectors=999", ":::", ""])
def test_an_entry_for_a_kernel_that_is_gone_falls_back(kernel):
    default = chosen()
    store(tuning.user_path(), kernel)
    assert chosen() == default


def test_exported_tuning_can_be_imported(command):
    store(tuning.user_path(), "cpu.naive")
    command("tune --export=mine.jsonl")
    tuning.user_path().unlink()
    assert chosen() != "cpu.naive"
    command("tune --import=mine.jsonl")
    assert chosen() == "cpu.naive"


@pytest.mark.parametrize(("damage", "words"), [(b"{oops\n", "line 2: damaged"), (b'{"format": 2}\n', "has format 2")])
def test_a_damaged_file_is_reported_and_left_alone(command, damage, words):
    store(tuning.user_path(), "cpu.naive")
    content = tuning.user_path().read_bytes() + damage
    tuning.user_path().write_bytes(content)
    with pytest.warns(RuntimeWarning, match=words):
        assert chosen() != "cpu.naive"
    outcome = command(TUNE)
    assert outcome.code == 2 and words in outcome.err
    assert tuning.user_path().read_bytes() == content


def test_tuners_at_once_lose_nothing():
    entries = [tuning.Entry("device", str(number), "kernel") for number in range(300)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda entry: tuning.append(tuning.user_path(), [entry]), entries))
    assert set(tuning.read(tuning.user_path())) == set(entries)


def test_a_line_that_is_still_being_written_is_waited_for(monkeypatch):
    store(tuning.user_path(), "cpu.naive")
    whole = tuning.user_path().read_bytes()
    tuning.user_path().write_bytes(whole[:20])
    monkeypatch.setattr(tuning.time, "sleep", lambda seconds: tuning.user_path().write_bytes(whole))
    assert [entry.kernel for entry in tuning.read(tuning.user_path())] == ["cpu.naive"]


def test_an_entry_serves_its_own_epilogue_alone(command, rig):
    bias, matrix = np.ones(60, np.float32), np.ones((60, 60), np.float32)
    fused = [{"bias": bias}, {"bias": matrix}, {"activation": "relu"}, {"bias": bias, "activation": "gelu"}]
    store(tuning.user_path(), "cpu.naive")
    assert chosen() == "cpu.naive" and "cpu.naive" not in [chosen(**options) for options in fused]
    tuning.user_path().unlink()
    rig(0.5)
    command(f"{TUNE} --bias --activation=gelu")
    assert [chosen(**options) == "cpu.naive" for options in ({}, *fused)] == [False] * 4 + [True]
