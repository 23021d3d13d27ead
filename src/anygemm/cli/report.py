"""`anygemm report` plots result files. The work is done in `profiler/report.py`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from anygemm.cli.terminal import say
from anygemm.profiler.report import write_report


def report(
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="Result files. Later ones are compared with the first.")
    ],
    output: Annotated[
        Path | None, Option(metavar="FILE", help=".html, .png or .svg.  [default: the first file's name, as .html]")
    ] = None,
) -> None:
    """Turn result files into a web page or a picture.

    This needs Matplotlib, which is the extra [plot].
    """
    output = output or files[0].with_suffix(".html")
    summary = write_report(files, output)
    losses = f", {len(summary.losses)} slower than a peer" * (not summary.has_only_ladders)
    say(f"{len(summary.rows)} rows, {len(summary.wrong)} wrong{losses}. The report is in {output}")
