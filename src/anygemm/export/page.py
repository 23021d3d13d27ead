"""Writes the web page that runs the WebGPU ladder, and a visitor's own kernel, on the visitor's GPU."""

import re
from collections.abc import Sequence
from typing import Any

from anygemm.export import example, webgpu
from anygemm.export.product import ExportedProduct
from anygemm.export.rendering import render
from anygemm.export.targets import BROWSER, DescribedRuntime
from anygemm.generators.registry import rungs_of
from anygemm.profiler.cases import Case
from anygemm.profiler.plans import CasePlan
from anygemm.profiler.results import OURS, USERS, Row
from anygemm.profiler.user_kernels.loaders.interface import numbers_of

_SAMPLES = 2048
_CANDIDATES = 5  # the visitor's GPU is unknown, so the page tries this many of anygemm's kernels
_BEST = "best:webgpu.*"


def page_for(cases: Sequence[Case]) -> str:
    """Returns a page on which the visitor chooses among these problems."""
    rungs = rungs_of(BROWSER)
    sources: list[str] = []
    problems: list[dict[str, Any]] = []
    for case in cases:
        kernels = [_kernel(case, rung.name, rung.idea, [rung.name], rung.rung, sources) for rung in rungs]
        names = _promising(case)
        idea = f"the fastest here of the {len(names)} kernels that anygemm expects most of"
        kernels.append(_kernel(case, _BEST, idea, names, None, sources) | {"name": "anygemm"})
        problems.append(
            {
                "title": str(case),
                "kernels": kernels,
                "data": example.data_for(case, _SAMPLES).for_javascript(),
                "values": _values_of(case),
                "record": Row(case, USERS, "pasted.wgsl").record(1, BROWSER),
            }
        )
    return render("page.html", None, problems=problems, sources=sources)


def _kernel(
    case: Case, operation: str, idea: str, names: Sequence[str], rung: int | None, sources: list[str]
) -> dict[str, Any]:
    """Describes one bar of the chart, with a plan and a result file's record for each of the kernels in `names`."""
    configurations = [
        {
            "plan": webgpu.plan_of(product, sources),
            "record": Row(case, OURS, operation, product.kernel).record(1, BROWSER, rung=rung),
        }
        for product in (ExportedProduct(case, BROWSER, "ladder", name) for name in names)
    ]
    return {"name": operation.partition(".")[2], "idea": idea, "configurations": configurations}


def _promising(case: Case) -> list[str]:
    """Returns the kernels with the lowest estimates, but only one of those that differ just in how they split K."""
    distinct: dict[str, str] = {}
    for name in CasePlan(case, DescribedRuntime(BROWSER)).candidates():
        distinct.setdefault(re.sub(r":split_k=\d+", "", name), name)
    return list(distinct.values())[:_CANDIDATES]


def _values_of(case: Case) -> dict[str, float] | None:
    """Returns the numbers that a pasted kernel may ask for, or None if the case is more than such a kernel computes."""
    is_simple = case.is_plain and case.batch == 1 and all(str(each) == "f32:row" for each in (case.a, case.b, case.c))
    return numbers_of(case) if is_simple else None
