"""The commands that error messages give for a missing extra."""

import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from anygemm.support.extras import REQUIREMENTS, how_to_install

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


@pytest.mark.parametrize("extra", REQUIREMENTS)
@pytest.mark.parametrize("python", ["/env/bin/python", "/my env/bin/python", "", None])
def test_the_command_installs_the_extras_packages_for_this_interpreter(monkeypatch, extra, python):
    monkeypatch.setattr(sys, "executable", python)
    words = shlex.split(how_to_install(extra).partition("with: ")[2])
    assert words == [python or "python", "-m", "pip", "install", *PROJECT["optional-dependencies"][extra]]


def test_devices_gives_each_command_a_line_of_its_own():
    code = "import sys; sys.modules['cuda'] = None; from anygemm.cli import main; main(['devices'])"
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    commands = [line.strip() for line in lines if " -m pip " in line]
    assert commands[:2] == [how_to_install(extra).partition("with: ")[2] for extra in ("cuda", "cuda12")]
