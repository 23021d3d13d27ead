"""The report, read in a real browser."""

import contextlib
import html
import json
import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

from anygemm.profiler.cases import Case
from anygemm.profiler.measure import Bench
from anygemm.profiler.results import OURS, Roof, Row, Writer
from anygemm.profiler.roofline import Roofs
from anygemm.profiler.summary import Summary
from anygemm.profiler.timing import Timing
from anygemm.runtimes.registry import runtime_for
from tests.support import program

pytest.importorskip("matplotlib")

HOSTILE = "</small><img src=x onerror=alert(1)> $\\oops$ &amp;"

# Runs after the page's own script, and leaves what it saw in the title.
PROBE = """
const column = (rows, index) => [...document.querySelectorAll(rows)].filter(row => !row.hidden)
    .map(row => row.cells[index].innerText.trim());
const seen = {
    headings: [...document.querySelectorAll("h2")].map(each => each.textContent),
    losses: column("#losses tbody tr", 3), changes: column(".comparison tbody tr", 3),
    problem: column("#losses tbody tr", 0)[0], images: document.images.length,
    drawn: [...document.querySelectorAll("figure svg")].filter(each => each.getBoundingClientRect().height > 50).length,
    overflows: document.documentElement.scrollWidth > innerWidth,
};
const search = document.querySelector("input");
search.value = "OLD.CSV default";
search.dispatchEvent(new Event("input"));
for (const _ of [1, 2]) document.querySelectorAll("#all th button")[1].click();
document.title = JSON.stringify({...seen, slowestFirst: column("#all tbody tr", 1)});
"""


def write(name, seconds, ladder=False):
    """Three sizes whose peer takes 2 ms, and perhaps a ladder."""
    rows = [(64 << step, "default", each, None) for step, each in enumerate(seconds)]
    rows += [(32, "cpu.naive", 0.1, 0), (32, f"cpu.{HOSTILE}", 1e-3, 1)] * ladder
    with contextlib.closing(Writer(Path(name), ["note"], {}, append=False)) as writer:
        for size, operation, time, rung in rows:
            case = Case.of(size, size, size, labels=(("note", HOSTILE),))
            peer = Row(case, "numpy", "numpy", timing=Timing(2e-3, 0.01))
            row = Row(case, OURS, operation, disposition="passed", timing=Timing(time, 0.01), peer=peer)
            writer.write(row.record(1, runtime_for("cpu").device, Roof(1e11, 1e10), rung))


def in_browser(page, folder):
    browser = program("chromium", "chromium-browser", "google-chrome")
    nonce = re.search(r'<script nonce="(\w+)"', page)[1]
    path = folder / "probed.html"
    path.write_text(page.replace("</body>", f'<script nonce="{nonce}">{PROBE}</script></body>'), encoding="utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--window-size=500,800"]
    line = [browser, *flags, f"--user-data-dir={folder / 'profile'}", "--dump-dom", path.as_uri()]
    dom = subprocess.run(line, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r"<title>(.*?)</title>", dom, re.DOTALL)[1]))


def test_the_page_in_a_browser(command, tmp_path):
    write("old.csv", [4e-4, 8e-3, 1e-3], ladder=True)
    write("new.jsonl", [8e-4, 4e-3, 1e-3])
    assert command("report old.csv new.jsonl --output=page.html").code == 0
    page = Path("page.html").read_text(encoding="utf-8")
    assert not re.search(r'(src|href)="(?!#|data:)', page)
    seen = in_browser(page, tmp_path)
    assert seen.pop("headings") == [
        "The ladder: 32x32x32 f32 row,row on cpu",
        "Losses (2)",
        "new.jsonl against old.csv",
        "Ratio to the best peer",
        "Speed against size",
        "Roofline, from measured peak and bandwidth",
        "All rows (8)",
    ]
    assert seen == {
        "losses": ["0.25x", "0.50x"],
        "changes": ["0.50x", "1.00x", "2.00x"],
        "problem": f"128x128x128 f32 row,row\nnote: {HOSTILE}",
        "images": 0,
        "drawn": 4,
        "overflows": False,
        "slowestFirst": ["8.00 ms", "1.00 ms", "400 us"],
    }


