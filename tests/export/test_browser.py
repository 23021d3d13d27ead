"""The exported module and the page, in Chromium."""

import functools
import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from anygemm.profiler import results
from anygemm.profiler.cases import Case
from tests.export.test_native import CASES, exported
from tests.profiler.test_check_command import EXAMPLES
from tests.support import on_linux
from tests.support.browser import answer_of, with_probe

pytestmark = on_linux


def test_each_modules_example_passes(tmp_path):
    cases = {name: CASES[name] for name in ("epilogue", "deep", "bytes", "weights", "decoded")}
    cases |= {"odd": Case.of(7, 5, 3, "fe4m3", batch=2), "spoilt": CASES["epilogue"]}
    launches = [len(exported(case, "webgpu", tmp_path / name).launches) for name, case in cases.items()]
    assert max(launches) > 1
    module = tmp_path / "spoilt" / "layer.js"
    module.write_text(module.read_text().replace("0.5f", "0.51f"))
    frames = "".join(f'<iframe src="{name}/example.html"></iframe>' for name in cases)
    script = """
        const textOf = (frame) => frame.contentDocument.getElementById("outcome")?.textContent ?? "Loading";
        const texts = () => [...document.querySelectorAll("iframe")].map(textOf);
        await until(() => !texts().some((text) => text.startsWith("Loading")));
        answer(texts());"""
    (tmp_path / "index.html").write_text(with_probe(frames, script))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        texts = answer_of(f"http://127.0.0.1:{server.server_port}/index.html", tmp_path)
        server.shutdown()
    assert [text.partition(":")[0] for text in texts] == ["passed"] * 6 + ["wrong"], texts


@pytest.fixture
def page(command, tmp_path, monkeypatch):
    """Opens the page as a file, with a script added, and returns the script's answer."""
    monkeypatch.chdir(tmp_path)
    assert command("export --target=page --m=70 --n=50 --k=40").code == 0

    def run(script, *flags):
        Path("probed.html").write_text(with_probe(Path("ladder.html").read_text("utf-8"), script), "utf-8")
        return answer_of((tmp_path / "probed.html").as_uri(), tmp_path, *flags)

    return run


def test_the_page_runs_the_ladder_and_a_visitors_kernels_and_saves_what_the_report_reads(page, command):
    naive = (EXAMPLES / "naive.wgsl").read_text()
    pasted = {
        "Line 16: ": naive.replace("sum +=", "total +="),
        '"depth" cannot be bound': naive.replace("K: u32", "depth: u32").replace("sizes.K", "sizes.depth"),
        "is not arithmetic": naive.replace("N/16,", "alert(1),"),
        "350 of the 3500 results are never written": naive.replace("column >= sizes.N", "column >= sizes.N - 5"),
        "checked values are wrong": naive.replace("k = 0u", "k = 1u"),
        "It is right": naive.replace("// anygemm:", "//").replace("K: u32", "K: u32, _unused: f32"),
    }
    script = f"""
        const idle = () => until(() => !element("all").disabled);
        const press = async (id) => {{ await idle(); element(id).click(); await idle(); }};
        await press("run");
        await press("try");
        const verdicts = [element("verdict").textContent];
        for (const source of {json.dumps(list(pasted.values()))}) {{
            element("source").value = source;
            await press("try");
            verdicts.push(element("verdict").textContent);
        }}
        let saved;
        URL.createObjectURL = (blob) => {{ saved = blob; return "#"; }};
        await press("save");
        const bars = document.querySelectorAll(".bar").length;
        const width = document.documentElement.scrollWidth - innerWidth;
        answer({{ verdicts, bars, width, saved: await saved.text() }});"""
    seen = page(script)
    assert all(phrase in verdict for phrase, verdict in zip(["It is right", *pasted], seen["verdicts"], strict=True)), (
        seen["verdicts"]
    )
    assert seen["bars"] == 12 and seen["width"] <= 0
    Path("ladder.jsonl").write_text(seen["saved"])
    records = list(results.read(Path("ladder.jsonl")))
    assert [each["Rung"] for each in records] == [*range(10), None, None]
    assert all(each["Disposition"] == "passed" and each["GFLOPs"] > 0 and each["m"] == 70 for each in records)
    pytest.importorskip("matplotlib")
    assert command("report ladder.jsonl --output=report.html").code == 0
    assert (
        "pasted.wgsl" in Path("report.html").read_text("utf-8").partition('class="narrow"')[2].partition("</table>")[0]
    )


def test_the_page_says_so_if_there_is_no_webgpu(page):
    script = """
        await until(() => !element("status").textContent.includes("JavaScript"));
        answer([element("status").textContent, element("all").disabled]);"""
    status, is_disabled = page(script, "--disable-gpu --disable-features=WebGPU")
    assert "has no WebGPU" in status and is_disabled
