"""Notices a library's import, without causing it."""

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatch:
    """While it is in `sys.meta_path`, `imported` is called as soon as the module has run."""

    def __init__(self, name: str, imported: Callable[[], None]) -> None:
        self._name, self._imported, self._searching = name, imported, threading.local()

    def start(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or getattr(self._searching, "is_on", False):
            return None
        self._searching.is_on = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.is_on = False
        loader: Any = spec and spec.loader

        def execute(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            self._imported()

        if isinstance(loader, importlib.machinery.SourceFileLoader):  # which serves this one module
            loader.exec_module = execute  # type: ignore[method-assign]
        return spec
