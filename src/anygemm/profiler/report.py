"""This module turns result files into a report: one self-contained HTML page, or one picture."""

import secrets
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

import jinja2

from anygemm.profiler.figures import duration, figure, times
from anygemm.profiler.summary import Summary
from anygemm.support import storage
from anygemm.support.errors import UnavailableError
from anygemm.support.extras import how_to_install

MOST_TABLE_ROWS = 2000


def write_report(paths: Sequence[Path], output: Path) -> Summary:
    suffix = output.suffix.lower()
    if suffix not in (".html", ".png", ".svg"):
        raise ValueError(f"the report {str(output)!r} must end in .html, .png or .svg")
    try:
        from anygemm.profiler import charts
    except ModuleNotFoundError as error:
        raise UnavailableError(f"a report needs the module {error.name!r}; {how_to_install('plot')}") from None
    summary = Summary(paths)
    drawn = charts.charts_of(summary)
    if suffix == ".html":
        pictures = [(chart.title, charts.inline_svg(chart)) for chart in drawn]
        storage.replace(output, _page(summary, pictures).encode(errors="replace"))
    elif drawn:
        charts.save_picture(drawn, f"anygemm on {'; '.join(summary.devices)}", output)
    else:
        raise ValueError("no row was timed, so there is nothing to draw; an .html report lists the reasons")
    return summary


def _page(summary: Summary, pictures: Sequence[tuple[str, str]]) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"duration": duration, "figure": figure, "times": times}
    template = environment.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    return template.render(summary=summary, pictures=pictures, most=MOST_TABLE_ROWS, nonce=secrets.token_hex())
