"""The manual's code runs, its commands parse, its links lead somewhere, and its headline figures agree."""

import re
import shlex
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.main import get_command

from anygemm.cli.commands import app
from benchmarks.headlines import PICTURE, headlines
from tests.support import require

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}


def examples(name):
    return re.findall(r"^```py(?:thon)?\n(.*?)^```", TEXTS[name], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", [name for name in PAGES if examples(name)])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in examples(name):
        for library in re.findall(r'(?:import |from |kernel=")(torch|triton|dask|jax)', block):
            pytest.importorskip(library)
        for device in re.findall(r'"(opencl|webgpu)"\)', block):
            require(device)
        exec(compile(block, name, "exec"), namespace)


@pytest.mark.parametrize("name", PAGES)
def test_commands_exist_and_take_their_options(name):
    commands = get_command(app).commands
    for command, words in re.findall(r"(?:^|`)anygemm ([a-z]+)([^`#\n]*)", TEXTS[name], re.MULTILINE):
        if command in commands and command != "run":  # whose words are the program's
            known = {option for each in commands[command].params for option in (*each.opts, *each.secondary_opts)}
            assert {word.strip("[").partition("=")[0] for word in shlex.split(words) if "--" in word} <= known
    assert all((ROOT / script).exists() for script in re.findall(r"benchmarks/\w+\.py", TEXTS[name]))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", TEXTS[name]):
        page = PAGES[name].parent / target if target else PAGES[name]
        assert page.exists() and (not anchor or anchor in anchors(page)), f"{target}#{anchor}"


def test_each_headline_stands_on_its_page_and_in_the_picture():
    drawn = [text.text for text in ElementTree.parse(PICTURE).findall(".//{*}text")]
    for label, page, ratio in headlines():
        assert re.search(rf"(?<![\d.]){re.escape(ratio)}", TEXTS[Path(page).name]), label
        assert label in drawn
    assert [text for text in drawn if re.fullmatch(r"[\d.]+x", text)] == [ratio for *_, ratio in headlines()]
