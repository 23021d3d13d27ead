"""`Adapter` is the interface through which anygemm inspects and allocates the arrays of one library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from anygemm.core.views import View
from anygemm.runtimes.runtime import Address, Runtime, Stream

# Makes an uninitialised array, and returns it with its address. The argument is an existing array of the same library
# and device, which the allocator must not keep alive.
Allocator = Callable[[Any], tuple[Any, Address]]


class Adapter(ABC):
    """The operations on one library's arrays. In each method, `like` is an array that shows which device to use."""

    # The result has the array type of the operand whose adapter has the highest precedence. NumPy's is 0, that of
    # anygemm's `Array` is 1, and other libraries keep this default.
    precedence = 2
    # If the compiled fast path may read the arrays through DLPack's C interface, these functions tell it what DLPack
    # does not. They are the fields that follow `fill` in `Reader`, in runtimes/cpu/native/arrays.py.
    questions: Sequence[Any] = ()

    @abstractmethod
    def describe(self, array: Any) -> tuple[Hashable, Address]:
        """Returns a hashable signature of the array, and its address. This runs on every call, so it must be fast.

        Plans are cached by signature, so arrays with equal signatures must have the same `view` and `runtime`.
        """

    @abstractmethod
    def view(self, array: Any) -> View: ...

    @abstractmethod
    def runtime(self, array: Any) -> Runtime:
        """Returns the runtime of the device that holds the array."""

    @abstractmethod
    def allocator(self, like: Any, view: View) -> Allocator:
        """Returns a function that has the library allocate contiguous row-major arrays of the view's shape and type."""

    @staticmethod
    def part(array: Any, axis: int, place: slice | int) -> Any:
        """Returns a view of the array, indexed by `place` along one axis. A slice must have both ends and no step."""
        return array[(*[slice(None)] * axis, place, ...)]

    def maker(self, like: Any, view: View) -> tuple[Any, Any]:
        """Tells the compiled fast path how to allocate a result.

        Returns a function of (shape, strides, dtype), and the dtype to pass to it, in the library's own form.
        """
        return None, view.dtype  # None selects NumPy's C API

    def stream(self, like: Any, arrays: Sequence[Any]) -> Stream:
        """Returns the stream on which the library would queue work on the call's arrays."""
        return None

    def release(self, like: Any, arrays: Sequence[Any], stream: Stream) -> None:  # noqa: B027
        """Runs once the work is queued, in place of `finish`, when the call's leader belongs to another library."""

    def finish(self, result: Any, arrays: Sequence[Any], stream: Stream) -> Any:
        """Runs once the work is queued, and returns the result in the form that the caller gets."""
        return result
