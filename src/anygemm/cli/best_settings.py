"""`BestSettings` names the fastest values of --define for each of a user's kernels."""

from collections import defaultdict
from collections.abc import Sequence

from anygemm.cli.terminal import say_wrapped
from anygemm.profiler.figures import figure
from anygemm.profiler.results import Row, geometric_mean


class BestSettings:
    def __init__(self) -> None:
        # For each file and each of its settings, the GFLOP/s on each case that it got right.
        self._speeds = defaultdict[str, dict[str, list[float]]](dict)

    def add(self, rows: Sequence[Row]) -> None:
        for row in (row for row in rows if row.setting):
            speeds = self._speeds[row.operation.removesuffix(f" {row.setting}")].setdefault(row.setting, [])
            speeds += [row.case.flops / row.timing.seconds / 1e9] if row.timing else []

    def print(self) -> None:
        """Prints the fastest of the settings that were right on the most cases."""
        for file, settings in self._speeds.items():
            means = {name: (len(speeds), geometric_mean(speeds)) for name, speeds in settings.items() if speeds}
            if means and len(settings) > 1:
                count, speed = means[best := max(means, key=means.__getitem__)]
                mean = f", as a geometric mean of {count}" * (count > 1)
                say_wrapped((f"The best setting of {file} is {best}, at {figure(speed)} GFLOP/s{mean}", "bold"))
