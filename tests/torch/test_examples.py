import math
import os
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def last_word(capsys):
    """Runs an example, and returns the last word that it prints."""

    def run(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.split()[-1]

    return run


def test_gated_mlp(last_word):
    assert float(last_word("gated_mlp.py")) < 1e-5


def test_path_counts(last_word):
    assert int(last_word("path_counts.py")) == math.comb(62, 31) > 2**53


def test_shortest_paths(last_word):
    assert float(last_word("shortest_paths.py")) == 2 * 31


def test_k_means(last_word):
    assert float(last_word("k_means.py")) < 0.4


def test_search_embeddings(last_word, monkeypatch):
    monkeypatch.setattr("sys.argv", ["search_embeddings.py"])
    assert last_word("search_embeddings.py") == "assert"


@pytest.mark.skipif(
    not os.environ.get("ANYGEMM_TEST_DOWNLOADS"), reason="downloads a model: set ANYGEMM_TEST_DOWNLOADS=1"
)
def test_flan_t5_gives_the_same_tokens(last_word):
    assert last_word("swap_flan_t5.py") == "True"
