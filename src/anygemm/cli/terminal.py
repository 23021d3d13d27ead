"""Writing to the terminal. Text goes out as it is: no markup is read in it, and control characters are spelt out."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.text import Text


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def say(*parts: str | tuple[str, str]) -> None:
    """Prints one line. A part may come with a style, which only a terminal shows."""
    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    line = Text.assemble(*((printable(text), style) for text, style in styled))
    line.rstrip()
    Console(soft_wrap=True).print(line)


def complain(message: str) -> None:
    print(f"anygemm: {printable(message)}", file=sys.stderr)


@contextlib.contextmanager
def progress(total: int) -> Iterator[Callable[[], contextlib.AbstractContextManager[None]]]:
    """A bar on a terminal. Print each step's lines inside the context that this gives.

    The bar is redrawn between steps only, as a thread that refreshed it would disturb the timings.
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
