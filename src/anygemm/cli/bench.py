"""`anygemm bench` checks and times a sweep of cases. The measuring itself is in `profiler/measure.py`."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from anygemm.cli import options
from anygemm.cli.recording import Recorder, Threshold
from anygemm.cli.table import LEGEND, Table
from anygemm.cli.terminal import progress, say, say_wrapped
from anygemm.generators.family import Device
from anygemm.generators.registry import families
from anygemm.profiler import sweep
from anygemm.profiler.data import Distribution
from anygemm.profiler.measure import Bench, Job
from anygemm.profiler.random_cases import random_shapes
from anygemm.profiler.selection import DEFAULT, Selection
from anygemm.profiler.suites import Suite

_KERNELS_HELP = "Kernels to time: files of your own, names, globs, or best:GLOB for anygemm's choice among those."
# The options that describe cases. None may be combined with --random, which draws its own cases.
_CASE_OPTIONS = (*"mnkABC", "batch", "alpha", "beta", "bias", "symmetric", "activation", "precision")
_CASE_OPTIONS += ("einsum", "sizes", "shapes", "suite")
_TRUTH = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}


def bench(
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
    bias: options.Bias = False,
    symmetric: options.Symmetric = False,
    activation: options.Activations = None,
    precision: options.Precisions = None,
    einsum: options.EinsumSpec = None,
    sizes: options.Sizes = None,
    shapes: options.Shapes = None,
    suite: options.SuiteName = None,
    random: Annotated[
        int | None, Option(metavar="N", min=1, max=sweep.MOST_ROWS, help="Search for slow cases among N random ones.")
    ] = None,
    kernels: Annotated[str | None, Option(metavar="GLOB,...", help=_KERNELS_HELP)] = None,
    block: options.Block = None,
    grid: options.Grid = None,
    define: options.Defines = None,
    ignore_kernels: Annotated[str | None, Option(metavar="GLOB,...", help="Leave these kernels out.")] = None,
    all_configs: Annotated[bool, Option("--all-configs", help="Measure each configuration of each kernel.")] = False,
    operation: Annotated[str, Option(metavar="gemm", hidden=True)] = "gemm",
    mode: Annotated[
        str, Option(metavar="NAME", help="profile measures, dry_run chooses kernels, enumerate lists them.")
    ] = "profile",
    peers: options.Peers = None,
    show_peers: Annotated[bool, Option("--show-peers", help="Print every peer, and not only the best.")] = False,
    show_kernels: options.ShowKernels = False,
    threads: options.Threads = None,
    warmup_iterations: Annotated[int, Option(metavar="N", min=0, help="Make this many more calls before timing.")] = 0,
    iterations: Annotated[
        int | None, Option("--profiling-iterations", "--iterations", metavar="N", min=0, help="Time this many calls.")
    ] = None,
    duration: options.Duration = None,
    back_to_back: Annotated[bool, Option("--back-to-back", help="On CUDA, run no other kernel between calls.")] = False,
    dist: Annotated[
        str,
        Option(
            metavar="KIND,...", help="The data: uniform,min:a,max:b; gaussian,mean:m,stddev:s; sequential; identity."
        ),
    ] = "random",
    seed: Annotated[int, Option(metavar="N", min=0, help="The seed of the random data and of random cases.")] = 0,
    verification_enabled: Annotated[str, Option(metavar="true|false", help="Check each result.")] = "true",
    save_workspace: Annotated[
        str, Option(metavar="WHEN", help="When to save the operands: never, incorrect or always.")
    ] = "never",
    output: options.Output = None,
    append: options.Append = False,
    tags: options.Tags = None,
    roofline: Annotated[bool, Option(help="Measure the device's ceilings for the output file.")] = True,
    threshold: Annotated[Path | None, Option(metavar="FILE", help="Fail if a row is slower than in this file.")] = None,
    perf_margin: Annotated[float, Option(metavar="SHARE", help="The share of its old speed that a row needs.")] = 0.97,
) -> None:
    """Check and time anygemm beside other libraries.

    A product is C[M, N] = A[M, K] @ B[K, N], and a size that is not given is 1024. If no product is described, nine
    sample products are run.
    """
    typed = dict(locals())
    device = typed["device"] = options.device_of(typed)
    with options.blaming("operation"):
        options.choice(operation, ["gemm"])
    with options.blaming("mode"):
        mode = options.choice(mode, ["profile", "dry_run", "enumerate"])
    with options.blaming("verification-enabled"):
        verify = _TRUTH[options.choice(verification_enabled, list(_TRUTH))]
    with options.blaming("save-workspace"):
        save = options.choice(save_workspace, ["never", "incorrect", "always"])
    if output and shapes and output.exists() and output.samefile(shapes):
        raise ValueError(f"--output would overwrite the shapes file {shapes}")
    options.limit_threads(threads)
    schedule = options.schedule_of(duration, iterations, warmup_iterations, back_to_back)
    setup = Bench.on(
        device, [], schedule=schedule, distribution=Distribution.parse(dist, seed), verify=verify, save=save
    )
    target = setup.runtime.device
    if mode == "enumerate":
        return _enumerate(target, _selections(typed | {"kernels": kernels or "*"}, target, None))

    if (
        all(value is None for value in (m, n, k, batch, a, b, einsum, sizes, shapes, suite, random, kernels))
        and not symmetric
    ):
        suite = "quick"
    chosen = options.suite_of(target, suite, shapes, seed)
    selections = _selections(typed, target, chosen)
    if random and (fixed := [name for name in _CASE_OPTIONS if typed[name.lower()]]):
        raise ValueError(f"--random draws its own cases, so it takes no --{fixed[0]}")
    drawn = sweep.Sweep(list(random_shapes(target, random, seed))) if random else None
    sweeps = _sweeps(drawn or options.sweep_of(typed, chosen), selections)
    total = sum(cases.count(len(selections)) for cases, _ in sweeps)
    limit = Threshold(threshold, perf_margin) if threshold and mode == "profile" else None
    if mode == "profile":
        setup.rivals = options.bench_of(device, peers).rivals

    jobs: Iterator[Job] = ((case, group) for cases, group in sweeps for case in cases)
    if all_configs:
        jobs = ((case, setup.configurations(case, group)) for case, group in jobs)
    table, is_right = Table(show_peers, show_kernels or mode == "dry_run"), True
    labels = dict.fromkeys(name for shape in (chosen.shapes if chosen else []) for name, _ in shape.get("labels", ()))
    with Recorder(setup, output, append, tags, list(labels), roofline) as recorder:
        rivals = ", ".join(name for name, _ in setup.rivals) or "no peer"
        say_wrapped(f"anygemm on {target}, {target.name}, against {rivals}")
        if suite == "quick":
            say_wrapped((LEGEND, "dim"))
        say()
        table.print_heading()
        with progress(total) as step:
            for rows in setup.run_jobs(jobs) if mode == "profile" else (setup.describe(*job) for job in jobs):
                records = recorder.record(rows)
                is_right &= not any(row.is_wrong for row in rows)
                with step():
                    table.print(rows)
                    if limit:
                        limit.check(rows, records)
        table.print_summary()
        if random:
            table.print_slow_cases(_command(typed))
    if not ((limit is None or limit.conclude()) and is_right):
        raise typer.Exit(1)


def _command(typed: dict[str, Any]) -> str:
    """Returns the start of a command that repeats one case with this run's device, threads, peers, kernels and data."""
    settings = {name: typed[name] for name in ("device", "threads", "peers", "kernels", "block", "grid") if typed[name]}
    settings |= {"dist": typed["dist"]} if typed["dist"] != "random" else {}
    settings |= {"seed": typed["seed"]} if typed["seed"] else {}  # the seed draws the data too
    words = [f"--{name}={value}" for name, value in settings.items()] + ["--back-to-back"] * typed["back_to_back"]
    return shlex.join(["anygemm", "bench", *words, *(f"--define={each}" for each in typed["define"] or ())])


