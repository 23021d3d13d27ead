"""`anygemm tune` searches for kernels that beat the default. The search itself is in `profiler/search.py`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from anygemm.cli import options
from anygemm.cli.terminal import progress, say, say_wrapped
from anygemm.generators.names import parse_name
from anygemm.planning import tuning
from anygemm.profiler.figures import duration as format_duration
from anygemm.profiler.measure import Bench
from anygemm.profiler.search import Outcome, Tuner
from anygemm.profiler.sweep import items


def tune(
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
    bias: options.Bias = False,
    symmetric: options.Symmetric = False,
    activation: options.Activations = None,
    precision: options.Precisions = None,
    shapes: options.Shapes = None,
    suite: options.SuiteName = None,
    kernels: Annotated[str | None, Option(metavar="GLOB,...", help="Search these kernels only.")] = None,
    budget: Annotated[float, Option(metavar="SECONDS", help="The time for the whole search.")] = 60,
    show_kernels: options.ShowKernels = False,
    threads: options.Threads = None,
    duration: options.Duration = None,
    output: Annotated[Path | None, Option(metavar="FILE", help="Add the winners here, not to your tuning.")] = None,
    export: Annotated[Path | None, Option(metavar="FILE", help="Add your tuning to a file, and do no search.")] = None,
    source: Annotated[
        Path | None, Option("--import", metavar="FILE", help="Add a file to your tuning, and do no search.")
    ] = None,
) -> None:
    """Search for kernels that beat the default choice.

    The winners are saved, and later processes use them.
    """
    typed = dict(locals())
    has_problem = any(value is not None for value in (m, n, k, shapes, suite))
    if bool(export) + bool(source) + has_problem != 1:
        raise ValueError("give one of these: problems to tune (--m, --n, --k, --shapes or --suite), --export, --import")
    if export or source:
        return _copy(source or tuning.user_path(), export or tuning.user_path())
    if not 0 < budget < float("inf"):
        raise ValueError(f"--budget: {budget} is not a positive number of seconds")
    options.limit_threads(threads)
    bench = Bench.on(device, [], schedule=options.schedule_of(duration))
    cases = options.sweep_of(typed, options.suite_of(bench.runtime.device, suite, shapes))
    if any("einsum" in shape for shape in cases.shapes):
        raise ValueError("einsums are not tuned; tune the products that `anygemm explain` shows for them")
    total, path, saved = cases.count(), output or tuning.user_path(), 0
    tuner = Tuner(bench, path, budget, total, items(kernels) if kernels else [])
    with progress(total) as step:
        for done, case in enumerate(cases):
            if tuner.is_out_of_time:
                with step():
                    say(f"The budget ran out with {total - done} of {total} problems left")
                break
            outcome = tuner.tune(case)
            saved += outcome.winner is not None
            with step():
                say_wrapped(str(case))
                say_wrapped("    ", _describe(outcome))
                if show_kernels and (chosen := outcome.winner or outcome.default):
                    say("    ", (chosen.kernel, "dim"))
    say(f"{saved} saved in {path}")


def _describe(outcome: Outcome) -> tuple[str, str]:
    """Returns the line to print for one problem's outcome, and its style."""
    default, winner = outcome.default, outcome.winner
    if not (default and default.timing):
        return outcome.remark, "dim"
    before = format_duration(default.timing.seconds)
    if not (winner and winner.timing):
        return f"{before}, kept {parse_name(default.kernel).pattern} ({outcome.remark})", "dim"
    after, gain = format_duration(winner.timing.seconds), default.timing.seconds / winner.timing.seconds
    return f"{before} -> {after}, {gain:.2f}x with {parse_name(winner.kernel).pattern} ({outcome.remark})", "green"


def _copy(source: Path, target: Path) -> None:
    if not source.exists():
        raise ValueError(f"there is no tuning file {source}")
    entries = tuning.read(source)
    tuning.append(target, entries)
    say(f"{len(entries)} entries of {source} added to {target}")
