"""Measures where anygemm beats NumPy's BLAS inside a program, and judges the rule of `accelerate` by those timings.

    python benchmarks/float_rules.py measure [SECONDS [SEED]]    adds this CPU's timings to float_timings.jsonl
    python benchmarks/float_rules.py judge                       says how the rule does on all the stored timings

A program leaves some products to the BLAS, whose threads then spin while ours work, and the reverse. So each timed
product is followed by one that is always left, and whatever that one loses is charged to the timed product.
"""

import itertools
import json
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

import anygemm as ag
from anygemm.runtimes.registry import runtime_for
from anygemm.takeover import blas, rules

TIMINGS = Path(__file__).with_name("float_timings.jsonl")
COMPANION = np.ones((160, 160))  # large enough for OpenBLAS to use its threads


def random_case(random):
    """Returns the sizes, type and layouts of a product with one or two short sides, which takes a few milliseconds."""
    while True:
        short = random.choice(3, random.choice([1, 1, 2]), replace=False)
        m, n, k = (round(2 ** random.uniform(*((1, 8) if axis in short else (7, 17)))) for axis in range(3))
        if 1 << 21 <= m * n * k <= 1 << 30 and max(m * n, n * k, m * k) <= 1 << 24:
            dtype, layouts = random.choice(["float32", "float64"]), random.choice(["CC", "CF", "FC"])
            return {"sizes": [m, n, k], "dtype": str(dtype), "layouts": str(layouts)}


def seconds(*products):
    times = []
    while len(times) < 7 or sum(times) < 0.02:
        start = time.perf_counter()
        for a, b in products:
            a @ b
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def measure(budget=60, seed=0):
    device, random, end = runtime_for("cpu").device, np.random.default_rng(seed), time.monotonic() + budget
    machine = {"cpu": device.name, "cores": device.cores, "blas": blas.openblas().architecture}
    values, left = random.random(1 << 24), (COMPANION, COMPANION.copy())

    def rule(extent, *_, **__):
        return rules.TUNED if extent[1:] == (len(COMPANION),) * 3 else rules.THIN_FLOAT

    while time.monotonic() < end:
        case = random_case(random)
        (m, n, k), dtype = case["sizes"], case["dtype"]
        shapes = zip([(m, k), (k, n)], case["layouts"], strict=True)
        pair = [values[: np.prod(shape)].astype(dtype).reshape(shape, order=order) for shape, order in shapes]
        companion, theirs = seconds(left), seconds(pair, left)
        with mock.patch.object(rules, "numpy_matmul", rule), ag.accelerate() as run:
            pair[0] @ pair[1]
            ours = seconds(pair, left)
        if not run.taken:  # the operands are so small that no rule is asked
            continue
        times = {"numpy_us": round(1e6 * (theirs - companion)), "anygemm_us": round(1e6 * (ours - companion))}
        with TIMINGS.open("a") as file:
            print(json.dumps(machine | case | times), file=file)


def judge():
    rows = [json.loads(line) for line in TIMINGS.read_text().splitlines()]
    for (cpu, cores), group in itertools.groupby(rows, lambda row: (row["cpu"], row["cores"])):
        gains = {True: [], False: []}
        for row in group:
            is_taken = rules.is_thin_float(rules.Extent(1, *row["sizes"]), np.dtype(row["dtype"]), cores)
            gains[is_taken].append(max(row["numpy_us"], 1) / max(row["anygemm_us"], 1))
        for is_taken, found in ((is_taken, found) for is_taken, found in gains.items() if found):
            print(
                f"{cpu}, {cores} cores: {len(found)} {'taken' if is_taken else 'left'}, with a geometric mean of "
                f"{statistics.geometric_mean(found):.2f}x; {sum(gain < 0.95 for gain in found)} under 0.95x, "
                f"{sum(gain > 1.5 for gain in found)} over 1.5x; the worst is {min(found):.2f}x"
            )


if __name__ == "__main__":
    {"measure": measure, "judge": judge}[sys.argv[1]](*map(int, sys.argv[2:]))
