"""Fits the rates of the GPU cost models to the timings in `h100_timings.jsonl.gz`. It needs SciPy, and no GPU.

    python benchmarks/fit_costs.py                # the rates, and how well they choose on cases that they have not seen
    python benchmarks/fit_costs.py --worth        # also what leaving out each rate would cost on those
    python benchmarks/fit_costs.py --measure=SEED # on an H100: adds the timings of new random cases, in four minutes

A line of the file holds a case, as options of `anygemm bench`, and the nanoseconds of its promising kernels.
"""

import argparse
import dataclasses
import gzip
import itertools
import json
import math
import random
from collections import Counter
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from anygemm.cli.options import single_case
from anygemm.generators.cost_model import CostModel
from anygemm.generators.gpu import CudaDevice
from anygemm.generators.registry import families
from anygemm.planning.choice import candidates
from anygemm.problem.sizes import round_up
from anygemm.profiler.cases import Case
from anygemm.profiler.clock import Schedule
from anygemm.profiler.measure import Bench
from anygemm.profiler.plans import CasePlan
from anygemm.profiler.random_cases import random_shapes
from anygemm.profiler.selection import Selection
from anygemm.profiler.sweep import case_of
from anygemm.profiler.timing import clock_for
from anygemm.runtimes.runtime import Runtime

TIMINGS = Path(__file__).with_name("h100_timings.jsonl.gz")
MOST_TIMED = {"cuda.wgmma": 24, "cuda.mma": 12, "cuda.direct": 8, "cuda.blocked": 4, "cuda.dot4": 2}
FOLDS = 3
H100 = CudaDevice(
    kind="cuda", name="", architecture="sm_90", capability=90, cores=132, memory=80 << 30, l2_cache=50 << 20,
    shared_memory=227 << 10, shared_memory_per_core=228 << 10, max_threads=1024, max_grid=(2**31 - 1, 65535, 65535),
    warp_size=32, bandwidth=3.017e12, clock=1.98e9,
)  # fmt: skip


def aligned_cases(generator, count):
    """What networks run: layers for any number of tokens, some with an epilogue, and other aligned halves."""

    def size(least, most, unit):
        return round_up(int(math.exp(generator.uniform(math.log(least), math.log(most)))), unit)

    for _ in range(count // 3):
        fused = generator.choice([{}, {}, {"bias": True, "activation": "gelu_tanh"}])
        yield Case.of(size(1, 16384, 1), size(512, 16384, 256), size(512, 16384, 256), "bf16", "bf16:col", **fused)
        for unit in (8, 64):
            operands = (f"f16:{generator.choice(['row', 'col'])}" for _ in "ab")
            yield Case.of(*(size(least, 12000, unit) for least in (16, 64, 128)), *operands)


def quantised_cases(generator, count):
    for case in itertools.islice(aligned_cases(generator, 3 * count), 0, None, 3):
        weights = generator.choice(["int4", "int4", "int4:group=32", "nf4:group=64", "q8"])
        rows, a = generator.choice([(case.m, "bf16"), (case.m % 80 + 1, "bf16"), (1, "bf16"), (case.m % 9 + 1, "f32")])
        yield single_case({"m": str(rows), "n": str(case.n), "k": str(case.k), "a": a, "b": weights})


def promising(case, runtime):
    choices, counts = candidates(CasePlan(case, runtime).problem, runtime.device), Counter()
    for choice in choices:
        counts[choice.family.name] += 1
        is_near = choice.estimate < 3 * choices[0].estimate and not getattr(choice.config, "tail", False)
        if is_near and counts[choice.family.name] <= MOST_TIMED[choice.family.name]:
            yield choice


def measure(seed, only_quantised):
    bench = Bench.on("cuda", [], schedule=Schedule(duration=0.0009, rounds=3))
    clock_for(bench.runtime).longest_series = 24
    cases = [*map(case_of, random_shapes(bench.runtime.device, 600, seed)), *aligned_cases(random.Random(seed), 300)]
    cases = [*cases * (not only_quantised), *quantised_cases(random.Random(seed), 160)]
    choices = [list(promising(case, bench.runtime)) for case in cases]
    jobs = [(case, [Selection(x.name, x.name) for x in each]) for case, each in zip(cases, choices, strict=True)]
    with gzip.open(TIMINGS, "at") as file:
        for case, each, rows in zip(cases, choices, bench.run_jobs(jobs), strict=True):
            times = [
                [choice.family.name, *map(int, dataclasses.astuple(choice.config)), round(row.timing.seconds * 1e9)]
                for choice, row in zip(each, rows, strict=True)
                if row.timing
            ]
            print(json.dumps({"case": case.options, "times": times}, separators=(",", ":")), file=file)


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
    by_name = {family.name: family for family in families(H100) if family.automatic}
    models = list({id(family.model): family.model for family in by_name.values()}.values())
    runtime, rows = type("Described", (Runtime,), dict.fromkeys(Runtime.__abstractmethods__) | {"device": H100})(), []
    with gzip.open(TIMINGS, "rt") as file:
        for number, line in enumerate(map(json.loads, file)):
            words = (word.removeprefix("--").partition("=") for word in line["case"].split())
            problem = CasePlan(single_case({name.lower(): value or True for name, _, value in words}), runtime).problem
            for name, *values, time in line["times"]:
                family = by_name[name]
                rows.append(
                    (models.index(family.model), number, time, family.demands(problem, family.config_type(*values)))
                )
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
    parser.add_argument("--quantised", action="store_true", help="measure only quantised weights")
    parser.add_argument("--worth", action="store_true")
    options = parser.parse_args()
    if options.measure is not None:
        measure(options.measure, options.quantised)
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
