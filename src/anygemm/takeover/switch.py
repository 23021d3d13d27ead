"""Defines `accelerate`, which installs the hooks that send NumPy's and PyTorch's own products to anygemm.

A *run* is one call of `accelerate`, from its start until it is stopped. The hooks belong to the whole process, and stay
installed for as long as any run is active.
"""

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
_hooks: dict[str, ModuleType] = {}  # the module of each library's installed hooks, by the library's name


@preparing
def _hooks_for(library: str) -> ModuleType:
    """Returns the module of hooks for "numpy" or "torch", after importing all that a hooked call may need."""
    from anygemm.takeover import readiness

    readiness.prepare()
    if library == "numpy":
        from anygemm.takeover import numpy_hooks

        return numpy_hooks
    from anygemm.takeover import torch_hooks

    return torch_hooks


def _hook(library: str) -> None:
    """Installs a library's hooks if a run is active. If that fails, it warns once and leaves the library alone."""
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


# This class extends `IOBase` for its `__enter__` and `__exit__`, which are written in C. Python delivers Ctrl-C as a
# function starts, before any `try` in that function, so methods written in Python could leave the hooks installed.
# `IOBase.__exit__` calls `close`, which here resumes a generator straight into a `finally`. The garbage collector calls
# `close` too, at any moment, and would swallow an interrupt. So once a run has stopped, its `close` calls nothing.
class Acceleration(io.IOBase):
    """One run of `accelerate`, which counts the products of every thread from its start until it is stopped.

    Use it in a `with` block, or call `stop()`. `print` it for a table of the calls by shape and type, with their time,
    who ran them and why. The counts stay readable after the run has stopped. The methods of a file that it inherits
    are not part of its interface.

    Example:
        >>> counts = np.ones((300, 300), np.int64)
        >>> run = ag.accelerate()
        >>> product = counts @ counts
        >>> run.stop()
        >>> run.taken, run.left
        (1, 0)
    """

    def __init__(self) -> None:
        self._start = self._final = Reading({}, {})
        self._must_stop = False
        next(block := self._block())
        self.close = block.close  # type: ignore[method-assign]

    def _block(self) -> Generator[None, None, None]:
        """A generator that stops the run when it is closed."""
        try:
            try:
                yield
            finally:
                if self._must_stop:
                    self.stop()
        finally:
            if self._must_stop:  # Ctrl-C interrupted the first attempt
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
        """The number of calls that anygemm ran."""
        return self._reading().calls(is_taken=True)

    @property
    def left(self) -> int:
        """The number of calls that were left to NumPy or PyTorch."""
        return self._reading().calls(is_taken=False)

    def stop(self) -> None:
        """Ends the run, and restores the libraries unless another run is active. A product in progress finishes."""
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
        """Returns this run's counts: so far if it is active, and otherwise as they were when it stopped."""
        with unforkable(), _lock:
            return self._now().since(self._start) if self in _active else self._final

    @staticmethod
    def _now() -> Reading:
        if "numpy" in _hooks:
            _hooks["numpy"].settle()
        return Reading.now()


def accelerate() -> Acceleration:
    """Makes NumPy's and PyTorch's own products run on anygemm's kernels, wherever a rule expects that to be faster.

    This covers `@`, `matmul`, `dot`, `einsum` and PyTorch's linear layers, in every thread and inside other libraries.
    PyTorch may be imported later. Types, strides, errors and gradients stay the library's own. Integer results are
    identical, and floats differ by the order of the sums. docs/reference/accelerate.md lists the calls that are taken.

    Runs may nest, and may stop in any order. A library that cannot be hooked is left alone, with a warning rather than
    an error.

    Returns:
        An `Acceleration`, which is already active. It lasts until the end of its `with` block, or until its `stop()`.
        `print` it to see who ran each product, and why.

    Example:
        >>> counts = np.ones((300, 300), np.int64)
        >>> with ag.accelerate() as run:
        ...     large = counts @ counts  # NumPy has no fast kernel for integers
        ...     small = np.eye(4) @ np.eye(4)
        >>> run.taken, run.left
        (1, 1)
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
    """Stops every run at exit, as a destructor may still multiply after anygemm's modules have been torn down."""
    for run in list(_active):
        run.stop()
