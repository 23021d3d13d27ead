"""`anygemm ladder` times a device's teaching kernels, the rungs of its ladder, on one problem."""

import typer

from anygemm.cli import options
from anygemm.cli.recording import Recorder
from anygemm.cli.table import SPEED_HEADING, speed
from anygemm.cli.terminal import say, say_wrapped
from anygemm.generators.registry import families
from anygemm.profiler.figures import times
from anygemm.profiler.peers.routes import title_of
from anygemm.profiler.results import Row


def ladder(
    device: options.DeviceName = "cpu",
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    batch: options.Batch = None,
    a: options.A = None,
    b: options.B = None,
    c: options.C = None,
    alpha: options.Alpha = None,
    beta: options.Beta = None,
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
    bench = options.bench_of(device, peers, schedule=options.schedule_of(duration))
    target = bench.runtime.device
    case = options.single_case(typed, 4096 if target.kind == "cuda" else 512)
    rungs = sorted((each for each in families(target) if each.rung is not None), key=lambda each: each.rung or 0)
    if not rungs:
        raise ValueError(f"{target} has no ladder")
    with Recorder(bench, output, append, tags, [], roofline=True) as recorder:
        say_wrapped(f"{case} on {target}, {target.name}")
        (rows,) = bench.run([case], [rung.name for rung in rungs])
        recorder.record(rows)
        width = max(len(rung.name) for rung in rungs)
        say((f"{'rung':<{width}} {SPEED_HEADING} {'gain':>6} {'of peer':>7}  idea", "bold"))
        below: Row | None = None
        for rung, row in zip(rungs, rows, strict=False):
            gain = times(below.timing.seconds / row.timing.seconds) if below and below.timing and row.timing else ""
            share = f"{row.ratio:.1%}" if row.ratio else ""
            figures = f"{rung.name:<{width}} {speed(row)} {gain:>6} {share:>7}  "
            say_wrapped(figures, (rung.idea if row.timing else row.status, "dim"))
            below = row if row.timing else below
        for row in rows[len(rungs) :]:
            remarks = [title_of(row.provider, row.kernel), row.plain_call] if row.timing else []
            remark = "; ".join(str(each) for each in (*remarks, row.status) if each)
            say_wrapped(f"{row.provider:<{width}} {speed(row)} {'':14}  ", (remark, "dim"))
    if any(row.is_wrong for row in rows):
        raise typer.Exit(1)
