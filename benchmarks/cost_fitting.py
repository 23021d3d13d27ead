"""What `fit_costs.py` and `fit_cpu_costs.py` share: timing a case's kernels, and fitting rates to such timings."""

import functools

import numpy as np
from scipy.optimize import least_squares

from anygemm.cli.options import single_case
from anygemm.frameworks import adapter_of
from anygemm.generators.cost_model import CostModel
from anygemm.profiler.plans import CasePlan
from anygemm.profiler.timing import clock_for
from anygemm.runtimes.runtime import Runtime

FOLDS = 3


def work_of(launches, workspace, operands):
    runtime = operands.runtime
    launchers, scratch = (
        list(map(runtime.load, launches)),
        [runtime.allocate(n, runtime.stream) for n in workspace.sizes],
    )
    named = operands.pools | ({"b": operands.codes} if operands.codes else {})
    pools = [named[name] for name in ("a", "b", "out", "bias") if name in named]
    copies = [[adapter_of(array).describe(array)[1] for array in pool.arrays] for pool in pools]

    def work(turn):
        addresses = [*(each[turn % len(each)] for each in copies), *(each.address for each in scratch)]
        for launcher in launchers:
            launcher(addresses, (), runtime.stream)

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


@functools.cache
def described(device):
    """A runtime that can plan for the device, and run nothing."""
    return type("Described", (Runtime,), dict.fromkeys(Runtime.__abstractmethods__) | {"device": device})()


def problem_of(options, device, kernel):
    """The problem of a case that is written as options of `anygemm bench`. `kernel` is one that takes any case."""
    words = (word.removeprefix("--").partition("=") for word in options.split())
    case = single_case({name.lower(): value or True for name, _, value in words})
    return CasePlan(case, described(device), kernel).problem


class Timings:
    """Every timed kernel's case, time and demands, as arrays. The kernels of one model lie together."""

    def __init__(self, rows, models, is_relative=False, caution=0.05):
        """If `is_relative`, only the ratios within a case count. `caution` holds rates near their present values."""
        self.rows, self.models = sorted(rows, key=lambda row: row[0]), models
        self.is_relative, self.caution = is_relative, caution
        _, cases, self.times = np.array([row[:3] for row in self.rows]).T
        self.cases = np.unique(cases, return_inverse=True)[1]
        self.slowness = self.times / self.least(self.times)
        self.demands = [
            {name: np.array([row[3][name] for row in self.rows if row[0] == index], float) for name in rates_of(model)}
            for index, model in enumerate(models)
        ]

    def where(self, is_wanted):
        return Timings([row for row in self.rows if is_wanted(row[1])], self.models, self.is_relative, self.caution)

    def least(self, values):
        """For each kernel, the least among those of its case."""
        least = np.full(self.cases.max() + 1, np.inf)
        np.minimum.at(least, self.cases, values)
        return least[self.cases]

    def estimates(self, models):
        return np.concatenate([model.nanoseconds(each) for model, each in zip(models, self.demands, strict=True)])

    def errors(self, estimates):
        """The logarithm of each estimate over its time."""
        errors = np.log(estimates / self.times)
        if not self.is_relative:
            return errors
        weights = self.slowness**-1.5
        return errors - (np.bincount(self.cases, weights * errors) / np.bincount(self.cases, weights))[self.cases]

    def regrets(self, estimates, softness=1e-6):
        """How much slower each case's choice is than its fastest kernel. `softness` blurs near ties."""
        odds = (self.least(estimates) / estimates) ** (1 / softness)
        return np.bincount(self.cases, odds * np.log(self.slowness)) / np.bincount(self.cases, odds)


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
        errors = timings.errors(estimates) / timings.slowness**1.5
        errors = np.sign(errors) * np.sqrt(0.2 * (np.hypot(errors, 0.1) - 0.1))  # a few wild ones must not rule
        return np.concatenate([errors, 6 * timings.regrets(estimates, softness=0.03), timings.caution * logarithms])

    start = np.zeros(sum(len(rates_of(model)) for model in models))
    return scaled(models, np.exp(least_squares(residuals, start, ftol=1e-4, max_nfev=most_steps).x))


def unseen_losses(folds, models):
    """The regret, and the error for kernels in contention. Each case is judged by a fit that left it out."""
    regrets, errors = [], []
    for seen, unseen in folds:
        estimates = unseen.estimates(fit(seen, models, most_steps=4))
        regrets += list(unseen.regrets(estimates))
        errors += list(abs(unseen.errors(estimates))[unseen.slowness < 1.25])
    return np.array([np.mean(regrets), np.mean(errors)])


def report(timings, shows_worth):
    """Prints the fitted models, and how well such fits choose on cases that they have not seen."""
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
    print(
        f"with the present rates the choice is {timings.regrets(timings.estimates(timings.models)).mean():.1%} slower"
    )
    print("on unseen cases the choice is {:.1%} slower than the best, and estimates are {:.1%} off".format(*losses))
    names = [f"{index}: {name}" for index, model in enumerate(models) for name in rates_of(model)]
    for name, factors in zip(names * shows_worth, 1 - np.eye(len(names)), strict=False):
        regret, error = unseen_losses(folds, scaled(models, factors)) - losses
        print(f"without {name:<22} the choice {regret:+.2%}, the estimates {error:+.2%}", flush=True)
