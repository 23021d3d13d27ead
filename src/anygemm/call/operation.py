"""A `Call` is an `Operation` and its `Options`: everything about a call except its arrays and its numbers."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from anygemm.core.normalise import CallArrays, Product
from anygemm.core.options import DEFAULT_OPTIONS, Options
from anygemm.core.problem import Problem
from anygemm.core.slots import A_SLOT
from anygemm.epilogue.formula import Formula
from anygemm.support.dtypes import DType

if TYPE_CHECKING:
    from anygemm.planning.program import Program
    from anygemm.planning.rules import Rule


class Operation(ABC):
    """What a call computes. Each kind is an immutable class in its own folder of `anygemm.ops`.

    An operation is part of the key by which its plan is found, so one that has fields is a frozen dataclass. It
    imports its lowering inside `rules` and `lower`, which run only when a plan is made, to keep `import anygemm` quick.
    """

    @property
    @abstractmethod
    def array_names(self) -> tuple[str, ...]:
        """What error messages call each of the call's arrays. The first three are A, B and the result."""

    @abstractmethod
    def normalise(self, options: Options, arrays: CallArrays) -> Product:
        """Checks the arrays' shapes and types, and describes the result and the problem that computes it."""

    @property
    @abstractmethod
    def rules(self) -> Sequence[Rule[Problem]]:
        """The rules that `Program.lower` applies to this operation's problems. Most use `ops.rules.RULES`."""

    def lower(self, program: Program, product: Product) -> None:
        """Adds the steps that compute a product which `normalise` returned, and whose result is not empty."""
        assert product.problem
        with program.repeated(product.loops) as body:
            body.lower(product.problem)

    def sum_types(self, problem: Problem) -> list[DType]:
        """The types in which a device must be able to compute, if it is to do the work."""
        return [problem.accumulator]

    def describe(self, product: Product) -> list[str]:
        """The lines that `str(plan)` gives to the normalised problem."""
        if not (problem := product.problem) or not problem.n:
            return []
        return [problem.summary + ", as b.T @ a.T" * (problem.a.slot != A_SLOT) + ", symmetric" * problem.is_gram]

    @property
    def matmul_formula(self) -> Formula | None:
        """The epilogue, if the operation is no more than an epilogue of `numpy.matmul`. Otherwise None.

        Only such operations run without a plan when small, have kernels compiled ahead, or go to NumPy for its types.
        """
        return None

    @property
    def wraps_like_numpy(self) -> bool:
        """Whether an operand whose class extends NumPy's array gives the result that class, as in `numpy.matmul`."""
        return False

    def delegate(self, options: Options, arrays: Sequence[Any], scalars: Sequence[Any]) -> Any:
        """Hands a call to the library of an array that has no adapter, such as Dask or JAX, and returns its result.

        Returns NotImplemented if the arrays are to be viewed as ones that have adapters.
        """
        return NotImplemented


class Call(NamedTuple):
    operation: Operation
    options: Options = DEFAULT_OPTIONS

    def checked(self) -> Call:
        return Call(self.operation, self.options.checked())


_pinned: dict[Call, Call] = {}


def pinned(call: Call) -> Call:
    """Makes `first_equal` return this very object from now on. It is for a call that a module keeps as a constant."""
    return _pinned.setdefault(call, call)


def first_equal(call: Call) -> Call:
    """One object for all equal calls, because the fast path looks a call up by its address."""
    try:
        return _first_equal(call)
    except TypeError:  # an option that cannot be hashed gets its own error from `checked`
        return call


@functools.lru_cache(maxsize=1024)
def _first_equal(call: Call) -> Call:
    return _pinned.get(call, call)
