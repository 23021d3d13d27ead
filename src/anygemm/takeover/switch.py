"""Defines `accelerate`, which installs the hooks that send other libraries' products and distances to anygemm.

A *run* is one call of `accelerate`, from its start until it is stopped. The hooks belong to the whole process, and stay
installed for as long as any run is active.
"""

import atexit
import functools
import io
import os
import sys
import threading
from collections.abc import Generator
from typing import Any

from anygemm.support import probing
from anygemm.support.errors import UnavailableError, warn_once
from anygemm.support.fork_safety import preparing
from anygemm.support.forking import unforkable
from anygemm.takeover import tally
from anygemm.takeover.tally import Account, Heading, Reading

_lock = threading.RLock()
_active: set["Acceleration"] = set()
_hooks: dict[str, Any] = {}  # the hooks that are installed, by the name of the module that they are for
# The modules that are hooked once the program has imported them. anygemm imports none of them itself.
_WATCHED = ("torch", "scipy.spatial.distance", "sklearn.metrics.pairwise", "sklearn.neighbors", "multiprocessing")
_inherited: list[tuple[Heading, Account]] = []  # in a forked child, the accounts as they were at the fork


@functools.cache
@preparing
def _workers() -> Any:
    """Returns the module `workers`, whose own imports would slow `import anygemm` down."""
    from anygemm.takeover import workers

    return workers


@preparing
def _hooks_for(module: str) -> Any:
    """Returns an object whose `install` and `uninstall` hook a module, after importing all that a call may need."""
    from anygemm.takeover import numpy_hooks, readiness, scipy_hooks, sklearn_hooks

    readiness.prepare()
    if module == "torch":
        from anygemm.takeover import torch_hooks

        return torch_hooks
    return {
        "numpy": numpy_hooks,
        "scipy.spatial.distance": scipy_hooks.HOOKS,
        "sklearn.metrics.pairwise": sklearn_hooks.PAIRWISE_HOOKS,
        "sklearn.neighbors": sklearn_hooks.NEIGHBOUR_HOOKS,
        "multiprocessing": _workers().WorkerHooks(_start_in_worker),
    }[module]


def _hook(module: str) -> None:
    """Installs a module's hooks if a run is active. If that fails, it warns once and leaves the module alone."""
    library = module.partition(".")[0]
    refusal = f"anygemm cannot take over the products of {library} {getattr(sys.modules[library], '__version__', '')}"

    def install() -> bool:
        nonlocal refusal
        try:
            _hooks[module] = _hooks_for(module)
            return _hooks[module].install()
        except (UnavailableError, ImportError) as error:
            refusal += f": {error}"
            return False

    with unforkable(), _lock:
        if _active and module not in _hooks and not probing.holds(install):
            _unhook(module)
            if module != "multiprocessing":  # its hooks fail only where NumPy's have, with a warning of their own
                warn_once(refusal)


def _unhook(library: str) -> None:
    if library in _hooks:
        _hooks[library].uninstall()
        del _hooks[library]


@functools.cache
def _watch(module: str) -> None:
    """Hooks a module when the program imports it, if a run is active then. It does not import the module itself."""
    import wrapt

    wrapt.register_post_import_hook(lambda _: _hook(module), module)


def _start_in_worker(folder: str | None) -> None:
    """Starts a run that lasts as long as this worker process does."""
    if not _active:  # the program's main module, which the worker has imported again, may have started one
        accelerate()
    _workers().open_ledger(folder)
    _restart_accounts()


def _restart_accounts() -> None:
    """Sets the accounts aside, and makes the hooks open new ones, which go in this process's ledger."""
    _settle()
    _inherited.extend((heading, Account(account.calls, account.seconds)) for heading, account in tally.accounts.items())
    tally.accounts.clear()
    for table in tally.decision_tables:
        table.clear()


def _settle() -> None:
    if "numpy" in _hooks:
        _hooks["numpy"].settle()


def _before_fork() -> None:
    if _active:
        _settle()
        _workers().shared_folder()


def _after_fork_in_child() -> None:
    if _active:
        _workers().open_ledger()
        _restart_accounts()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)


# This class extends `IOBase` for its `__enter__` and `__exit__`, which are written in C. Python delivers Ctrl-C as a
# function starts, before any `try` in that function, so methods written in Python could leave the hooks installed.
# `IOBase.__exit__` calls `close`, which here resumes a generator straight into a `finally`. The garbage collector calls
# `close` too, at any moment, and would swallow an interrupt. So once a run has stopped, its `close` calls nothing.
class Acceleration(io.IOBase):
    """One run of `accelerate`, which counts the calls of every thread and worker from its start until it is stopped.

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
            for module in _WATCHED:
                _hook(module) if sys.modules.get(module) else _watch(module)

    @property
    def taken(self) -> int:
        """The number of calls that anygemm ran."""
        return self._reading().calls(is_taken=True)

    @property
    def left(self) -> int:
        """The number of calls that were left to their libraries."""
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
                _inherited.clear()
                _workers().remove_folder()
            self._must_stop = False

    def __repr__(self) -> str:
        return self._reading().table()

    def _reading(self) -> Reading:
        """Returns this run's counts: so far if it is active, and otherwise as they were when it stopped."""
        with unforkable(), _lock:
            return self._now().since(self._start) if self in _active else self._final

    @staticmethod
    def _now() -> Reading:
        _settle()
        return Reading.of([*_inherited, *list(tally.accounts.items()), *_workers().accounts()])


def accelerate() -> Acceleration:
    """Makes NumPy's and PyTorch's own products run on anygemm's kernels, wherever a rule expects that to be faster.

    This covers `@`, `matmul`, `dot`, `einsum`, PyTorch's linear layers and attention, and the distances and neighbours
    of SciPy and scikit-learn. It applies in every thread, in worker processes and inside other libraries, which may be
    imported later. Types, strides, errors and gradients stay the library's own. Integer results are identical, and
    floats differ by the order of the sums. docs/reference/accelerate.md lists the calls that are taken.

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


def load_ipython_extension(shell: Any) -> None:
    """Starts a run, for `%load_ext anygemm` in a notebook."""
    shell.meta.anygemm = accelerate()


def unload_ipython_extension(shell: Any) -> None:
    shell.meta.pop("anygemm").stop()


@atexit.register
def _stop_all() -> None:
    """Stops every run at exit, as a destructor may still multiply after anygemm's modules have been torn down."""
    for run in list(_active):
        run.stop()
