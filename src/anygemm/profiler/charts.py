"""This module draws a report's charts with Matplotlib. Each chart draws on the axes that it is given."""

import functools
import io
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from anygemm.profiler.figures import figure, times
from anygemm.profiler.summary import Measurement, Series, Summary
from anygemm.support import storage

_WIN, _LOSS, _USERS, _PEER = "#2a6fb0", "#d1602f", "#2e9469", "#7a7f87"
_COLOURS = (_WIN, _LOSS, _USERS, "#8b5fb8", "#c29a12", "#3aa6b9", "#c2568f", "#7c6148")
_WIDTH, _HEIGHT = 7.2, 4.2  # inches
# Beyond these limits, ratios are drawn as points rather than bars, a legend is cut short, and points are rasterised.
_MOST_BARS, _MOST_NAMES, _MOST_VECTOR_POINTS = 32, 10, 3000

_STYLE: Any = {
    "text.parse_math": False,  # names come from users' files, so a $ must not start a formula
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
    "legend.fontsize": 8,
}


class Chart(NamedTuple):
    title: str
    draw: Callable[[Axes], None]
    height: float = _HEIGHT


def charts_of(summary: Summary) -> list[Chart]:
    """Returns the charts that the results have data for. One for each of the summary's ladders comes first."""
    charts, series = [], summary.series
    for rungs in summary.ladders:
        title = f"The ladder: {rungs[0].problem} on {rungs[0]['Device']}"
        charts.append(Chart(title, functools.partial(_ladder, rungs), _bars_height(len(rungs) + 1)))
    if count := sum(len(each.ratios) for each in series):
        draw, height = (_ratio_bars, _bars_height(count)) if count <= _MOST_BARS else (_ratio_points, _HEIGHT)
        charts.append(Chart("Ratio to the best peer", functools.partial(draw, series), height))
    if series:
        charts.append(Chart("Speed against size", functools.partial(_speed, series)))
    roofed = [row for row in summary.rows if row["Runtime"] and row["PeakGFLOPs"] and row["PeakGB/s"]]
    # A symmetric product is credited with operations that it may skip, so it has no place under a roof.
    roofed = [row for row in roofed if not row["B"].endswith(":A.T")]
    if roofed:
        charts.append(Chart("Roofline, from measured peak and bandwidth", functools.partial(_roofline, roofed)))
    return charts


def inline_svg(chart: Chart) -> str:
    """Returns the chart as an <svg> element, without its title."""
    text = io.StringIO()
    with matplotlib.rc_context(_STYLE):
        picture = Figure((_WIDTH, chart.height), layout="constrained")
        chart.draw(picture.subplots())
        picture.savefig(text, format="svg", dpi=150, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def save_picture(charts: Sequence[Chart], heading: str, path: Path) -> None:
    """Saves all the charts as one picture, two to a row."""
    rows = [charts[start : start + 2] for start in range(0, len(charts), 2)]
    heights = [max(chart.height for chart in row) for row in rows]
    with matplotlib.rc_context(_STYLE):
        picture = Figure((_WIDTH * len(rows[0]), sum(heights) + 0.4), layout="constrained")
        picture.suptitle(_short(heading, 120), fontsize=12, fontweight="bold")
        panels = picture.subfigures(len(rows), len(rows[0]), squeeze=False, height_ratios=heights)
        for chart, panel in zip(charts, panels.flat, strict=False):
            axes = panel.subplots()
            axes.set_title(_short(chart.title, 70))
            chart.draw(axes)
        with storage.blaming(path), storage.replacing(path) as file:
            picture.savefig(file, format=path.suffix[1:].lower(), dpi=110)


def _bars_height(count: int) -> float:
    return 1.2 + 0.22 * count


def _short(text: str, width: int = 56) -> str:
    text = "".join(each if each.isprintable() else " " for each in text)
    return text if len(text) <= width else f"{text[: width - 3]}..."


def _plain_ticks(axis: Axis, suffix: str = "") -> None:
    """Labels a logarithmic axis with plain numbers, as many as its range has room for."""
    low, high = axis.get_view_interval()
    steps = (1,) if high > 300 * low else (1, 2, 5) if high > 6 * low else (1, 1.2, 1.5, 2, 3, 4, 6, 8)
    axis.set_major_locator(LogLocator(subs=steps))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}{suffix}"))
    axis.set_minor_formatter(NullFormatter())


