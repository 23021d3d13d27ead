"""Chooses a kernel: the one named, else a tuned one, else the one that the cost models expect to be fastest."""

import contextlib
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from anygemm.core.problem import Problem
from anygemm.generators.family import Device, Family
from anygemm.generators.names import format_name, parse_name, with_parameters
from anygemm.generators.registry import eligible_families
from anygemm.planning import tuning
from anygemm.support.errors import UnsupportedError


class Choice(NamedTuple):
    family: Family[Any]
    config: Any
    estimate: float  # seconds
    reason: str = ""
    is_tuned: bool = False

    @property
    def name(self) -> str:
        return format_name(self.family, self.config)


def candidates(problem: Problem, device: Device, kernel: str | None = None) -> list[Choice]:
    """Every kernel and configuration that could run the problem, the most promising first."""
    parameters = parse_name(kernel).parameters if kernel else {}
    found: list[Choice] = []
    refusals: dict[str, str] = {}
    for family in eligible_families(device, kernel):
        if refusal := family.refusal(problem):
            refusals[family.name] = refusal
            continue
        for config in dict.fromkeys(family.configs(problem)):
            if parameters:
                config = family.completed(problem, with_parameters(family, config, parameters), parameters.keys())
                if refusal := family.config_refusal(problem, config):
                    refusals.setdefault(family.name, refusal)
                    continue
            found.append(Choice(family, config, family.estimate(problem, config)))
        if found and problem.batch_invariant:
            break  # families sum in different orders, so no estimate may switch between them as M changes
    if not found:
        types = f"{problem.a.dtype} @ {problem.b.dtype} -> {problem.out.dtype}"
        by_reason: dict[str, list[str]] = {}
        for name, refusal in refusals.items():
            by_reason.setdefault(refusal, []).append(name)
        reasons = "; ".join(f"{', '.join(names)}: {refusal}" for refusal, names in by_reason.items())
        raise UnsupportedError(f"no kernel can take this {types} product on {device}. {reasons}")
    return sorted(found, key=lambda choice: (not choice.family.is_default(problem, choice.config), choice.estimate))


def _tuned(problem: Problem, device: Device, pattern: str) -> Choice | None:
    name = tuning.tuned_kernel(problem, device)
    if name and fnmatchcase(name.partition(":")[0], pattern):
        with contextlib.suppress(ValueError):  # tuned for a kernel that has since changed or gone
            return candidates(problem, device, name)[0]
    return None


def choose(problem: Problem, device: Device, kernel: str | None = None) -> Choice:
    named = parse_name(kernel or "*")
    if named.parameters:
        return candidates(problem, device, kernel)[0]._replace(reason="named by the caller")
    if own := _tuned(problem, device, named.pattern):
        return own._replace(reason="found by tuning", is_tuned=True)
    best, *others = candidates(problem, device, kernel)
    others = [other for other in others if other.family.is_default(problem, other.config)]
    reason = f"the lowest estimate of {len(others) + 1}" if others else "the only candidate"
    if rival := next((other for other in others if other.family is not best.family), None):
        reason += f"; {rival.family} would take {rival.estimate * 1e6:.1f} us"
    return best._replace(reason=reason + (f", among {kernel}" if kernel else ""))
