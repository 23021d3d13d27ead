"""Result and tuning files lose nothing, and a damaged one never passes for whole."""

import csv
import io
import re
import subprocess
import sys
from pathlib import Path

import pytest

from anygemm.planning import tuning
from anygemm.profiler import results
from tests.support import on_linux

BENCH = "bench --m=8 --n=20 --k=50 --alpha=0.5 --iterations=1 --peers=none --no-roofline --tags=fused:TRUE"
both_formats = pytest.mark.parametrize("path", [Path("out.csv"), Path("out.jsonl")], ids=str)


@both_formats
@pytest.mark.parametrize("start", [b"\n", b"\r\n  \r\n", b"\xef\xbb\xbf\n"])
def test_append_keeps_the_rows_below_a_blank_line(command, path, start):
    command(f"{BENCH} --output={path}")
    path.write_bytes(before := start + path.read_bytes())
    assert command(f"{BENCH} --output={path} --append").code == 0
    assert path.read_bytes().startswith(before) and len(list(results.read(path))) == 2


@both_formats
@pytest.mark.parametrize("content", [b"\nmy notes\n", b"{}\n", b"\xff\xfe"])
def test_append_leaves_another_kind_of_file_alone(command, path, content):
    path.write_bytes(content)
    outcome = command(f"{BENCH} --output={path} --append")
    assert outcome.code == 2 and str(path) in outcome.err and path.read_bytes() == content


@both_formats
def test_a_file_cut_anywhere_in_its_last_row_is_named(command, path):
    command(f"{BENCH} --output={path}"), command(f"{BENCH} --output={path} --append")
    whole = path.read_bytes().rstrip()
    for length in range(whole.rindex(b"\n") + 2, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"line [23]: .*cut short"):
            list(results.read(path))
    outcome = command(f"{BENCH} --output={path} --append")
    assert outcome.code == 2 and "cut short" in outcome.err and path.read_bytes() == whole[:-1]


def test_a_whole_row_needs_no_line_end(command):
    line = f"{BENCH.removesuffix(' --tags=fused:TRUE')} --output=out.csv"
    command(line)
    Path("out.csv").write_bytes(Path("out.csv").read_bytes().rstrip())
    assert command(f"{line} --append").code == 0 and len(list(results.read(Path("out.csv")))) == 2


def saved_again(path, delimiter, preamble=""):
    rows, text = list(csv.reader(io.StringIO(path.read_text()))), io.StringIO()
    if delimiter == ";":
        rows = [[re.sub(r"^([0-9]+)\.([0-9e+-]+)$", r"\1,\2", cell) for cell in row] for row in rows]
    csv.writer(text, delimiter=delimiter).writerows([*rows, [""] * len(rows[0])])
    path.write_bytes((preamble + text.getvalue()).encode("utf-8-sig"))


@pytest.mark.parametrize(("delimiter", "preamble"), [(",", ""), (";", ""), ("\t", ""), (";", "sep=;\r\n")])
def test_a_file_that_a_spreadsheet_saved_reads_the_same(command, delimiter, preamble):
    command(f"{BENCH} --output=out.csv")
    [before] = results.read(path := Path("out.csv"))
    saved_again(path, delimiter, preamble)
    assert list(results.read(path)) == [before] and (before["alpha"], before["fused"]) == (0.5, "TRUE")
    assert command(f"{BENCH} --output=out.csv --append").code == 0
    assert [results.identity(record) for record in results.read(path)] == [results.identity(before)] * 2


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text.encode("utf-16"), "not UTF-8 text; save it as CSV UTF-8"),
        (lambda text: text.replace(",50,", ",1.024,").encode(), "k is '1.024', which may hold a thousands separator"),
        (lambda text: text.replace(",0.5,", ",0,5,").encode(), "more cells than the header"),
    ],
)
def test_what_cannot_be_read_for_sure_is_named(command, spoil, words):
    command(f"{BENCH} --output=out.csv")
    Path("out.csv").write_bytes(spoil(Path("out.csv").read_text()))
    with pytest.raises(ValueError, match=words):
        list(results.read(Path("out.csv")))


@on_linux
@pytest.mark.parametrize(
    ("line", "name", "room"),
    [
        (f"{BENCH} --output=out.csv --append", "out.csv", 30),
        (f"{BENCH} --output=out.jsonl --append", "out.jsonl", 30),
        (f"{BENCH} --output=out.csv", "out.csv", -100),
        ("tune --import=more.jsonl", "tuning.jsonl", 30),
    ],
)
def test_a_disk_that_fills_up_leaves_the_old_file(command, line, name, room):
    tuning.append(Path("more.jsonl"), [tuning.Entry("device", "problem", "kernel")])
    assert command(line).code == 0
    before = Path(name).read_bytes()
    script = f"""if True:
        import pathlib, resource, sys
        from anygemm.cli import main
        from anygemm.planning import tuning
        tuning.cache_dir = pathlib.Path
        resource.setrlimit(resource.RLIMIT_FSIZE, ({len(before) + room},) * 2)
        main(sys.argv[1:])"""
    done = subprocess.run([sys.executable, "-B", "-c", script, *line.split()], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (2, f"anygemm: error: cannot write to {name}: File too large\n")
    assert Path(name).read_bytes() == before and not re.search("added to|results are in", done.stdout)


def test_tuners_in_several_processes_lose_nothing():
    script = """if True:
        import pathlib, sys
        from anygemm.planning import tuning
        for number in range(40):
            tuning.append(pathlib.Path("shared.jsonl"), [tuning.Entry(sys.argv[1], str(number), "kernel")])"""
    tuners = [subprocess.Popen([sys.executable, "-c", script, name]) for name in "abc"]
    assert [tuner.wait() for tuner in tuners] == [0] * 3
    assert len(tuning.read(Path("shared.jsonl"))) == 120


@pytest.mark.parametrize("separator", [", ", " , ", "; "])
@pytest.mark.parametrize("recase", [str, str.lower, str.upper])
def test_a_csv_with_spaces_and_another_case_reads_as_the_clean_one(command, separator, recase):
    command(f"{BENCH} --output=out.csv")
    header, *rows = csv.reader(io.StringIO(Path("out.csv").read_text()))
    header = [recase(name) if name in results.COLUMNS else name for name in header]
    lines = [separator.join(f'"{cell}"' if "," in cell else cell for cell in row) for row in [header, *rows]]
    Path("saved.csv").write_text("\n".join(lines) + "\n")
    assert list(results.read(Path("saved.csv"))) == list(results.read(Path("out.csv")))
    assert command(f"{BENCH} --output=saved.csv --append").code == 0
    assert [record["A"] for record in results.read(Path("saved.csv"))] == ["f32:row"] * 2


def test_a_label_that_differs_from_a_column_by_case_alone(command):
    command(f"{BENCH} --tags=device:mine --output=out.csv")
    [record] = results.read(path := Path("out.csv"))
    assert (record["Device"], record["device"]) == ("cpu", "mine")
    path.write_text(path.read_text().replace("Device,", "DEVICE,"))
    with pytest.raises(ValueError, match="two columns could be Device"):
        list(results.read(path))
