"""Kernels for other numbers of rows are compiled ahead once a layer has needed two."""

import threading

import numpy as np

import anygemm as ag
from anygemm.planning import foresight
from anygemm.planning.cache import forget_plans
from anygemm.runtimes.registry import runtime_for
from tests.support import require


def test_a_second_kernel_brings_the_others(monkeypatch):
    runtime, compiled = runtime_for(require("opencl")), []

    def compilation(launch):
        return None if launch.source in compiled else lambda: compiled.append(launch.source)

    def meet(rows):
        plan = ag.plan(ag.to_device(np.ones((rows, 512), np.float32), "opencl"), weights)
        foresight.anticipate(plan._planned)
        while busy := [thread for thread in threading.enumerate() if thread.name == "anygemm compiler"]:
            busy[0].join()
        return plan._planned.program.steps[0].launch.source

    monkeypatch.setattr(runtime, "compilation", compilation)
    monkeypatch.setattr(foresight, "allowed_cores", lambda: 64)
    monkeypatch.setattr(foresight, "_latest", {})
    forget_plans()
    weights = ag.to_device(np.ones((512, 512), np.float32), "opencl")
    meet(1), meet(1)
    assert not compiled
    second = meet(4096)
    assert len(compiled) == len(set(compiled)) > 0 and second not in compiled
    count = len(compiled)
    assert {meet(rows) for rows in (1, 2, 8, 64, 512)} <= {*compiled, second} and len(compiled) == count
