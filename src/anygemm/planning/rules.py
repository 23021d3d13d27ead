"""A lowering is an ordered list of named rules. `ops/rules.py` and `call/rules.py` hold the lists."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from anygemm.planning.program import Program

Work = TypeVar("Work")  # what is being lowered: a problem, or a whole call


@dataclass(frozen=True)
class Rule(Generic[Work]):
    name: str  # the rule's name in the tables of docs/internals/architecture.md
    applies: Callable[[Program, Work], object]  # returns a true value if the rule has something to do
    # Adds any steps to the program. Returns the work that is left for later rules, or None if there is none.
    apply: Callable[[Program, Work], Work | None]


def always(program: Program, work: object) -> bool:
    return True


def apply_rules(rules: Iterable[Rule[Work]], program: Program, work: Work) -> None:
    """Tries each rule once, in order, until one of them finishes the work."""
    for rule in rules:
        if rule.applies(program, work):
            if (left := rule.apply(program, work)) is None:
                return
            work = left
    raise AssertionError("the last rule of a list must always apply, and finish the work")
