"""Fits the rates of the Hopper kernel's cost model, and prints them for `generators/tensor_core/wgmma_cost.py`.

It needs SciPy and the GPU. Give it a shapes file with the columns m, n, k, a_layout and b_layout, such as
`random_shapes.py --multiple=8 --count=300` prints. Every configuration is timed on each shape, in float16.
"""

import csv
import sys

import numpy as np
from scipy.optimize import least_squares

from anygemm.generators.names import format_name
from anygemm.generators.tensor_core.wgmma import Wgmma
from anygemm.generators.tensor_core.wgmma_cost import Demands, Rates, demands, nanoseconds
from anygemm.generators.tensor_core.wgmma_layout import layout_of
from anygemm.problem.dtypes import FLOAT16, FLOAT32
from anygemm.problem.expression import Expression
from anygemm.problem.problem import Matrix, Problem
from anygemm.profiler.cases import Case
from anygemm.profiler.clock import Schedule
from anygemm.profiler.measure import Bench


def matrix(rows, columns, layout):
    if layout == "col":
        return matrix(columns, rows, "row").transposed()
    return Matrix.dense(0, FLOAT16, (1, 1, rows, columns))


def measure(shapes):
    """Yields the shape's number, the nanoseconds and the demands of each configuration."""
    bench = Bench.on("cuda", [], schedule=Schedule(duration=0.001, rounds=3))
    family = Wgmma(bench.runtime.device)
    for number, shape in enumerate(shapes):
        (m, n, k), a, b = (int(shape[size]) for size in "mnk"), shape["a_layout"], shape["b_layout"]
        problem = Problem(matrix(m, k, a), matrix(k, n, b), matrix(m, n, "row"), FLOAT32, Expression.plain(FLOAT32))
        configs = [config for config in family.configs(problem) if not config.tail]
        (rows,) = bench.run([Case.of(m, n, k, f"f16:{a}", f"f16:{b}")], [format_name(family, each) for each in configs])
        for config, row in zip(configs, rows, strict=True):
            yield number, row.timing.seconds * 1e9, *demands(family.device, layout_of(problem, config))


def regrets(numbers, times, estimates, softness=1e-6):
    """How much slower each shape's choice is than its fastest configuration. `softness` blurs near ties."""
    fastest, lowest = np.full((2, numbers.max() + 1), np.inf)
    np.minimum.at(fastest, numbers, times)
    np.minimum.at(lowest, numbers, estimates)
    odds = (lowest[numbers] / estimates) ** (1 / softness)
    return np.bincount(numbers, odds * np.log(times / fastest[numbers])) / np.bincount(numbers, odds)


def residuals(logarithms, numbers, times, asked):
    """What matters most is the order of the fastest configurations of a shape, so errors that they share count less."""
    estimates, fastest = nanoseconds(asked, Rates(*np.exp(logarithms))), np.full(numbers.max() + 1, np.inf)
    np.minimum.at(fastest, numbers, times)
    errors, weights = np.log(estimates / times), (fastest[numbers] / times) ** 3
    shared = (np.bincount(numbers, errors * weights) / np.bincount(numbers, weights))[numbers]
    drift = logarithms - np.log(Rates())
    choices = regrets(numbers, times, estimates, softness=0.01)
    return np.concatenate([(errors - 0.6 * shared) * weights**0.5, 3 * choices, 0.06 * drift])


def fit(*measurements):
    return Rates(*np.exp(least_squares(residuals, np.log(Rates()), loss="soft_l1", f_scale=0.04, args=measurements).x))


if __name__ == "__main__":
    with open(sys.argv[1]) as file:
        numbers, times, *columns = np.array(list(measure(csv.DictReader(file)))).T
    numbers, asked = numbers.astype(int), Demands(*columns)
    rates = fit(numbers, times, asked)
    for name, value in rates._asdict().items():
        print(f"{name}: float = {value:.3g}")
    estimates = nanoseconds(asked, rates)
    print(f"median error {np.median(abs(estimates / times - 1)):.1%}")
    print(f"the choice is on average {regrets(numbers, times, estimates).mean():.1%} slower than the best")
