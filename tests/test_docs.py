"""The manual's code runs, its commands parse, its links lead somewhere, and its figures agree."""

import os
import re
import shlex
from importlib.metadata import entry_points
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.main import get_command

from anygemm.cli.commands import app
from benchmarks.headlines import PICTURE, headlines

ROOT = Path(__file__).parents[1]
PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*/*.md"))]
PAGES = {path.relative_to(ROOT).as_posix(): path for path in PATHS}
TEXTS = {name: path.read_text(encoding="utf-8") for name, path in PAGES.items()}


def examples(name):
    return re.findall(r"^```py(?:thon)?\n(.*?)^```", TEXTS[name], re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("name", [name for name in PAGES if examples(name)])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in examples(name):
        if re.search(r"from_pretrained|AnygemmConfig|= load\(", block) and not os.environ.get("ANYGEMM_TEST_DOWNLOADS"):
            continue
        for library in re.findall(r'(?:import |from |kernel=")(torch|triton|dask|jax)', block):
            pytest.importorskip(library)
        if 'backend="anygemm"' in block and not entry_points(group="torch_dynamo_backends", name="anygemm"):
            pytest.skip("anygemm is not installed")
        exec(compile(block, name, "exec"), namespace)


@pytest.mark.parametrize("name", PAGES)
def test_commands_exist_and_take_their_options(name):
    commands = get_command(app).commands
    code = re.findall(r"^```sh\n(.*?)^```|(?<!`)`([^`\n]+)`", TEXTS[name], re.DOTALL | re.MULTILINE)
    for command, words in re.findall(r"(?:^|/)anygemm ([a-z]\S*)([^#&\n]*)", "\n".join(map("".join, code)), re.M):
        assert command in commands
        if command != "run":  # whose words are the program's
            known = {option for each in commands[command].params for option in (*each.opts, *each.secondary_opts)}
            assert {word.strip("[").partition("=")[0] for word in shlex.split(words) if "--" in word} <= known
    assert all((ROOT / script).exists() for script in re.findall(r"benchmarks/\w+\.py", TEXTS[name]))


def sections(page):
    """The text under each heading, up to the next heading of any level, by its anchor."""
    _, *parts = re.split(r"^#+ (.*)", page.read_text(encoding="utf-8"), flags=re.MULTILINE)
    anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in parts[::2]]
    return dict(zip(anchors, parts[1::2], strict=True))


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", TEXTS[name]):
        page = PAGES[name].parent / target if target else PAGES[name]
        assert page.exists() and (not anchor or anchor in sections(page)), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    assert [name for name in PAGES if f"]({name})" not in TEXTS["README.md"]] == ["README.md"]


def test_each_page_that_the_code_names_exists():
    code = [path for folder in ("src", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    assert {name for path in code for name in re.findall(r"docs/\S+\.md", path.read_text("utf-8"))} <= set(PAGES)


def unrounded(number, unit=1):
    """The least and the greatest value that round to a number as it is written."""
    half = 0.5 / 10 ** len(number.partition(".")[2])
    return (float(number) - half) * unit, (float(number) + half) * unit


def test_each_ratio_follows_from_the_two_times_before_it():
    time, units = r"~?([\d.]+) (s|ms|us) \| ", {"s": 1, "ms": 1e-3, "us": 1e-6}
    rows = re.findall(rf"\| {time}{time}([\d.]+)x ", "\n".join(TEXTS.values()))
    assert len(rows) > 100
    for ours, our_unit, theirs, their_unit, ratio in rows:
        divisor, dividend = unrounded(ours, units[our_unit]), unrounded(theirs, units[their_unit])
        lowest, highest = unrounded(ratio)
        assert dividend[0] / divisor[1] <= highest and lowest <= dividend[1] / divisor[0], (ours, theirs, ratio)


# By the README's case: words that stand in the row of a table, or in the sentence, that gives its ratio.
SOURCES = {
    "program: int64 path counts": "`path_counts`",
    "program: float16 search": "`similarity_search`",
    "program: bfloat16 language model": "`prefill`",
    "program: training GPT-2": "`gpt2_training`",
    "program: scikit-learn's neighbours": "`sklearn_knn`",
    "program: a float32 ViT": "`encoder_vit`",
    "program: 4x4 products": "`robot_arm`",
    "generating text with int4 weights": '| `weights="int4"` |',
    "compiled BERT": "| BERT-base |",
    "10,000 queries of 1M rows": "10,000 x 1,000,000",
    "36 einsums": "at larger sizes",
    "int32 4096³": "| int32 |",
    "float16 4095³": "| float16 4095^3 |",
    "500 random aligned shapes": "--suite=aligned",
    "float16 4096³": "| float16 |",
    "complex128 4096³": "| complex128 |",
}


def test_each_headline_stands_in_its_section_and_in_the_picture():
    drawn = [text.text for text in ElementTree.parse(PICTURE).findall(".//{*}text")]
    for label, link, ratio in headlines():
        page, anchor = link.split("#")
        items = re.split(r"\n(?=[|\n])", sections(ROOT / page)[anchor])  # its rows and its paragraphs
        sources = [item for item in items if SOURCES[label.rpartition(", ")[0]] in item]
        assert any(re.search(rf"(?<![\d.]){re.escape(ratio)}", item) for item in sources), label
        assert label in drawn
    assert [text for text in drawn if re.fullmatch(r"[\d.]+x", text)] == [ratio for *_, ratio in headlines()]
