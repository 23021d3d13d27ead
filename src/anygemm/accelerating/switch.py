"""The switch. The hooks are the process's, and stay for as long as any run is active."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from types import ModuleType

from anygemm import probing
from anygemm.accelerating import tally
from anygemm.accelerating.importing import ImportWatch
from anygemm.accelerating.tally import Reading
from anygemm.errors import warn_once
from anygemm.forking import unforkable
from anygemm.preparation import import_whole

_lock = threading.RLock()
_active: set["Acceleration"] = set()
_hooks: dict[str, ModuleType] = {}  # by library, those that are installed


@contextlib.contextmanager
def _switching() -> Iterator[None]:
    with unforkable(), _lock:
        yield


def _hook(library: str) -> None:
    def install() -> bool:
        _hooks[library] = import_whole(f"anygemm.accelerating.{library}_hooks")
        return _hooks[library].install()

    with _switching():
        if not _active or library in _hooks:
            return
        if not probing.holds(install):
            if library in _hooks:
                _hooks.pop(library).uninstall()
            warn_once(f"anygemm cannot take over the products of {library} {sys.modules[library].__version__}")


_torch_watch = ImportWatch("torch", lambda: _hook("torch"))


class Acceleration:
    """One use of `accelerate`. It counts the calls of every thread, from its start until it is stopped."""

    def __init__(self) -> None:
        self._final: Reading | None = None
        with _switching():
            self._start = self._now()
            _active.add(self)
            try:
                _hook("numpy")
                if sys.modules.get("torch"):
                    _hook("torch")
                else:
                    _torch_watch.start()
            except BaseException:
                self.stop()
                raise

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
        with _switching():
            self._final = self._reading()
            _active.discard(self)
            if not _active:
                _torch_watch.stop()
                while _hooks:
                    _hooks.popitem()[1].uninstall()
                tally.accounts.clear()

    def __enter__(self) -> "Acceleration":
        return self

    def __exit__(self, *error: object) -> None:
        self.stop()

    def __str__(self) -> str:
        return self._reading().table()

    def _reading(self) -> Reading:
        with _switching():
            return self._final or self._now().since(self._start)

    @staticmethod
    def _now() -> Reading:
        if "numpy" in _hooks:
            _hooks["numpy"].settle()
        return Reading.now()


def accelerate() -> Acceleration:
    """From now on, NumPy's and PyTorch's own products run here wherever a rule expects a gain.

    That lasts until the end of the `with` block, or until `stop()`. `print` the run to see what ran where, and why.
    """
    return Acceleration()
