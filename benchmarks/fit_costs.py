"""Fits the rates of the GPU cost models to the timings in `hopper_timings.jsonl.gz`. It needs SciPy, and no GPU.

    python benchmarks/fit_costs.py                # the rates, and how well they choose on cases that they have not seen
    python benchmarks/fit_costs.py --worth        # also what leaving out each rate would cost on those
    python benchmarks/fit_costs.py --measure=SEED # on an H100 or H200: adds the timings of new random cases

A line of the file holds a GPU, a case as options of `anygemm bench`, and the nanoseconds of its promising kernels.
"""

import argparse
import dataclasses
import gzip
import itertools
import json
import math
import multiprocessing
import random
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from anygemm.cli.options import single_case
from anygemm.generators.cost_model import CostModel
from anygemm.generators.family import Workspace
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.registry import families
from anygemm.planning.choice import candidates
from anygemm.profiler.cases import Case
from anygemm.profiler.operands import Operands
from anygemm.profiler.plans import CasePlan
from anygemm.profiler.random_cases import random_shapes
from anygemm.profiler.sweep import case_of
from anygemm.profiler.timing import clock_for
from anygemm.runtimes.cuda.compiler import compile_cubin
from anygemm.runtimes.registry import runtime_for
from anygemm.runtimes.runtime import Runtime
from anygemm.support.sizes import round_up

TIMINGS = Path(__file__).with_name("hopper_timings.jsonl.gz")
MOST_TIMED = {"cuda.wgmma": 24, "cuda.mma": 6, "cuda.direct": 4, "cuda.blocked": 2, "cuda.dot4": 1}
MOST_FLOPS = 1e12
FOLDS = 3
H100 = CudaDevice(
    kind="cuda", name="", architecture="sm_90", capability=90, cores=132, memory=80 << 30, l2_cache=50 << 20,
    shared_memory=227 << 10, shared_memory_per_core=228 << 10, max_threads=1024, max_grid=(2**31 - 1, 65535, 65535),
    warp_size=32, bandwidth=3.017e12, clock=1.98e9,
)  # fmt: skip
GPUS = {"H100": H100, "H200": dataclasses.replace(H100, memory=140 << 30, l2_cache=60 << 20, bandwidth=4.333e12)}


def size(generator, least, most, unit):
    return round_up(int(math.exp(generator.uniform(math.log(least), math.log(most)))), unit)


def layer(generator):
    """A linear layer for any number of tokens, sometimes with an epilogue."""
    fused = generator.choice([{}, {}, {}, {"bias": True, "activation": "gelu_tanh"}])
    tokens = generator.choice([size(generator, 1, 16384, 1), size(generator, 64, 4096, 64)])
    widths = size(generator, 256, 40000, 128), size(generator, 512, 20000, 256)
    return Case.of(tokens, *widths, "bf16", "bf16:col", **fused)


def aligned(generator):
    """Halves in any layout, whose sides are multiples of 8 or of 64."""
    unit, least = generator.choice([(8, 16), (8, 64), (8, 128), (64, 16)])
    operands = [f"f16:{generator.choice(['row', 'col'])}" for _ in "ab"]
    return Case.of(*(size(generator, least, 12000, unit) for _ in "mnk"), *operands)


def quantised(generator):
    case, weights = layer(generator), generator.choice(["int4", "int4", "int4:group=32", "nf4:group=64", "q8"])
    rows, a = generator.choice([(case.m, "bf16"), (case.m % 80 + 1, "bf16"), (1, "bf16"), (case.m % 9 + 1, "f32")])
    return single_case({"m": str(rows), "n": str(case.n), "k": str(case.k), "a": a, "b": weights})


def draw_cases(device, seed, count):
    generator = random.Random(seed)
    of_any_type = map(case_of, random_shapes(device, count, seed))
    kinds = [aligned] * 5 + [layer] * 2 + [quantised] + [lambda _: next(of_any_type)] * 2
    drawn = (kind(generator) for kind in itertools.cycle(kinds))
    return itertools.islice((case for case in drawn if case.flops <= MOST_FLOPS), count)


