"""`anygemm ladder` times a device's teaching kernels, the rungs of its ladder, on one problem."""

from typing import Annotated

import typer
from typer import Option

from anygemm.cli import options
from anygemm.cli.best_settings import BestSettings
from anygemm.cli.recording import Recorder
from anygemm.cli.table import SPEED_HEADING, speed
from anygemm.cli.terminal import say, say_wrapped
from anygemm.generators.registry import rungs_of
from anygemm.profiler import sweep
from anygemm.profiler.figures import times
from anygemm.profiler.peers.routes import title_of
from anygemm.profiler.results import Row, placed

_WIDEST_NAME = 28  # a longer name gets a line of its own


def ladder(
    device: options.KernelsDevice = None,
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    batch: options.Batch = None,
    a: options.A = None,
    b: options.B = None,
    c: options.C = None,
    alpha: options.Alpha = None,
    beta: options.Beta = None,
    kernels: Annotated[
        str | None, Option(metavar="FILE,...", help="Kernels of your own to place among the rungs.")
    ] = None,
    block: options.Block = None,
    grid: options.Grid = None,
    define: options.Defines = None,
    peers: options.Peers = None,
    threads: options.Threads = None,
    duration: options.Duration = None,
    output: options.Output = None,
    append: options.Append = False,
    tags: options.Tags = None,
) -> None:
    """Time a series of kernels, from naive to fast.

    A size that is not given is 4096 on CUDA, and 512 elsewhere.
    """
    typed = dict(locals())
    options.limit_threads(threads)
    bench = options.bench_of(options.device_of(typed), peers, schedule=options.schedule_of(duration))
    target = bench.runtime.device
    case = options.single_case(typed, 4096 if target.kind == "cuda" else 512)
    rungs = rungs_of(target)
    if not rungs:
        raise ValueError(f"{target} has no ladder")
    ideas = {rung.name: rung.idea for rung in rungs}
    selections = options.selections_of(typed, target, [*ideas, *(sweep.items(kernels) if kernels else ())])
    with Recorder(bench, output, append, tags, [], roofline=True) as recorder:
        say_wrapped(f"{case} on {target}, {target.name}")
        (rows,) = bench.run_jobs([(case, selections)])
        recorder.record(rows)
        steps, guests = rows[: len(rungs)], rows[len(rungs) : len(selections)]
        width = max(min(len(selection.name), _WIDEST_NAME) for selection in selections)
        say((f"{'rung':<{width}} {SPEED_HEADING} {'gain':>6} {'of peer':>7}  idea", "bold"))
        below: Row | None = None
        for row in placed(steps, guests, lambda row: row.timing.seconds if row.timing else None):
            gain = times(below.timing.seconds / row.timing.seconds) if below and below.timing and row.timing else ""
            share = f"{row.ratio:.1%}" if row.ratio else ""
            if len(name := row.operation) > width:
                say(name)
            figures = f"{name * (len(name) <= width):<{width}} {speed(row)} {gain:>6} {share:>7}  "
            if name in ideas:
                say_wrapped(figures, (ideas[name] if row.timing else row.status, "dim"))
                below = row if row.timing else below
            else:
                say_wrapped((figures, "bold"), (_standing(row, steps) if row.timing else row.status, "bold"))
        for row in rows[len(selections) :]:
            remarks = [title_of(row.provider, row.kernel), row.plain_call] if row.timing else []
            remark = "; ".join(str(each) for each in (*remarks, row.status) if each)
            say_wrapped(f"{row.provider:<{width}} {speed(row)} {'':14}  ", (remark, "dim"))
        settings = BestSettings()
        settings.add(guests)
        settings.print()
    if any(row.is_wrong for row in rows):
        raise typer.Exit(1)


def _standing(guest: Row, rungs: list[Row]) -> str:
    slower = sum(bool(rung.timing and guest.timing and rung.timing > guest.timing) for rung in rungs)
    return f"faster than {slower} of the {len(rungs)} rungs"
