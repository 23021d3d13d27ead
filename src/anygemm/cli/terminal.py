"""This module writes to the terminal. Text is never read as markup, and control characters are printed as escapes."""

import contextlib
import sys
import textwrap
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID
from rich.text import Text

from anygemm.cli.status_line import COMPILING
from anygemm.runtimes import compile_notice

WIDTH = 100  # the columns that tables and summaries keep to


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def say(*parts: str | tuple[str, str]) -> None:
    """Prints one line. A part is text or a (text, Rich style) pair. Styles show only on a terminal."""
    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    line = Text.assemble(*((printable(text), style) for text, style in styled))
    line.rstrip()
    Console(soft_wrap=True).print(line)


def say_wrapped(*parts: str | tuple[str, str]) -> None:
    """Prints as `say` does, but wraps the last part at `WIDTH`, onto lines that are indented to where it starts."""
    *cells, (text, style) = ((part, "") if isinstance(part, str) else part for part in parts)
    indent = sum(len(printable(cell)) for cell, _ in cells)
    first, *others = textwrap.wrap(printable(text), WIDTH - indent, break_on_hyphens=False) or [""]
    say(*cells, (first, style))
    for line in others:
        say(" " * indent, (line, style))


def complain(message: str) -> None:
    print(f"anygemm: {printable(message)}", file=sys.stderr)


@contextlib.contextmanager
def progress_bar(activity: str, total: int | None, counts_steps: bool = False) -> Iterator[tuple[Progress, TaskID]]:
    """Shows a bar with one task, if standard error is a terminal. Its label changes while a kernel is compiled.

    A bar that counts steps is redrawn only on request, because a thread that refreshed it would disturb the timings.
    """
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), *[MofNCompleteColumn()] * counts_steps)
    settings = {"transient": True, "redirect_stdout": False, "disable": not console.is_terminal}
    with Progress(*columns, console=console, auto_refresh=not counts_steps, **settings) as bar:  # type: ignore[arg-type]
        task = bar.add_task(activity, total=total)
        bar.refresh()

        def relabel(is_compiling: bool) -> None:
            bar.update(task, description=COMPILING if is_compiling else activity, refresh=True)

        with compile_notice.listening(relabel):
            yield bar, task


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """Shows a bar that counts measurements, and yields a context manager `step`.

    Print each step's lines inside `with step():`, which hides the bar and then advances it.
    """
    with progress_bar("measuring", total, counts_steps=True) as (bar, task):

        @contextlib.contextmanager
        def step() -> Iterator[None]:
            bar.update(task, visible=False, refresh=True)
            yield
            bar.update(task, visible=True, advance=1, refresh=True)

        yield step