def promising(problem, device):
    choices, counts = candidates(problem, device), Counter()
    for choice in (each for each in choices if not getattr(each.config, "tail", False)):  # a tail is two launches
        counts[choice.family.name] += 1
        is_near = choice.estimate < 1.6 * choices[0].estimate or counts[choice.family.name] == 1
        if (
            is_near
            and choice.estimate < 3 * choices[0].estimate
            and counts[choice.family.name] <= MOST_TIMED[choice.family.name]
        ):
            yield choice


def work_of(launches, workspace, operands):
    runtime = operands.runtime
    launchers, scratch = (
        list(map(runtime.load, launches)),
        [runtime.allocate(n, runtime.stream) for n in workspace.sizes],
    )
    named = operands.pools | ({"b": operands.codes} if operands.codes else {})
    pools = [named[name] for name in ("a", "b", "out", "bias") if name in named]

    def work(turn):
        for launcher in launchers:
            launcher([*(pool.address(turn) for pool in pools), *(each.address for each in scratch)], (), runtime.stream)

    return work


def nanoseconds(choices, emitted, operands):
    """Checks each kernel, and then times them in turn."""
    clock, works = clock_for(operands.runtime), [work_of(*each, operands) for each in emitted]
    for choice, work in zip(choices, works, strict=True):
        operands.out.poison()
        clock.run(work)
        assert (verdict := operands.verify()), f"{operands.case.options} {choice.name}: {verdict.message}"
    calls = next(count for count in (32, 16, 8, 4, 2, 1) if count * choices[0].estimate < 5e-4 or count == 1)
    timers = [clock.timer(work, calls) for work in works]
    return np.median([[timer(1) for timer in timers] for _ in range(3)], axis=0) * 1e9


def measure(seed, count, path):
    """Times each case as soon as its kernels are compiled."""
    runtime, jobs, builds = runtime_for("cuda"), [], {}
    gpu = next(name for name in GPUS if name in runtime.device.name)
    compilers = ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))
    with compilers, gzip.open(path, "at") as file:
        for case in draw_cases(runtime.device, seed, count):
            problem = CasePlan(case, runtime, "cuda.direct").problem
            choices = list(promising(problem, runtime.device))
            spaces = [Workspace(3 + case.bias) for _ in choices]
            emitted = [(x.family.emit(problem, x.config, s), s) for x, s in zip(choices, spaces, strict=True)]
            sources = {launch.source for launches, _ in emitted for launch in launches}
            for source in sources - builds.keys():
                builds[source] = compilers.submit(compile_cubin, source, runtime.device.capability)
            jobs.append((case, choices, emitted, [builds[source] for source in sources]))
        for case, choices, emitted, needed in jobs:
            wait(needed)
            times = zip(choices, nanoseconds(choices, emitted, Operands(case, runtime)), strict=True)
            rows = [[x.family.name, *map(int, dataclasses.astuple(x.config)), round(time)] for x, time in times]
            line = {"gpu": gpu, "case": case.options, "times": rows}
            print(json.dumps(line, separators=(",", ":")), file=file, flush=True)


class Timings:
    """Every timed kernel's case, time and demands, as arrays. The kernels of one model lie together."""

    def __init__(self, rows, models):
        self.rows, self.models = sorted(rows, key=lambda row: row[0]), models
        _, cases, self.times = np.array([row[:3] for row in self.rows]).T
        self.cases = np.unique(cases, return_inverse=True)[1]
        self.slowness = self.times / self.least(self.times)
        self.demands = [
            {name: np.array([row[3][name] for row in self.rows if row[0] == index], float) for name in rates_of(model)}
            for index, model in enumerate(models)
        ]

    def where(self, is_wanted):
        return Timings([row for row in self.rows if is_wanted(row[1])], self.models)

    def least(self, values):
        """For each kernel, the least among those of its case."""
        least = np.full(self.cases.max() + 1, np.inf)
        np.minimum.at(least, self.cases, values)
        return least[self.cases]

    def estimates(self, models):
        return np.concatenate([model.nanoseconds(each) for model, each in zip(models, self.demands, strict=True)])

    def regrets(self, estimates, softness=1e-6):
        """How much slower each case's choice is than its fastest kernel. `softness` blurs near ties."""
        odds = (self.least(estimates) / estimates) ** (1 / softness)
        return np.bincount(self.cases, odds * np.log(self.slowness)) / np.bincount(self.cases, odds)


