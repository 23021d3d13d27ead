"""This module assembles the subcommands into one Typer application."""

import io
import sys
import warnings
from typing import Annotated

import typer

from anygemm import __version__
from anygemm.cli.bench import bench
from anygemm.cli.check import check
from anygemm.cli.devices import devices
from anygemm.cli.explain import explain
from anygemm.cli.export import export
from anygemm.cli.ladder import ladder
from anygemm.cli.multiply import multiply
from anygemm.cli.report import report
from anygemm.cli.run import run
from anygemm.cli.status_line import show_compiling
from anygemm.cli.terminal import complain
from anygemm.cli.tune import tune
from anygemm.runtimes import compile_notice

app = typer.Typer(
    help="Matrix multiplication with no slow cases: speed up a program, or check, time, tune and explain the kernels.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (run, bench, check, ladder, tune, report, devices, explain, export, multiply):
    app.command()(_command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"anygemm {__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declares the options that come before a subcommand."""


def execute(arguments: list[str]) -> None:
    """Runs a subcommand. Warnings and bad input are reported in one line each, with no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), compile_notice.listening(show_compiling):
        warnings.showwarning = lambda message, *_, **__: complain(f"warning: {message}")
        try:
            app(arguments, prog_name="anygemm")
        except (ValueError, OSError, MemoryError) as error:
            complain(f"error: {error}")
            sys.exit(2)
