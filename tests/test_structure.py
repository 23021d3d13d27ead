"""Imports flow one way, and importing the package costs little."""

import ast
import subprocess
import sys
from pathlib import Path

import anygemm

PACKAGE = Path(anygemm.__file__).parent
LAYERS = """errors forking storage problem kernels runtimes interop planning scaling dispatch arguments reusable
    packing api torch profiler cli"""
# PyTorch has to see a call that it compiles or differentiates, so the public functions hand those up.
UPWARD = {("api", "torch")}
DRIVERS = {"cuda", "pyopencl", "wgpu", "torch", "cupy", "jax"}


def imports():
    """(the importing layer, the dotted name imported, the file) for every import, lazy ones too."""
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom) and not layer.startswith("__"):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((layer, (prefix + alias.name).split("."), path.name) for alias in node.names)


def test_imports_flow_one_way():
    order = LAYERS.split()
    edges = {(layer, name[1], file) for layer, name, file in imports() if name[0] == "anygemm" and name[1:]}
    assert len(edges) > 100
    upward = [edge for edge in edges if order.index(edge[1]) > order.index(edge[0]) and edge[:2] not in UPWARD]
    assert not upward


def test_generators_import_no_driver():
    assert not [
        (file, name) for layer, name, file in imports() if layer in ("problem", "kernels") and name[0] in DRIVERS
    ]


def test_importing_loads_nothing_heavy_and_starts_no_thread():
    code = "import sys, threading, anygemm; print(threading.active_count(), *sys.modules)"
    threads, *modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert threads == "1"
    assert not {*DRIVERS, "llvmlite", "triton", "dask", "typer", "rich", "jinja2", "matplotlib"} & set(modules)
