"""The command line takes quantised weights as B."""

import pytest

import anygemm as ag
from anygemm.call.cache import forget_plans
from anygemm.cli import main
from anygemm.planning import tuning
from anygemm.profiler import results

CASE = ["--m=3", "--n=40", "--k=200"]


def run(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    return ending.value.code or 0


def test_results_are_checked_saved_and_read_back(device, tmp_path):
    bench = ["bench", *CASE, f"--device={device}", "--B=int4,nf4:group=64", "--iterations=1", "--no-roofline"]
    assert run(*bench, "--peers=none", f"--output={tmp_path / 'a.csv'}") == 0
    assert [record["Disposition"] for record in results.read(tmp_path / "a.csv")] == ["passed"] * 2
    assert run(*bench, "--peers=none", f"--threshold={tmp_path / 'a.csv'}", "--perf-margin=1e-9") == 0


def test_rounded_rows_beside_the_peers(capsys):
    assert run("bench", *CASE, "--B=q8", "--precision=int8", "--iterations=1", "--show-kernels") == 0
    assert "cpu.decoding" in capsys.readouterr().out


def test_tuning_applies_to_that_coding_alone(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tuning, "cache_dir", lambda: tmp_path)
    assert run("tune", *CASE, "--B=int4", "--budget=0.2") == 0
    problem = "float32:row:16 float32:q4/128+zeros:16 float32:row:16 ieee 1x3x48x256"
    tuning.append(tuning.user_path(), [tuning.Entry(tuning.device_key(ag.devices()[0]), problem, "cpu.blocked")])
    for weights, is_tuned in (("int4", True), ("nf4", False), ("f32:col", False)):
        capsys.readouterr(), forget_plans()
        assert run("explain", *CASE, f"--B={weights}") == 0
        assert ("found by tuning" in capsys.readouterr().out) == is_tuned
    forget_plans()
