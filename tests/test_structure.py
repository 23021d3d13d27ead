"""One name has one meaning, the manual describes the code, and importing the package costs little.

`lint-imports` checks the direction of imports.
"""

import ast
import collections
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import anygemm
from anygemm.call.rules import CALL_RULES
from anygemm.epilogue.formula import PLAIN
from anygemm.ops.fused.operation import Fused
from anygemm.ops.grouped.operation import Grouped
from anygemm.ops.reduce.operation import Reduce
from anygemm.ops.rules import RULES

ROOT = Path(__file__).parents[1]
ARCHITECTURE = (ROOT / "docs" / "internals" / "architecture.md").read_text(encoding="utf-8")
PACKAGE = Path(anygemm.__file__).parent
DRIVERS = {"cuda", "pyopencl", "wgpu", "torch", "cupy", "jax"}


def test_no_two_classes_share_a_name():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")]
    counts = collections.Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert counts["Problem"] == 1
    assert not [name for name, count in counts.items() if count > 1 and not name.startswith("_")]


def test_no_public_name_hides_a_module():
    assert not {module.name for module in pkgutil.iter_modules([str(PACKAGE)])} & set(anygemm.__all__)


def test_a_product_on_the_cpu_loads_no_gpu_generator():
    code = "import sys, anygemm; anygemm.plan([[1]], [[1]]); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "anygemm.ops.rules" in modules and "jinja2" not in modules


def test_the_plan_recorder_runs_nothing():
    """Its second call is of wide integers, whose plan would read their range from memory."""
    script = ROOT / "benchmarks" / "record_plans.py"
    record = subprocess.run([sys.executable, script, "1", "2001"], capture_output=True, text=True, check=True).stdout
    assert "find the range" in record and "launch on cuda" in record


def test_importing_loads_nothing_heavy_and_starts_no_thread():
    code = "import sys, threading, anygemm; print(threading.active_count(), *sys.modules)"
    threads, *modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert threads == "1"
    assert not {*DRIVERS, "llvmlite", "triton", "dask", "typer", "rich", "jinja2", "matplotlib"} & set(modules)


def test_the_manual_lists_the_rules_in_their_order():
    section = ARCHITECTURE.partition("\n## Rules\n")[2].partition("\n## ")[0]
    tables = [re.findall(r"^\| (.*?) \|", table, re.M)[1:] for table in re.findall(r"(?:^\|.*\n)+", section, re.M)]
    assert tables == [[rule.name for rule in rules] for rules in (CALL_RULES, RULES)]
    own = {rule.name for rule in (*Fused().rules, *Grouped().rules, *Reduce(PLAIN, "sum").rules) if rule not in RULES}
    assert own == set(re.findall(r"\*([a-z ]+)\*", " ".join(section.split())))


def test_the_files_that_the_manual_and_the_comments_name_exist():
    files = [path.as_posix() for folder in (PACKAGE, ROOT / "tests", ROOT / "benchmarks") for path in folder.rglob("*")]
    sources = [path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".c", ".cu", ".cuh")]
    texts = [ARCHITECTURE, *(path.read_text(encoding="utf-8") for path in sources)]
    named = {name for text in texts for name in re.findall(r"`([a-z_/0-9]+\.(?:py|cu|cuh))`", text)}
    assert len(named) > 100
    assert not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]
