"""A layer's kernels for other numbers of rows are compiled beside its first."""

import numpy as np
import pytest

import anygemm as ag
from anygemm.call import precompile
from anygemm.runtimes.registry import runtime_for
from tests.support import require


@pytest.mark.parametrize("first_rows", [1, 700])
def test_the_first_kernel_brings_the_others(gpu, monkeypatch, first_rows):
    compiled, weights = [], ag.to_device(np.ones((512, 512), np.float16), require(gpu))

    def sources(rows, anticipates=False):
        plan = ag.plan(ag.to_device(np.ones((rows, 512), np.float16), gpu), weights)._planned
        if anticipates:
            precompile.compile_ahead(plan)
        precompile.wait_for_compilers()
        return [step.launch.source for step in plan.program.steps]

    monkeypatch.setattr(runtime_for(gpu), "compilation", lambda launch: lambda: compiled.append(launch.source))
    precompile._survey_of.cache_clear()
    monkeypatch.setattr(precompile, "allowed_cores", lambda: 2)
    own = sources(first_rows, anticipates=True)[0]
    assert len(compiled) == 1
    monkeypatch.setattr(precompile, "allowed_cores", lambda: 200)
    later = sources(300, anticipates=True)[0]  # which takes up the same walk
    assert own not in compiled and len(compiled) == len(set(compiled))
    assert {source for rows in (1, 8, 64, 512, 4096) for source in sources(rows)} <= {own, later, *compiled}
