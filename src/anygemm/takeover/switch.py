"""The switch. The hooks are the process's, and stay for as long as any run is active."""

import atexit
import functools
import io
import sys
import threading
from collections.abc import Generator
from types import ModuleType

from anygemm.support import probing
from anygemm.support.errors import UnavailableError, warn_once
from anygemm.support.fork_safety import preparing
from anygemm.support.forking import unforkable
from anygemm.takeover import tally
from anygemm.takeover.tally import Reading

_lock = threading.RLock()
_active: set["Acceleration"] = set()
_hooks: dict[str, ModuleType] = {}  # by library, those that are installed


@preparing
def _hooks_for(library: str) -> ModuleType:
    """The module that takes over "numpy" or "torch", once all that its calls need has been imported."""
    from anygemm.takeover import readiness

    readiness.prepare()
    if library == "numpy":
        from anygemm.takeover import numpy_hooks

        return numpy_hooks
    from anygemm.takeover import torch_hooks

    return torch_hooks


def _hook(library: str) -> None:
    version = getattr(sys.modules[library], "__version__", "")
    refusal = f"anygemm cannot take over the products of {library} {version}"

    def install() -> bool:
        nonlocal refusal
        try:
            _hooks[library] = _hooks_for(library)
            return _hooks[library].install()
        except (UnavailableError, ImportError) as error:
            refusal += f": {error}"
            return False

    with unforkable(), _lock:
        if _active and library not in _hooks and not probing.holds(install):
            _unhook(library)
            warn_once(refusal)


def _unhook(library: str) -> None:
    if library in _hooks:
        _hooks[library].uninstall()
        del _hooks[library]


@functools.cache
def _watch_for_torch() -> None:
    """Hooks PyTorch when the program imports it, if a run is active then. It does not import PyTorch itself."""
    import wrapt

    wrapt.register_post_import_hook(lambda _: _hook("torch"), "torch")


class Acceleration(io.IOBase):
    """One use of `accelerate`. It counts the calls of every thread, from its start until it is stopped.

    Python delivers Ctrl-C as a function starts, before any `try` of that function, so an `__enter__` or an `__exit__`
    written in Python could leave the switch on. Those of `IOBase` are written in C. Its `__exit__` calls `close`, which
    here resumes a generator straight into a `finally`. The garbage collector calls `close` too, at any moment, and
    would swallow an interrupt. So a run that has stopped calls nothing there.
    """

    def __init__(self) -> None:
        self._start = self._final = Reading({}, {})
        self._must_stop = False
        next(block := self._block())
        self.close = block.close  # type: ignore[method-assign]

    def _block(self) -> Generator[None, None, None]:
        try:
            try:
                yield
            finally:
                if self._must_stop:
                    self.stop()
        finally:
            if self._must_stop:  # Ctrl-C cut the first try short
                self.stop()

    def _begin(self) -> None:
        with unforkable(), _lock:
            self._start, self._must_stop = self._now(), True
            _active.add(self)
            _hook("numpy")
            if sys.modules.get("torch"):
                _hook("torch")
            else:
                _watch_for_torch()

    @property
    def taken(self) -> int:
        """How many calls anygemm ran."""
        return self._reading().calls(is_taken=True)

    @property
    def left(self) -> int:
        """How many stayed with their library."""
        return self._reading().calls(is_taken=False)

    def stop(self) -> None:
        """Once no other run is active, the libraries are as they were. A product that is running finishes."""
        with unforkable(), _lock:
            self._final = self._reading()
            _active.discard(self)
            if not _active:
                for library in list(_hooks):
                    _unhook(library)
                tally.accounts.clear()
            self._must_stop = False

    def __str__(self) -> str:
        return self._reading().table()

    def _reading(self) -> Reading:
        with unforkable(), _lock:
            return self._now().since(self._start) if self in _active else self._final

    @staticmethod
    def _now() -> Reading:
        if "numpy" in _hooks:
            _hooks["numpy"].settle()
        return Reading.now()


def accelerate() -> Acceleration:
    """From now on, NumPy's and PyTorch's own products run here wherever a rule expects a gain.

    That lasts until the end of the `with` block, or until `stop()`. `print` the run to see what ran where, and why.
    """
    run = Acceleration()
    try:
        run._begin()
        return run
    except BaseException:
        run.close()
        raise


@atexit.register
def _stop_all() -> None:
    """The interpreter is about to take its modules apart, ours too, and a destructor may still multiply."""
    for run in list(_active):
        run.stop()
