"""This module implements `anygemm run`. It calls `accelerate`, then runs a program just as `python` would have."""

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

from anygemm.cli.status_line import show_compiling
from anygemm.runtimes import compile_notice
from anygemm.takeover.switch import accelerate

# Matches one argument of interpreter options, such as -uW: switches, then perhaps one letter that takes a value.
_OPTIONS = re.compile(r"-(?P<switches>[bBdEiIOPqRsSuvV]*)(?:(?P<letter>[cmWX])(?P<value>.*))?", re.DOTALL)

_HOME = str(Path(__file__).parents[2])  # the folder that holds this package

# The code that a restarted interpreter runs. It imports anygemm with the first interpreter's `sys.path`, and has
# `accelerate` import what it needs, because options such as -I or -S could otherwise hide those packages.
_RESTART = """import sys
path, sys.path = sys.path, {path!a}
from anygemm.cli.program import Invocation, accelerate
accelerate().stop()
sys.path = path
Invocation({reports}, (), *sys.argv[1:3], sys.argv[3:]).run()"""


class Invocation(NamedTuple):
    """The parsed arguments of `anygemm run`."""

    reports: bool  # whether --report was given
    options: tuple[str, ...]  # the interpreter's options, such as -u
    flag: str  # "-m", "-c" or ""
    target: str  # the script, module or code; an empty target with no flag means an interactive session
    arguments: list[str]  # the program's own arguments

    @classmethod
    def of(cls, words: list[str]) -> "Invocation | None":
        """Parses the arguments after `run`, or returns None if they are malformed or name no program.

        Everything after the program's name is passed to the program. With -i or -V, no program is needed.
        """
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
        compile_notice.listeners.append(show_compiling)
        acceleration, process = accelerate(), os.getpid()
        # An exit function runs after the program's threads and its own exit functions. A forked child prints nothing.
        if self.reports:
            atexit.register(lambda: os.getpid() == process and print(acceleration, file=sys.__stderr__))
        sys.argv = [self.flag or self.target, *self.arguments]
        sys.modules["__main__"] = main = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter, __annotations__={})
        try:
            self._execute(vars(main))
        except BaseException:
            _hide_our_frames()  # the interpreter then prints the exception and exits as it normally would
            raise

    def _restart(self) -> None:
        """Runs the program in a new interpreter, because Python accepts options such as -u only at start-up."""
        source = _RESTART.format(path=[*sys.path[not sys.flags.safe_path :], _HOME], reports=self.reports)
        command = [sys.executable, *self.options, "-c", source, self.flag, self.target, *self.arguments]
        if os.name == "posix":
            os.execv(sys.executable, command)
        sys.exit(subprocess.call(command))

    def _execute(self, namespace: dict[str, object]) -> None:
        is_windows = os.name == "nt"  # where Python normalises a script's path, and does so even for "-"
        path = os.path.abspath(self.target) if is_windows else os.path.join(os.getcwd(), self.target)
        if self.flag == "-m":
            _search_first(os.getcwd())
            runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]
        elif self.flag == "-c" or not self.target:
            _search_first("")
            exec(compile(self.target, "<string>", "exec"), namespace)
        elif self.target == "-":
            _search_first(os.getcwd() if is_windows else "")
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
    """Makes `folder` the first entry of `sys.path`, as `python` does unless it is in safe-path mode."""
    if not sys.flags.safe_path:
        sys.path[0] = folder
        _forget_modules_shadowed_by(folder)


def _forget_modules_shadowed_by(folder: str) -> None:
    """Removes from `sys.modules` each module that has a namesake in `folder`, so that the program imports its own.

    anygemm has imported modules that plain `python` would not have, and they must not hide the program's files.
    anygemm's code keeps working, through the references that it already holds. Built-in and frozen modules are left
    alone, because they take precedence under `python` too. So are the modules that the interpreter imported at
    start-up, which come before `site` in `sys.modules`.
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
    """Makes the next uncaught exception's traceback start at the program's first frame, without anygemm's frames."""
    report = sys.excepthook

    def report_the_rest(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        sys.excepthook = report  # restore the hook, as an interactive session may follow
        while trace and trace.tb_frame.f_code is not Invocation._execute.__code__:
            trace = trace.tb_next
        trace = trace and trace.tb_next
        report(kind, error.with_traceback(trace), trace)

    sys.excepthook = report_the_rest
