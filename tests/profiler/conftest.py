import csv
import dataclasses

import pytest

from anygemm.call.cache import forget_plans
from anygemm.generators.registry import families
from anygemm.planning import tuning
from anygemm.runtimes.registry import runtime_for


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Each test has a folder and a tuning store of its own, and leaves no plan behind."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)
    monkeypatch.setattr(tuning, "cache_dir", lambda: tmp_path)
    forget_plans()
    yield
    forget_plans()


@pytest.fixture
def bench(command):
    """Runs a short bench into out.csv, and gives the outcome with the file's rows."""

    def run(line, *more):
        outcome = command(f"bench --iterations=2 --peers=none --no-roofline --output=out.csv {line}", *more)
        assert outcome.code in (0, 1, 130), outcome.err
        with open("out.csv", newline="", encoding="utf-8") as file:
            return outcome, list(csv.DictReader(file))

    return run


@pytest.fixture
def plant(monkeypatch):
    """Plants a fault in a CPU kernel: by default it drops the last term of each sum."""

    def drop_last_term(problem):
        a, b = problem.a, problem.b
        shortened = a.window((0, 0, 0, 0), (*a.shape[:3], problem.k - 1))
        return dataclasses.replace(
            problem, a=shortened, b=b.window((0, 0, 0, 0), (*b.shape[:2], problem.k - 1, problem.n))
        )

    def spoil(name, fault=drop_last_term):
        family = next(each for each in families(runtime_for("cpu").device) if each.name == name)
        emit = type(family).emit
        spoilt = lambda self, problem, *rest: emit(self, fault(problem) if self is family else problem, *rest)  # noqa: E731
        monkeypatch.setattr(type(family), "emit", spoilt)

    return spoil
