"""Runs a program inside `accelerate`, as `python` would have run it."""

import atexit
import builtins
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from importlib.machinery import BuiltinImporter, PathFinder, SourceFileLoader, SourcelessFileLoader
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, NamedTuple

from anygemm.takeover.switch import accelerate

# One word of the interpreter's options: any letters that stand alone, and then perhaps one with a value.
_OPTIONS = re.compile(r"-(?P<switches>[bBdEiIOPqRsSuvV]*)(?:(?P<letter>[cmWX])(?P<value>.*))?", re.DOTALL)

_HOME = str(Path(__file__).parents[2])  # the folder that holds this package

# Imports anygemm from where it was found, whatever the options do to `sys.path`.
_RESTART = """import sys
path, sys.path = sys.path, {path!a}
from anygemm.cli.program import Invocation
sys.path = path
Invocation({reports}, (), *sys.argv[1:3], sys.argv[3:]).run()"""


class Invocation(NamedTuple):
    reports: bool
    options: tuple[str, ...]  # for the interpreter, such as -u
    flag: str  # "-m", "-c" or ""
    target: str  # empty, with no flag, for an interactive session
    arguments: list[str]

    @classmethod
    def of(cls, words: list[str]) -> "Invocation | None":
        """None unless they name a program. Whatever follows its name is its own."""
        reports, options, words = False, list[str](), list(words)
        while words and words[0].startswith("-") and words[0] != "-":
            if (word := words.pop(0)) == "--":
                break
            if word == "--report":
                reports = True
                continue
            if not (parts := _OPTIONS.fullmatch(word)) or (parts["letter"] and not (parts["value"] or words)):
                return None
            options += [f"-{letter}" for letter in parts["switches"]]
            if parts["letter"] in ("c", "m"):
                return cls(reports, tuple(options), f"-{parts['letter']}", parts["value"] or words.pop(0), words)
            if parts["letter"]:
                options += [f"-{parts['letter']}", parts["value"] or words.pop(0)]
        if not words and {"-i", "-V"}.isdisjoint(options):
            return None
        return cls(reports, tuple(options), "", words[0] if words else "", words[1:])

    def run(self) -> None:
        if self.options:
            self._restart()
        acceleration, process = accelerate(), os.getpid()
        if self.reports:  # after the program's threads and its own exit functions, and not in a forked child
            atexit.register(lambda: os.getpid() == process and print(acceleration, file=sys.__stderr__))
        sys.argv = [self.flag or self.target, *self.arguments]
        sys.modules["__main__"] = main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter, __annotations__={})
        try:
            self._execute(vars(main))
        except BaseException:
            _hide_our_frames()  # the interpreter then reports it and ends, in its own way
            raise

    def _restart(self) -> None:
        """An interpreter takes its options only as it starts."""
        source = _RESTART.format(path=[*sys.path[not sys.flags.safe_path :], _HOME], reports=self.reports)
        command = [sys.executable, *self.options, "-c", source, self.flag, self.target, *self.arguments]
        if os.name == "posix":
            os.execv(sys.executable, command)
        sys.exit(subprocess.call(command))

    def _execute(self, namespace: dict[str, object]) -> None:
        path = os.path.join(os.getcwd(), self.target)
        if self.flag == "-m":
            _search_first(os.getcwd())
            runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]
        elif self.flag == "-c" or not self.target:
            _search_first("")
            exec(compile(self.target, "<string>", "exec"), namespace)
        elif self.target == "-":
            _search_first("")
            exec(compile(sys.stdin.buffer.read(), "<stdin>", "exec"), namespace)
        elif pkgutil.get_importer(path):  # a folder or a zip file
            sys.path[: not sys.flags.safe_path] = [path]
            _forget_modules_shadowed_by(path)
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            try:
                source = Path(path).read_bytes()
            except OSError as error:
                print(f"anygemm: can't open file {path!r}: [Errno {error.errno}] {error.strerror}", file=sys.stderr)
                if Path(path).name.startswith("python"):
                    print("anygemm run stands in for python, as in: anygemm run script.py", file=sys.stderr)
                sys.exit(2)
            _search_first(os.path.dirname(os.path.realpath(path)))
            is_compiled = path.endswith(".pyc") or source.startswith(MAGIC_NUMBER)
            loader = (SourcelessFileLoader if is_compiled else SourceFileLoader)("__main__", path)
            namespace.update(__file__=path, __cached__=None, __loader__=loader)
            exec(loader.get_code("__main__") if is_compiled else compile(source, path, "exec"), namespace)  # type: ignore[arg-type]


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder
        _forget_modules_shadowed_by(folder)


def _forget_modules_shadowed_by(folder: str) -> None:
    """We have imported modules that `python` would not have, and the program's own of the same names must win.

    Our code keeps the modules that it holds. Those that are built in or frozen win in any case, and so do those that
    the interpreter imported as it started, which come before `site` in `sys.modules`.
    """
    names = list(sys.modules)
    for name in names[names.index("__main__" if sys.flags.no_site else "site") + 1 :]:
        origin = getattr(getattr(sys.modules.get(name), "__spec__", None), "origin", None)
        if "." in name or name == "anygemm" or origin in (None, "built-in", "frozen"):
            continue
        if (own := PathFinder.find_spec(name, [folder])) and own.origin and not _is_same_file(own.origin, origin):
            for each in [each for each in sys.modules if each.partition(".")[0] == name]:
                del sys.modules[each]


def _is_same_file(first: Any, second: Any) -> bool:
    return os.path.realpath(first) == os.path.realpath(second)


def _hide_our_frames() -> None:
    report = sys.excepthook

    def report_the_rest(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        sys.excepthook = report  # for the interactive session that may follow
        while trace and trace.tb_frame.f_code is not Invocation._execute.__code__:
            trace = trace.tb_next
        trace = trace and trace.tb_next
        report(kind, error.with_traceback(trace), trace)

    sys.excepthook = report_the_rest
