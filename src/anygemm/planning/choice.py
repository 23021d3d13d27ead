"""Chooses the kernel for a problem.

A kernel that the caller has named with its parameters comes first. Next is a kernel that tuning has found for this kind
of problem. Otherwise the choice is the kernel whose estimated time is lowest.
"""

import contextlib
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from anygemm.core.problem import Problem
from anygemm.generators.family import Device, Family, Workspace
from anygemm.generators.names import format_name, parse_name, with_parameters
from anygemm.generators.registry import eligible_families
from anygemm.planning import tuning
from anygemm.support.errors import UnsupportedError


class Choice(NamedTuple):
    """A kernel for a problem: a family, and one configuration of it."""

    family: Family[Any]
    config: Any
    estimate: float  # the expected time, in seconds
    reason: str = ""  # why it was chosen, for `str(plan)`
    is_tuned: bool = False

    @property
    def name(self) -> str:
        return format_name(self.family, self.config)


def candidates(problem: Problem, device: Device, kernel: str | None = None) -> list[Choice]:
    """Returns a choice for each configuration worth considering, from the families that `kernel` allows.

    The best comes first. Raises UnsupportedError, with each family's reason, if no kernel can take the problem.
    """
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
            break  # families sum in different orders, so the choice between them must not depend on M
    if not found:
        types = f"{problem.a.dtype} @ {problem.b.dtype} -> {problem.out.dtype}"
        by_reason: dict[str, list[str]] = {}
        for name, refusal in refusals.items():
            by_reason.setdefault(refusal, []).append(name)
        reasons = "; ".join(f"{', '.join(names)}: {refusal}" for refusal, names in by_reason.items())
        raise UnsupportedError(f"no kernel can take this {types} product on {device}. {reasons}")
    return sorted(found, key=lambda choice: (not choice.family.is_default(problem, choice.config), choice.estimate))


def best_within(problem: Problem, device: Device, kernel: str | None, most_workspace: int) -> Choice | None:
    """Returns the best of the `candidates` whose workspace is at most this many bytes, or None if there is none."""
    for choice in candidates(problem, device, kernel):
        choice.family.emit(problem, choice.config, workspace := Workspace(0))
        if sum(workspace.sizes) <= most_workspace:
            return choice._replace(reason="the best whose workspace fits the budget")
    return None


def _tuned(problem: Problem, device: Device, pattern: str) -> Choice | None:
    """Returns the tuned kernel for the problem, if there is one and its family's name matches the glob `pattern`."""
    name = tuning.tuned_kernel(problem, device)
    if name and fnmatchcase(name.partition(":")[0], pattern):
        with contextlib.suppress(ValueError):  # the stored name may be of a kernel that has since changed or gone
            return candidates(problem, device, name)[0]
    return None


def choose(problem: Problem, device: Device, kernel: str | None = None) -> Choice:
    """Returns the best kernel for the problem. `kernel` is the caller's option: a name, a glob or None."""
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
