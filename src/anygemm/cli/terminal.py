"""This module writes to the terminal. Text is never read as markup, and control characters are printed as escapes."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def say(*parts: str | tuple[str, str]) -> None:
    """Prints one line. A part is text or a (text, Rich style) pair. Styles show only on a terminal."""
    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    line = Text.assemble(*((printable(text), style) for text, style in styled))
    line.rstrip()
    Console(soft_wrap=True).print(line)


def complain(message: str) -> None:
    print(f"anygemm: {printable(message)}", file=sys.stderr)


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """Shows a progress bar, if standard error is a terminal, and yields a context manager `step`.

    Print each step's lines inside `with step():`, which hides the bar and then advances it. The bar is redrawn only
    between steps, because a thread that refreshed it would disturb the timings.
    """
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    settings = {"auto_refresh": False, "transient": True, "redirect_stdout": False, "disable": not console.is_terminal}
    with Progress(*columns, console=console, **settings) as bar:  # type: ignore[arg-type]
        task = bar.add_task("", total=total)
        bar.refresh()

        @contextlib.contextmanager
        def step() -> Iterator[None]:
            bar.update(task, visible=False, refresh=True)
            yield
            bar.update(task, visible=True, advance=1, refresh=True)

        yield step
