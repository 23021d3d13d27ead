"""The readers of sweeps, shapes files and result files: their values, and that nothing else but ValueError escapes."""

import json
import re
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from anygemm.planning import tuning
from anygemm.profiler import results, sweep
from anygemm.profiler.cases import Case, OperandFormat
from anygemm.profiler.data import Distribution
from anygemm.profiler.plans import CasePlan
from anygemm.profiler.selection import select
from anygemm.profiler.shapes import parse_shapes, read_shapes
from anygemm.profiler.summary import Summary
from anygemm.profiler.timing import Timing
from anygemm.runtimes.registry import runtime_for
from tests.support import dense_kernels

fuzz = settings(max_examples=8 * settings().max_examples)


def jumbles(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=14).map("".join)


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("7", [7]),
        ("2:4", [2, 3, 4]),
        ("128:400:128", [128, 256, 384]),
        ("1:9:+4, 3", [1, 5, 9, 3]),
        ("3:24:*2", [3, 6, 12, 24]),
    ],
)
def test_sizes(text, sizes):
    assert sweep.parse_sizes(text) == sizes


def test_a_comma_in_a_size_groups_thousands_unless_it_may_be_a_decimal_mark():
    assert parse_shapes('m,n,k\n"7,000",2,3\n')[0]["m"] == 7000
    with pytest.raises(ValueError, match="decimal mark"):
        parse_shapes("m;n;k\n7,000;2;3\n")


def test_a_shape_holds_and_options_fill_in_the_rest():
    shapes = parse_shapes("n,k,b_layout,layer\n8,4,col,up\n")
    options = {"m": [1, 2], "a": [OperandFormat("bf16")], "b": sweep.parse_operands("bf16:*")}
    cases = sweep.Sweep(shapes, options)
    assert list(cases) == [Case.of(m, 8, 4, "bf16", "bf16:col", labels=(("layer", "up"),)) for m in (1, 2)]
    assert cases.count() == 2


CLEAN = "m,n,k,dtype,name\n4096,16,8,f16,first\n3,2,1,s8,second\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("m,n,k,dtype", "M,N,K,DType").replace("f16", "Float16"),
        "Shapes, as of May\n\n" + CLEAN.replace("\n", "\n,,,,\n\n"),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("4096,16", '"4,096",16.0'),
        CLEAN.replace("4096", "4.096E+03") + "# a remark\n",
    ],
)
def test_a_shapes_file_as_people_save_it(text):
    Path("shapes.csv").write_bytes(text.encode())
    assert read_shapes(Path("shapes.csv")) == [
        {"m": 4096, "n": 16, "k": 8, "type": "f16", "labels": (("name", "first"),)},
        {"m": 3, "n": 2, "k": 1, "type": "s8", "labels": (("name", "second"),)},
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"m,n,k\n1,2,3\n\n1,x,3\n", "line 4, column n: 'x' is not a whole number"),
        (b"m,n,k\n1,2\n", "line 2, column k"),
        (b"m,n,k\n4,096,2,3\n", "line 2: it has 4 values"),
        (b"m;n;k\n4.096;2;3\n", "decimal mark or a thousands separator"),
        (b"m,n,k,M\n1,2,3,4\n", "two columns named 'm'"),
        (b'm,n,k,name\n1,2,3,"open\n4,5,6,lost\n', "line 3: a quotation mark"),
        (b"name,m,n,k\na,1,2,3\nTotal,1,2,3\n", "line 3: 'Total' looks like a sum"),
        (b"1,2,3\n", "header such as m,n,k"),
        (b"m,n,k\n", "no row"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_shapes_file_names_the_line_and_the_cause(content, words):
    Path("shapes.csv").write_bytes(content)
    with pytest.raises(ValueError, match=words):
        read_shapes(Path("shapes.csv"))


@fuzz
@given(jumbles("0", "1", "16", "9" * 20, ":", ",", "*", "+", "-", " ", "e9", ".", "\u0663"))
def test_any_sizes_are_in_range_or_refused(text):
    try:
        assert all(1 <= size <= sweep.LARGEST_SIZE for size in sweep.parse_sizes(text))
    except ValueError as error:
        assert not re.fullmatch("(1|16)(,1|,16)*", text) and "invalid literal" not in str(error)


@fuzz
@given(jumbles("f16", "uniform", "min", "best", "cpu.", "blocked", "depth=", "igemm", "row", "1", "inf", *":,*[]-="))
def test_any_option_is_read_or_refused_by_name(text):
    def kernels(text):
        return select(runtime_for("cpu").device, sweep.items(text))

    for parse in (sweep.parse_operands, sweep.parse_scalars, sweep.parse_tags, Distribution.parse, kernels):
        try:
            assert parse(text)
        except ValueError as error:
            assert "'" in str(error) or '"' in str(error)


@fuzz
@given(jumbles("m,n,k\n", "M;N;K", ",batch", ",dtype", "1,2,3", "1e99", "f16", *'\n\r,;\t"#0. \0'))
def test_any_shapes_file_gives_cases_or_is_refused(text):
    try:
        cases = sweep.Sweep(parse_shapes(f"m,n,k\n{text}"))
    except ValueError as error:
        assert re.match("line [0-9]+|there is no row", str(error))
    else:
        assert cases.count() == sum(case.flops > 0 for case in cases)


JSON_VALUES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.lists(st.none(), max_size=1)
)


@fuzz
@given(st.dictionaries(st.sampled_from(results.COLUMNS), JSON_VALUES, max_size=3))
def test_any_result_line_is_summarised_or_refused(damage):
    row = results.Row(Case.of(4, 4, 4), results.OURS, "default", timing=Timing(1e-3, 0.1))
    Path("a.jsonl").write_text(json.dumps(row.record(1, runtime_for("cpu").device) | damage))
    try:
        summary = Summary([Path("a.jsonl")] * 2)
    except ValueError as error:
        assert damage and str(error).startswith("a.jsonl")
    else:
        assert summary.rows[0].problem
        assert all(change.gain == 1 for change in summary.comparisons[0].changes)


@fuzz
@given(
    st.dictionaries(st.sampled_from(["format", *tuning.Entry._fields]), JSON_VALUES, max_size=2), st.binary(max_size=3)
)
def test_any_tuning_file_is_read_or_refused_by_line(damage, ending):
    line = json.dumps({"format": 1, "device": "d", "problem": "p", "kernel": "k"} | damage)
    Path("tuning.jsonl").write_bytes(line.encode() + ending + b"\n")
    try:
        assert all(isinstance(field, str) for entry in tuning.read(Path("tuning.jsonl")) for field in entry)
    except ValueError as error:
        assert "tuning.jsonl, line " in str(error)


@fuzz
@given(st.data())
def test_any_kernel_parameters_are_planned_or_refused(data):
    cpu = runtime_for("cpu")
    family = data.draw(st.sampled_from([each for each in dense_kernels("cpu") if fields(each.config_type)]))
    names = st.sampled_from([field.name for field in fields(family.config_type)])
    parameters = data.draw(st.dictionaries(names, st.sampled_from([0, 1, 2, 3, 24, 64, 999_999_999]), max_size=2))
    typed = [f"{name}={value}" for name, value in parameters.items()]
    case = Case.of(3, 20, 500, "bool") if family.name == "cpu.first_true" else Case.of(30, 20, 50)
    try:
        plan = CasePlan(case, cpu, ":".join([family.name, *typed]))
    except ValueError as error:
        assert (typed or not family.automatic) and family.name in str(error)
    else:
        assert set(typed) <= set(plan.kernel.split(":"))
