"""The commands and their options."""

import importlib
import io
import sys
import warnings

import typer

from anygemm.cli.terminal import complain

# Each is a module with a function of its own name.
COMMANDS = ("run", "bench", "ladder", "tune", "report", "devices", "explain", "multiply")

app = typer.Typer(
    help="Matrix multiplication with no slow cases: speed up a program, or check, time, tune and explain the kernels.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
for _name in COMMANDS:
    app.command(_name)(getattr(importlib.import_module(f"{__package__}.{_name}"), _name))


def execute(arguments: list[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
        try:
            app(arguments, prog_name="anygemm")
        except (ValueError, OSError, MemoryError) as error:
            complain(f"error: {error}")
            sys.exit(2)
