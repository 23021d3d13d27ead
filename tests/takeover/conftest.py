import pytest

import anygemm as ag
from anygemm.takeover import numpy_calls, numpy_hooks, rules, tally


@pytest.fixture
def run():
    with ag.accelerate() as active:
        yield active


@pytest.fixture
def greedy(monkeypatch):
    """Takes every product that it can, however small."""
    taken, by_rule, new_decision = tally.Ruling(True, "a test"), numpy_calls._by_rule, numpy_hooks._new_decision

    def takes_products(call):
        return ruling if (ruling := by_rule(call)).reason == "not a product" else taken

    monkeypatch.setattr(numpy_calls, "_by_rule", takes_products)
    monkeypatch.setattr(numpy_hooks, "_new_decision", lambda key, call, _: new_decision(key, call, False))
    for rule in ("torch_cpu", "torch_cuda", "torch_attention", "torch_distances"):
        monkeypatch.setattr(rules, rule, lambda *_: taken)
    for rule in ("scipy_distances", "sklearn_distances", "sklearn_neighbours"):
        monkeypatch.setattr(rules, rule, lambda *_: taken)