def _selections(typed: dict[str, Any], device: Device, suite: Suite | None) -> list[Selection]:
    kernels, ignored = typed["kernels"], typed["ignore_kernels"]
    patterns = [DEFAULT.name, *(suite.other_kernels if suite else ())] if kernels is None else sweep.items(kernels)
    return options.selections_of(typed, device, patterns, sweep.items(ignored) if ignored else [])


def _sweeps(cases: sweep.Sweep, selections: Sequence[Selection]) -> list[tuple[sweep.Sweep, list[Selection]]]:
    """Pairs each sweep with its kernels. A name such as igemm_nt fixes types and layouts, so it gets its own sweep."""
    sweeps = []
    for operands in dict.fromkeys(selection.operands for selection in selections):
        group = [selection for selection in selections if selection.operands == operands]
        sweeps.append((cases.with_operands(*operands) if operands else cases, group))
    return sweeps


def _enumerate(device: Device, selections: Sequence[Selection]) -> None:
    ideas = {family.name: family.idea for family in families(device)}
    for selection in selections:
        fixed = " ".join(f"--{name}={each}" for name, each in zip("ABC", selection.operands or (), strict=False))
        say(f"{selection.name:<28} ", (fixed or ideas.get(selection.name, ""), "dim"))  # one line each, for scripts
