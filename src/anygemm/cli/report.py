"""`anygemm report` plots result files. The work is done in `profiler/report.py`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from anygemm.cli.terminal import say
from anygemm.profiler.report import write_report


def report(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Results. Later ones are compared with the first.")],
    output: Annotated[
        Path | None, Option(metavar="FILE", help=".html, .png or .svg.  [default: the first file's name, as .html]")
    ] = None,
) -> None:
    """Plot result files, with the losses listed first. Needs the extra anygemm[plot]."""
    output = output or files[0].with_suffix(".html")
    summary = write_report(files, output)
    say(
        f"{len(summary.rows)} rows, {len(summary.losses)} losses, {len(summary.wrong)} wrong. The report is in {output}"
    )
