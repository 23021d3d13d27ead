"""A type checker sees the type of each result, and reports a misspelt option."""

import inspect
import os
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import anygemm as ag

ROOT = Path(__file__).parents[2]
OVERLOADED = [name for name in ag.__all__ if typing.get_overloads(getattr(ag, name))]


def test_mypy_agrees_with_the_sample():
    pytest.importorskip("mypy")
    # The project's settings skip PyTorch and the other large libraries, and report a needless `type: ignore`.
    options = ["--config-file=pyproject.toml", "--follow-imports=silent", f"--cache-dir={os.devnull}"]
    command = [sys.executable, "-m", "mypy", *options, Path(__file__).with_name("typed_calls.py")]
    result = subprocess.run(command, cwd=ROOT, env=os.environ | {"MYPYPATH": "src"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", OVERLOADED)
def test_each_overload_takes_all_of_the_functions_parameters(name):
    function = getattr(ag, name)
    for overload in typing.get_overloads(function):
        parameters = dict(inspect.signature(overload).parameters)
        if options := parameters.pop("options", None):
            parameters |= typing.get_args(options.annotation)[0].__annotations__
        assert set(parameters) == set(inspect.signature(function).parameters)