def _legend(axes: Axes, entries: Sequence[tuple[Any, str]]) -> None:
    handles, names = zip(*entries[:_MOST_NAMES], strict=True)
    title = f"{_MOST_NAMES} of {len(entries)}" if len(entries) > _MOST_NAMES else None
    axes.legend(
        handles, list(map(_short, names)), title=title, loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=3
    )


def _size(row: Measurement) -> float:
    """Returns the side of the square product that has as many operations as this row's problem."""
    return (row["Flops"] / 2) ** (1 / 3)


def _points(axes: Axes, x: Sequence[float], y: Sequence[float], colour: str, **style: Any) -> Any:
    settings = {"marker": "o", "markersize": 4.5 if len(x) < 100 else 3, "linestyle": "none"} | style
    settings["zorder"] = 2 + 1 / (2 + len(axes.lines))  # the first series stays on top
    return axes.loglog(x, y, color=colour, rasterized=len(x) > _MOST_VECTOR_POINTS, **settings)[0]


def _ratio_bars(series: Sequence[Series], axes: Axes) -> None:
    named = [
        (row["Ratio"], row.problem + f", {each.name}" * (len(series) > 1))
        for each in series
        for row in each.rows
        if row["Ratio"]
    ]
    ratios, names = zip(*sorted(named), strict=True)
    colours = [_LOSS if ratio < 1 else _WIN for ratio in ratios]
    axes.barh(range(len(ratios)), [ratio - 1 for ratio in ratios], 0.7, left=1, color=colours)
    for position, ratio in enumerate(ratios):
        axes.annotate(times(ratio), (max(ratio, 1), position), (4, 0), textcoords="offset points", va="center")
    axes.set_yticks(range(len(names)), list(map(_short, names)))
    axes.set(xscale="log", xlabel="our speed over the best peer's", ylim=(len(ratios) - 0.4, -0.6))
    axes.set_xlim(min(*ratios, 1) / 1.15, max(*ratios, 1) ** 1.15 * 1.2)
    axes.axvline(1, color=_PEER)
    axes.grid(False, axis="y")
    _plain_ticks(axes.xaxis, "x")


def _ratio_points(series: Sequence[Series], axes: Axes) -> None:
    entries = []
    for each, colour in zip((each for each in series if each.ratios), itertools.cycle(_COLOURS)):
        sizes = [_size(row) for row in each.rows if row["Ratio"]]
        headline = "too noisy for a mean" if each.is_too_noisy else f"mean {each.mean_ratio:.2f}x"
        entries.append((_points(axes, sizes, each.ratios, colour), f"{each.name}: {headline}"))
    axes.axhline(1, color=_PEER)
    axes.set(xlabel="size (side of a cube of equal work)", ylabel="our speed over the best peer's")
    _plain_ticks(axes.xaxis)
    _plain_ticks(axes.yaxis, "x")
    _legend(axes, entries)