def read():
    by_name = {gpu: {each.name: each for each in families(device) if each.automatic} for gpu, device in GPUS.items()}
    models = list({id(family.model): family.model for family in by_name["H100"].values()}.values())
    runtime, rows = type("Described", (Runtime,), dict.fromkeys(Runtime.__abstractmethods__) | {"device": H100})(), []
    with gzip.open(TIMINGS, "rt") as file:
        for number, line in enumerate(map(json.loads, file)):
            words = (word.removeprefix("--").partition("=") for word in line["case"].split())
            case = single_case({name.lower(): value or True for name, _, value in words})
            problem = CasePlan(case, runtime, "cuda.direct").problem
            for name, *values, time in line["times"]:
                family = by_name[line["gpu"]][name]
                demands = family.demands(problem, family.config_type(*values))
                rows.append((models.index(family.model), number, time, demands))
    return Timings(rows, models)


def rates_of(model):
    return {name: rate for rates in (model.in_turn, *model.side_by_side) for name, rate in rates.items()}


def scaled(models, factors):
    factors = iter(factors)
    groups = [[{name: rate * next(factors) for name, rate in rates.items()} for rates in (m[0], *m[1])] for m in models]
    return [CostModel(first, tuple(others)) for first, *others in groups]


def fit(timings, models, most_steps=30):
    """What matters is the choice, so the errors of kernels far behind their case's fastest count for little."""

    def residuals(logarithms):
        estimates = timings.estimates(scaled(models, np.exp(logarithms)))
        errors = np.log(estimates / timings.times) / timings.slowness**1.5
        errors = np.sign(errors) * np.sqrt(0.2 * (np.hypot(errors, 0.1) - 0.1))  # a few wild ones must not rule
        return np.concatenate([errors, 4 * timings.regrets(estimates, softness=0.03), 0.05 * logarithms])

    start = np.zeros(sum(len(rates_of(model)) for model in models))
    return scaled(models, np.exp(least_squares(residuals, start, ftol=1e-4, max_nfev=most_steps).x))


def unseen_losses(folds, models):
    """The regret, and the error for kernels in contention. Each case is judged by a fit that left it out."""
    regrets, errors = [], []
    for seen, unseen in folds:
        estimates = unseen.estimates(fit(seen, models, most_steps=4))
        regrets += list(unseen.regrets(estimates))
        errors += list(abs(np.log(estimates / unseen.times))[unseen.slowness < 1.25])
    return np.array([np.mean(regrets), np.mean(errors)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--measure", type=int, metavar="SEED")
    parser.add_argument("--cases", type=int, default=500, help="how many to measure")
    parser.add_argument("--worth", action="store_true")
    options = parser.parse_args()
    if options.measure is not None:
        measure(options.measure, options.cases, TIMINGS)
        raise SystemExit
    timings = read()
    models = fit(timings, timings.models)
    for model in models:
        in_turn, *others = ({name: float(f"{r:.3g}") for name, r in rates.items()} for rates in (model[0], *model[1]))
        print(f"MODEL = CostModel({in_turn}, {tuple(others)})")
    folds = [
        (timings.where(lambda n, f=f: n % FOLDS != f), timings.where(lambda n, f=f: n % FOLDS == f))
        for f in range(FOLDS)
    ]
    losses = unseen_losses(folds, models)
    print(f"{len(timings.rows)} timings of {timings.cases.max() + 1} cases")
    print("on unseen cases the choice is {:.1%} slower than the best, and estimates are {:.1%} off".format(*losses))
    names = [f"{index}: {name}" for index, model in enumerate(models) for name in rates_of(model)]
    for name, factors in zip(names * options.worth, 1 - np.eye(len(names)), strict=False):
        regret, error = unseen_losses(folds, scaled(models, factors)) - losses
        print(f"without {name:<22} the choice {regret:+.2%}, the estimates {error:+.2%}", flush=True)