def test_a_ladder_alone_leads_its_report_and_no_claim_is_made_of_its_slow_rungs(command):
    write("alone.csv", [], ladder=True)
    write("mixed.csv", [1e-3], ladder=True)
    assert command("report alone.csv").code == command("report mixed.csv").code == 0
    alone, mixed = (Path(name).read_text(encoding="utf-8") for name in ("alone.html", "mixed.html"))
    headings = [heading.split()[0] for heading in re.findall("<h2>(.*?)</h2>", alone)]
    assert headings == ["The", "Roofline,", "All"] and ">100x<" in alone
    assert "No row is slower" not in alone + mixed and "Only the lower rungs" in mixed


def test_no_point_lies_above_the_peak_that_is_drawn():
    from matplotlib.figure import Figure

    from anygemm.profiler import charts

    write("a.csv", [1e-6, 1e-3, 1e-6])  # the recorded peak is 100 GFLOP/s, and these rows reach 33,554
    (chart,) = (each for each in charts.charts_of(Summary([Path("a.csv")])) if each.title.startswith("Roofline"))
    chart.draw(axes := Figure().subplots())
    roof, *points = axes.lines
    assert max(roof.get_ydata()) == max(speed for each in points for speed in each.get_ydata()) > 33_000


def test_pictures(command):
    write("a.csv", [4e-4, 8e-3, 1e-3], ladder=True)
    assert command("report a.csv --output=a.png").code == command("report a.csv --output=a.svg").code == 0
    assert Path("a.png").read_bytes().startswith(b"\x89PNG")
    assert {"0.25x", "5.00x", HOSTILE} <= set(ElementTree.parse("a.svg").getroot().itertext())


def test_a_bench_measures_the_ceilings_that_the_roofline_needs(bench, monkeypatch):
    def seconds(self, case, provider=None):
        best = case.byte_count / 2e10 if case.n == 1 else case.flops / (1e11 if case.m > 512 else 5e10)
        return {"anygemm": best, "numpy": 2 * best}

    monkeypatch.setattr(Roofs, "_seconds", seconds)
    _, (row,) = bench("--m=30 --n=30 --k=30 --roofline")
    assert (row["PeakGFLOPs"], row["PeakGB/s"]) == ("100", "20")
    assert float(row["Roofline"]) == pytest.approx(float(row["GFLOPs"]) / 100, rel=1e-4)


@pytest.mark.parametrize(("symmetric", "peak"), [(False, 2000), (True, 1000)])
def test_a_case_that_beats_the_peak_raises_it(monkeypatch, symmetric, peak):
    monkeypatch.setattr(Roofs, "_seconds", lambda self, case, provider=None: {OURS: case.flops / 1000})
    row = Row(Case.of(10, 10, 10, symmetric=symmetric), OURS, "default", timing=Timing(1, 0))
    assert Roofs(Bench.on("cpu", [])).above([row]).flops == pytest.approx(peak)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: "m,n,k\n1,2,3\n", "not a result of anygemm bench"),
        (lambda text: text.replace(",0.4,", ",fast,"), "line 2: Runtime cannot be 'fast'"),
        (lambda text: text.replace("ieee,,1", "ieee,,2"), "has format '2'"),
        (lambda text: "", "holds no result"),
    ],
)
def test_a_bad_result_file_is_refused_and_no_report_is_written(command, spoil, words):
    write("a.csv", [4e-4])
    Path("a.csv").write_text(spoil(Path("a.csv").read_text()))
    outcome = command("report a.csv")
    assert outcome.code == 2 and words in outcome.err
    assert not Path("a.html").exists()
