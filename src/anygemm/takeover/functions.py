"""Intercepts the calls of another library's Python functions, by giving each function object other code.

The objects themselves stay the same, so names that were imported earlier are intercepted too, and they pickle and
introspect as before.
"""

import contextvars
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter
from types import FunctionType
from typing import Any, NamedTuple

from anygemm.takeover import rules, tally
from anygemm.takeover.tally import Heading, Ruling


class Offer(NamedTuple):
    """What a handler makes of one call."""

    ruling: Ruling
    operands: tuple[Any, ...] = ()  # the arrays to show in the report
    # Computes a taken call. It may raise one of `_DECLINING`, to leave the call after all.
    run: Callable[[], Any] | None = None


# A handler is given the library's own function, and then the call's arguments. It must do no long work itself.
Handler = Callable[..., Offer]
_DECLINING = (ValueError, TypeError, AttributeError, MemoryError, RecursionError)

# New code must have as many free variables as the code that it replaces, so the unreachable last line names them. The
# string is a placeholder among the code's constants, which `_code_calling` swaps for an `Interceptor`.
_STAND_IN = """
def enclosing({free}):
    def stand_in(*arguments, **keywords):
        interceptor = "the interceptor"
        return interceptor(arguments, keywords)
        [{free}]
    return stand_in
"""

hooked: set[Any] = set()  # the functions that have stand-in code now
# Once PyTorch is hooked, this holds the function that hides a hooked function's code from `torch.compile`.
concealers: set[Callable[[Any], None]] = set()


class FunctionHooks:
    """The hooks for one library. `handlers` returns each function to intercept, with its handler."""

    def __init__(self, library: str, handlers: Callable[[], dict[Any, Handler]]) -> None:
        self._library, self._handlers = library, handlers
        self._originals: dict[Any, tuple[Any, dict[str, Any]]] = {}  # each hooked function's code and attributes

    def install(self) -> bool:
        for function, handler in self._handlers().items():
            code = function.__code__
            original = FunctionType(
                code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
            )
            original.__kwdefaults__ = function.__kwdefaults__
            self._originals[function] = code, dict(vars(function))
            function.__signature__ = inspect.signature(function)
            function.__code__ = _code_calling(Interceptor(self._library, original.__name__, original, handler), code)
            function._torchdynamo_disable = True  # `torch.compile` cannot inline the stand-in
            hooked.add(function)
            for conceal in concealers:
                conceal(function)
        return True

    def uninstall(self) -> None:
        for function, (code, attributes) in list(self._originals.items()):
            function.__code__, function.__dict__ = code, attributes
            hooked.discard(function)
            del self._originals[function]


def _code_calling(interceptor: Callable[..., Any], like: Any) -> Any:
    """Returns code that passes its arguments to `interceptor`, and that has the name and source position of `like`."""
    namespace: dict[str, Any] = {}
    exec(_STAND_IN.format(free=", ".join(like.co_freevars)), namespace)
    code = namespace["enclosing"](*like.co_freevars).__code__
    constants = tuple(interceptor if each == "the interceptor" else each for each in code.co_consts)
    place = {name: getattr(like, name) for name in ("co_name", "co_qualname", "co_filename", "co_firstlineno")}
    return code.replace(co_consts=constants, **place)


@dataclass(frozen=True, eq=False)
class Interceptor:
    library: str
    name: str
    original: Callable[..., Any]  # what would have run the call
    handler: Handler

    def __call__(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Runs a call by its handler's ruling, and tallies it. A bad call is left, to get the library's own error."""
        if tally.thread.is_inside:
            return self.original(*arguments, **keywords)
        start, offer, result = perf_counter(), Offer(rules.UNUSUAL), None
        tally.thread.is_inside = True
        try:
            offer = self.handler(self.original, *arguments, **keywords)
            # In a copy of the context, Ctrl-C cannot leave the program's `np.errstate` changed.
            result = contextvars.copy_context().run(offer.run) if offer.run and offer.ruling.is_taken else None
        except _DECLINING:
            offer = offer._replace(ruling=rules.UNUSUAL)
        finally:
            tally.thread.is_inside = False
        if not offer.ruling.is_taken:
            result = self.original(*arguments, **keywords)
        operands = tuple((each.dtype, tuple(each.shape)) for each in offer.operands)
        account = tally.account_for(Heading(self.library, self.name, operands, offer.ruling))
        account.calls += 1
        account.seconds += perf_counter() - start
        return result
