"""The manual's examples run. A block fenced as `python` is run; one that needs special hardware is fenced as `py`."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if examples(page)])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, namespace = examples(PAGES[name]), {}
    for library in re.findall(r"^(?:import|from) (torch|dask)", "".join(blocks), re.MULTILINE):
        pytest.importorskip(library)
    for block in blocks:
        exec(compile(block, name, "exec"), namespace)


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", PAGES[name].read_text(encoding="utf-8"))
    assert not [target for target in targets if not (PAGES[name].parent / target).exists()]
