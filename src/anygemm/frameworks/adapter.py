"""What the planner needs from an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from anygemm.core.views import View
from anygemm.runtimes.runtime import Address, Runtime, Stream

# Given an array of the same library and device, makes an uninitialised one. It must not keep the given array alive.
Allocator = Callable[[Any], tuple[Any, Address]]


class Adapter(ABC):
    # The result is of the kind of the operand whose adapter has the highest precedence.
    precedence = 2
    questions: Sequence[Any] = ()  # the rest of a `Reader`, if generated code may read the arrays through DLPack

    @abstractmethod
    def describe(self, array: Any) -> tuple[Hashable, Address]:
        """Runs on every call. Gives a signature that determines `view` and `runtime`, and the array's address."""

    @abstractmethod
    def view(self, array: Any) -> View: ...

    @abstractmethod
    def runtime(self, array: Any) -> Runtime:
        """Where the array lives."""

    @abstractmethod
    def allocator(self, like: Any, view: View) -> Allocator:
        """For compact row-major arrays of the view's shape and type, from the library's own allocator."""

    @staticmethod
    def part(array: Any, axis: int, place: slice | int) -> Any:
        """A view of the elements at that place along one axis. A slice has both its ends, and no step."""
        return array[(*[slice(None)] * axis, place, ...)]

    def maker(self, like: Any, view: View) -> tuple[Any, Any]:
        """How generated code makes a result: a function of a shape, strides and a type, and that type."""
        return None, view.dtype  # NumPy's C API

    def stream(self, like: Any, arrays: Sequence[Any]) -> Stream:
        """Where the library would queue work on the call's arrays."""
        return None

    def release(self, like: Any, arrays: Sequence[Any], stream: Stream) -> None:  # noqa: B027
        """Called in place of `finish` where another library's array leads the call."""

    def finish(self, result: Any, arrays: Sequence[Any], stream: Stream) -> Any:
        """What the caller gets, once the work is queued."""
        return result
