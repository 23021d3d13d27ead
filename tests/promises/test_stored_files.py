"""Files that a released version wrote open whole. Each in `files` is as its format first was, and never changes."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import anygemm as ag
from anygemm.call.cache import forget_plans
from anygemm.cli import main
from anygemm.planning import tuning
from anygemm.profiler import results
from anygemm.runtimes.registry import runtime_for
from tests.support import require

FILES = Path(__file__).with_name("files")
each_format = pytest.mark.parametrize("name", ["results-1.csv", "results-1.jsonl"])


def run(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(list(map(str, arguments)))
    return ending.value.code or 0


def as_written(path):
    """Read with none of our code."""
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            return list(map(json.loads, file))
        return [{name: cell.removeprefix("'") or None for name, cell in row.items()} for row in csv.DictReader(file)]


@each_format
def test_every_cell_of_a_result_file_is_read(name):
    records, written = list(results.read(FILES / name)), as_written(FILES / name)
    assert len(records) == len(written) == 10
    assert (records[0]["layer"], records[0]["m"], records[-1]["run"]) == ("=up, \xe9", 48, "TRUE")
    for record, cells in zip(records, written, strict=True):
        for column, cell in cells.items():
            assert record[column] == (cell if cell is None or isinstance(record[column], str) else float(cell)), column


@each_format
def test_a_result_file_is_a_threshold_and_takes_more_rows(name, tmp_path):
    path, shapes = Path(shutil.copy(FILES / name, tmp_path)), tmp_path / "shapes.csv"
    shapes.write_text("m,n,k,layer\n8,20,50,down\n")
    short = ["bench", f"--shapes={shapes}", "--bias", "--activation=relu", "--iterations=1", "--peers=none"]
    assert run(*short, f"--threshold={path}", "--perf-margin=1e-9") == 0
    assert run(*short, "--no-roofline", "--tags=run:new", "--append", f"--output={path}") == 0
    assert path.read_bytes().startswith((FILES / name).read_bytes())
    assert [record["run"] for record in results.read(path)][-2:] == ["TRUE", "new"]


@each_format
def test_a_result_file_makes_a_report(name, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert run("report", FILES / name, f"--output={tmp_path / 'report.html'}") == 0
    assert "6 rows" in capsys.readouterr().out


def test_a_tuning_file_is_imported_and_each_entry_applies(tmp_path, monkeypatch):
    written = as_written(FILES / "tuning-1.jsonl")
    monkeypatch.setattr(tuning, "cache_dir", lambda: tmp_path)
    assert run("tune", f"--import={FILES / 'tuning-1.jsonl'}") == 0
    assert as_written(tuning.user_path()) == written

    device = runtime_for("cpu").device
    assert tuning.device_key(device) == f"cpu {device.architecture} {device.name}"
    monkeypatch.setattr(tuning, "device_key", lambda _: written[0]["device"])
    calls = [("f4", None, "C"), ("i1", "i4", "F"), ("f4", "i1", "C"), ("i1", "f4", "C"), ("?", None, "C")]
    forget_plans()
    chosen = [ag.plan(np.ones((60, 60), t), np.ones((60, 60), t, order), dtype=r).kernel for t, r, order in calls]
    forget_plans()
    assert chosen == [entry["kernel"] for entry in written]


@pytest.mark.parametrize(("family", "old_name"), [("cpu.blocked", "slices"), ("opencl.blocked", "splits")])
def test_a_tuning_entry_may_give_split_k_its_old_name(family, old_name, tmp_path, monkeypatch):
    device, x = require(family.partition(".")[0]), np.ones((40, 2000), "f4")
    monkeypatch.setattr(tuning, "cache_dir", lambda: tmp_path)
    monkeypatch.setattr(tuning, "problem_key", lambda _: "any")
    key = tuning.device_key(runtime_for(device).device)
    tuning.append(tuning.user_path(), [tuning.Entry(key, "any", f"{family}:{old_name}=3")])
    forget_plans()
    plan = ag.plan(x, np.ones((2000, 50), "f4"), device=device)
    forget_plans()
    assert "found by tuning" in str(plan) and "split_k=3" in plan.kernel


def test_quantised_weights_of_format_1():
    with np.load(FILES / "quantised-1.npz") as saved:
        for name in ("int8", "int4", "nf4", "Q5_1", "Q5_K", "Q6_K", "shuffled"):
            weights = pickle.loads(saved[f"{name}.pickle"].tobytes())
            np.testing.assert_array_equal(weights.dequantize()[:, ::7], saved[f"{name}.values"], strict=True)


def test_a_quantised_model_of_format_1():
    """An embedding, a hidden layer, and a head that was tied to the embedding; and a layer with the old int8 option."""
    torch = pytest.importorskip("torch")
    from anygemm.torch import swap_linears

    saved, nn = torch.load(FILES / "quantised-model-1.pt", weights_only=False), torch.nn
    fresh = nn.Sequential(nn.Embedding(8, 32), nn.Linear(32, 32), nn.Linear(32, 8, bias=False))
    fresh[2].weight = fresh[0].weight
    swap_linears(fresh, weights="int4").load_state_dict(saved["state"])
    for model in (saved["model"], fresh):
        torch.testing.assert_close(model(torch.arange(8)), saved["logits"])
        torch.testing.assert_close(model.state_dict(), saved["state"], rtol=0, atol=0)
        assert model[1].weight.shape == (32, 32)
    layer = saved["int8 layer"]
    torch.testing.assert_close(layer(torch.eye(2)), layer.weight.T + layer.bias)


def test_a_quantised_state_dict_of_format_1():
    torch = pytest.importorskip("torch")
    from anygemm.torch import swap_linears

    layer = swap_linears(torch.nn.Linear(256, 3, bias=False), weights="int4")
    with np.load(FILES / "quantised-1.npz") as saved:
        layer.load_state_dict({name: torch.from_numpy(saved[name]) for name in ("weight", "weight_format")})
        np.testing.assert_array_equal(layer(torch.eye(256)[::7]).T, saved["int4.values"])


def test_a_checkpoint_of_format_1():
    """A tiny Llama with a tied embedding. Each of its layers has another format."""
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from anygemm.transformers import load

    model, expected = load(FILES / "checkpoint-1"), np.load(FILES / "checkpoint-1" / "values.npz")
    for name, weight in model.named_parameters():
        np.testing.assert_array_equal(weight.detach().flatten()[::17].numpy(), expected[name], strict=True)
    torch.testing.assert_close(
        model(torch.arange(4)[None]).logits, torch.from_numpy(expected["logits"]), atol=1e-4, rtol=1e-4
    )


def test_quantised_experts_of_format_1():
    with np.load(FILES / "experts-1.npz") as saved:
        np.testing.assert_array_equal(
            pickle.loads(saved["pickle"].tobytes()).dequantize(), saved["values"], strict=True
        )
