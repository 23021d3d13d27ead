"""Runs a program inside `accelerate`, as `python` would have run it."""

import atexit
import builtins
import os
import pkgutil
import runpy
import sys
from importlib.machinery import BuiltinImporter, SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType
from typing import NamedTuple

from anygemm.accelerating.switch import accelerate


class Invocation(NamedTuple):
    reports: bool
    flag: str  # "-m", "-c" or ""
    target: str
    arguments: list[str]

    @classmethod
    def of(cls, words: list[str]) -> "Invocation | None":
        """None unless they name a program. Whatever follows its name is its own."""
        reports = words[:1] == ["--report"]
        match words[reports:]:
            case ["-m" | "-c" as flag, target, *arguments]:
                return cls(reports, flag, target, arguments)
            case [joined, *arguments] if joined[:2] in ("-m", "-c") and joined[2:]:
                return cls(reports, joined[:2], joined[2:], arguments)
            case ["--", target, *arguments]:
                return cls(reports, "", target, arguments)
            case [target, *arguments] if target == "-" or not target.startswith("-"):
                return cls(reports, "", target, arguments)
        return None

    def run(self) -> None:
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

    def _execute(self, namespace: dict[str, object]) -> None:
        path = os.path.join(os.getcwd(), self.target)
        if self.flag == "-m":
            _search_first(os.getcwd())
            runpy._run_module_as_main(self.target)  # type: ignore[attr-defined]
        elif self.flag == "-c":
            _search_first("")
            exec(compile(self.target, "<string>", "exec"), namespace)
        elif self.target == "-":
            _search_first("")
            exec(compile(sys.stdin.buffer.read(), "<stdin>", "exec"), namespace)
        elif pkgutil.get_importer(path):  # a folder or a zip file
            sys.path[: not sys.flags.safe_path] = [path]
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
            namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            exec(compile(source, path, "exec"), namespace)


def _search_first(folder: str) -> None:
    if not sys.flags.safe_path:
        sys.path[0] = folder


def _hide_our_frames() -> None:
    report = sys.excepthook

    def report_the_rest(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        while trace and trace.tb_frame.f_code is not Invocation._execute.__code__:
            trace = trace.tb_next
        trace = trace and trace.tb_next
        report(kind, error.with_traceback(trace), trace)

    sys.excepthook = report_the_rest