def _speed(series: Sequence[Series], axes: Axes) -> None:
    groups = defaultdict[str, list[Measurement]](list)
    for each in series:
        for row in sorted(each.rows, key=_size):
            groups[f"{each.name}, {row.type}"].append(row)
    entries, peer = [], None
    for (name, rows), colour in zip(groups.items(), itertools.cycle(_COLOURS)):
        # Points are joined by a line only if they form a sweep, in which the sizes grow and nothing else changes.
        is_sweep = all(_grows(*pair) for pair in itertools.pairwise(rows))
        if raced := [row for row in rows if row["Ratio"]]:
            speeds = [row["GFLOPs"] / row["Ratio"] for row in raced]
            _points(axes, list(map(_size, raced)), speeds, colour, fillstyle="none", linestyle=":" * is_sweep)
            peer = _points(axes, [], [], _PEER, fillstyle="none")
        speeds = [row["GFLOPs"] for row in rows]
        entries.append((_points(axes, list(map(_size, rows)), speeds, colour, linestyle="-" * is_sweep), name))
    axes.set(xlabel="size (side of a cube of equal work)", ylabel="GFLOP/s")
    _plain_ticks(axes.xaxis)
    _plain_ticks(axes.yaxis)
    _legend(axes, [(peer, "best peer")] * bool(peer) + entries)


def _grows(first: Measurement, second: Measurement) -> bool:
    is_alike = all(first[column] == second[column] for column in ("A", "B", "C", "batch_count", "beta", "Epilogue"))
    return is_alike and first["Flops"] < second["Flops"] and all(first[size] <= second[size] for size in "mnk")


def _ladder(rungs: Sequence[Measurement], axes: Axes) -> None:
    bars = [
        (
            row["Operation"].partition(".")[2] if row.is_rung else row["Operation"],
            row["GFLOPs"],
            _USERS if row.is_users else _WIN,
        )
        for row in rungs
    ]
    if (top := rungs[-1])["Ratio"]:
        bars.append((top.peer or "peer", top["GFLOPs"] / top["Ratio"], _PEER))
    names, speeds, colours = zip(*bars, strict=True)
    drawn = axes.barh(range(len(bars)), speeds, 0.7, color=colours)
    axes.bar_label(drawn, list(map(figure, speeds)), padding=4)
    axes.set_yticks(range(len(bars)), list(map(_short, names)))
    axes.set(xlabel="GFLOP/s", xlim=(0, max(speeds) * 1.12), ylim=(len(bars) - 0.4, -0.6))
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.grid(False, axis="y")


def _roofline(rows: Sequence[Measurement], axes: Axes) -> None:
    groups = defaultdict[tuple[str, str], list[Measurement]](list)
    for row in rows:
        groups[row["Device"], row.type].append(row)
    intensities = [row["Flops"] / row["Bytes"] for row in rows]
    ridges = [row["PeakGFLOPs"] / row["PeakGB/s"] for row in rows]
    left, right = min(*intensities, *ridges) / 2, max(*intensities, *ridges) * 2
    points = defaultdict[tuple[str, bool], list[Measurement]](list)
    entries, is_one_device = [], len({device for device, _ in groups}) == 1
    for ((device, name), group), colour in zip(groups.items(), itertools.cycle(_COLOURS)):
        peak = max(row[column] for row in group for column in ("PeakGFLOPs", "GFLOPs"))
        bandwidth = max(row["PeakGB/s"] for row in group)
        roof = axes.loglog([left, peak / bandwidth, right], [left * bandwidth, peak, peak], color=colour, linewidth=1)
        entries.append((roof[0], f"{device} " * (not is_one_device) + f"{name}: peak {figure(peak)}"))
        for row in group:  # operands that stay in a cache arrive faster than memory's bandwidth
            points[colour, row["Flops"] / row["Bytes"] * bandwidth < row["GFLOPs"]].append(row)
    for (colour, is_cached), group in points.items():
        x, y = [row["Flops"] / row["Bytes"] for row in group], [row["GFLOPs"] for row in group]
        _points(axes, x, y, colour, fillstyle="none" if is_cached else "full")
    if any(is_cached for _, is_cached in points):
        entries.insert(0, (_points(axes, [], [], _PEER, fillstyle="none"), "read from a cache, above the slope"))
    axes.set(xlabel="operations for each byte", ylabel="GFLOP/s", xlim=(left, right))
    _plain_ticks(axes.xaxis)
    _plain_ticks(axes.yaxis)
    _legend(axes, entries)
