"""`anygemm check` says whether a user's own kernel is right and, if it is not, where and likely why."""

import contextlib
from collections.abc import Iterable
from typing import Annotated

import typer
from typer import Argument, Option

from anygemm.cli import options
from anygemm.cli.terminal import complain, progress_bar, say, say_wrapped
from anygemm.profiler.cases import Case
from anygemm.profiler.data import Distribution
from anygemm.profiler.user_kernels.kernel import UserKernel, user_kernels
from anygemm.profiler.user_kernels.loaders.interface import CompileError
from anygemm.profiler.user_kernels.survey import Survey
from anygemm.profiler.user_kernels.worker import KernelWorker
from anygemm.runtimes.registry import runtime_for
from anygemm.support.errors import UnsupportedError

_LOG_LINES = 30  # the most lines of a compiler's log that are printed


def check(
    file: Annotated[str, Argument(metavar="FILE[:NAME]", help="A .cu, .cl, .wgsl, .c, .cpp, .so or .py file.")],
    device: options.KernelsDevice = None,
    block: options.Block = None,
    grid: options.Grid = None,
    define: options.Defines = None,
    m: options.M = None,
    n: options.N = None,
    k: options.K = None,
    a: options.A = None,
    b: options.B = None,
    c: options.C = None,
    alpha: options.Alpha = None,
    beta: options.Beta = None,
    precision: options.Precisions = None,
    threads: options.Threads = None,
    seed: Annotated[int, Option(metavar="N", min=0, help="The seed of the random data.")] = 0,
) -> None:
    """Check a kernel of your own, and say what is wrong with it.

    It is tried on sizes at and around the edges of tiles. If you give a size, only your sizes are tried, and one that
    you leave out is 256. The exit status is 0 if every case is right, 1 if one is wrong, and 2 for bad input.
    """
    typed = dict(locals())
    options.limit_threads(threads)
    kernels = options.using_every_define(user_kernels(file, options.launch_options(typed)), typed)
    runtime, sweep = runtime_for(device or kernels[0].default_device), options.sweep_of(typed, size=256)
    kernels[0].require_device(runtime.device.kind)
    sweep.count(len(kernels))
    has_sizes, status = any(size is not None for size in (m, n, k)), 0
    with contextlib.closing(KernelWorker(runtime, Distribution(seed=seed))) as worker:
        for kernel in kernels:
            for cases in [list(sweep)] if has_sizes else [[case] for case in sweep]:
                _print_heading(kernel, cases[0], f"{runtime.device}, {runtime.device.name}")
                survey = Survey(kernel)
                status = max(status, _run(survey, worker, cases if has_sizes else survey.edge_cases(cases[0])))
    raise typer.Exit(status)


def _run(survey: Survey, worker: KernelWorker, cases: Iterable[Case]) -> int:
    """Tries the cases, prints the outcome, and returns an exit status. An error ends only this setting and type."""
    try:
        with progress_bar("checking", None, counts_steps=True) as (bar, task):
            for _ in survey.run(worker, cases):
                bar.update(task, advance=1, refresh=True)
    except (CompileError, UnsupportedError) as error:
        first, *log = str(error).splitlines()
        for line in log[:_LOG_LINES]:
            say((line.expandtabs(), "dim"))
        complain(f"error: {first}")
        return 2
    _print_outcome(survey)
    return 1 if survey.wrong else 0


def _print_heading(kernel: UserKernel, case: Case, device: str) -> None:
    say_wrapped((f"{kernel.name} on {device}", "bold"))
    words = [*kernel.launch_words, f"--A={case.a}", f"--B={case.b}", f"--C={case.c}"]
    say_wrapped("  ", (" ".join(words), "dim"))


def _print_outcome(survey: Survey) -> None:
    wrong, count = survey.wrong, len(survey.trials)
    squares = " It is not told all of M, N and K, so they are squares." * survey.kernel.takes_only_squares
    untried = " The rest were not tried." * survey.is_cut_short
    if wrong:
        say_wrapped((f"It is wrong in {len(wrong)} of {count} cases.{squares}{untried}", "bold red"))
    else:
        say_wrapped((f"It is right in all {count} cases.{squares}" if count > 1 else "It is right.", "bold green"))
    if rule := survey.rule:
        say_wrapped("  - ", rule)
    for finding in [*survey.findings(are_faults=True), *survey.findings(are_faults=False)]:
        cases = f"{finding.cases} cases, such as" if finding.cases > 1 else "at"
        say_wrapped("  - ", f"{finding.text} ({cases} {_sizes(finding.example)})")
    if wrong:
        say_wrapped(f"The smallest case that fails is {_sizes(wrong[0].case)}. {wrong[0].detail}")
    if drawn := survey.illustration:
        legend, *rows = drawn.picture
        say_wrapped(f"C at {_sizes(drawn.case)}, where {legend}:")
        for row in rows:
            say("  ", row)
    say()


def _sizes(case: Case) -> str:
    others = {
        "alpha": case.alpha if case.alpha != 1 else 0,
        "beta": case.beta,
        "lda": case.a.ld,
        "ldb": case.b.ld,
        "ldc": case.c.ld,
    }
    return " ".join(
        f"{name}={value}" for name, value in {"M": case.m, "N": case.n, "K": case.k, **others}.items() if value
    )
