"""The CPU figures that `anygemm bench` cannot express: whole calls of `matmul`, as a user would make them.

python benchmarks/cpu.py start                  the first product in a new process, with an empty and a warm cache
python benchmarks/cpu.py peak                   float32 1024^3 beside a loop of nothing but multiply-adds
python benchmarks/cpu.py random [--count N]     float32 and float64, with random sizes, layouts and batches
"""

import argparse
import importlib.util
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile

import numpy as np

import anygemm as ag
from anygemm.generators.cpu.code import F32, vector
from anygemm.generators.cpu.launch import CpuLaunch, RecordHead, Routine
from anygemm.profiler.clock import Schedule
from anygemm.profiler.timing import compare
from anygemm.runtimes.registry import runtime_for

FIRST_PRODUCT = """
import time, numpy
a = numpy.ones((200, 200), numpy.float32)
start = time.perf_counter()
import anygemm
anygemm.matmul(a, a)
print(time.perf_counter() - start)
"""


def start(_):
    seconds = {"empty cache": [], "warm cache": []}
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            for samples in seconds.values():
                environment = os.environ | {"ANYGEMM_CACHE_DIR": cache}
                samples.append(float(subprocess.check_output([sys.executable, "-c", FIRST_PRODUCT], env=environment)))
    for name, samples in seconds.items():
        print(f"{name}: {statistics.median(samples):.3f} s beyond importing NumPy")


class MultiplyAdds(Routine):
    CHAINS, STEPS = 12, 100_000

    def define(self, module):
        with self.entry(module, "job task scratch") as code:
            scratch, size = code.arguments[2], self.isa.vector_bytes
            ones = code.constant(1, vector(F32, size // 4))
            chains = [code.variable(ones * number) for number in range(self.CHAINS)]
            with code.loop(0, self.STEPS):
                for chain in chains:
                    chain.set(chain.get().multiply_add(0.5, 3))
            for number, chain in enumerate(chains):
                (scratch + number * size).store(chain.get())


def peak(_):
    runtime, tasks = runtime_for("cpu"), 64
    routine = MultiplyAdds(runtime.device.isa)
    launch = runtime.load(CpuLaunch("", lambda threads: RecordHead(routine, tasks, threads), tasks))
    a, b, out = (operand(1, (1024, 1024), "float32", "row") for _ in range(3))
    flops = {"peak": tasks * routine.CHAINS * routine.STEPS * routine.isa.vector_bytes // 2, "ours": 2 * 1024**3}
    works = {"peak": lambda _: launch([], []), "ours": lambda _: ag.matmul(a, b, out)}
    timings = compare(works, schedule=Schedule(duration=1, rounds=25))
    rates = {name: flops[name] / timing.seconds / 1e9 for name, timing in timings.items()}
    print(f"{rates['ours']:.0f} GFLOP/s, {rates['ours'] / rates['peak']:.0%} of a peak of {rates['peak']:.0f}")


def random_cases(options):
    generator = random.Random(options.seed)

    def size(least, most):
        return round(math.exp(generator.uniform(math.log(least), math.log(most))))

    while True:
        m, n, k = (size(options.least, options.most) for _ in "mnk")
        batch = size(2, 1000) if generator.random() < 0.3 else 1
        if batch * m * n * k <= 2**30 and batch * max(m * n, m * k, n * k) <= 2**24:
            yield batch, m, n, k, generator.choice(["float32", "float64"]), generator.choices(["row", "col"], k=2)


def operand(batch, shape, dtype, layout):
    values = np.random.default_rng(0).random((batch,) * (batch > 1) + shape[:: 1 if layout == "row" else -1], dtype)
    return values if layout == "row" else values.mT


def best_peer_ratio(a, b, seconds):
    works = {"ours": lambda _: ag.matmul(a, b), "NumPy": lambda _: np.matmul(a, b)}
    if importlib.util.find_spec("torch"):
        import torch

        x, y = torch.from_numpy(a), torch.from_numpy(b)
        works["PyTorch"] = lambda _: torch.matmul(x, y)
    np.testing.assert_allclose(ag.matmul(a, b), a @ b, rtol=500 * np.finfo(a.dtype).eps)
    timings = compare(works, schedule=Schedule(duration=seconds, rounds=7))
    ours = timings.pop("ours").seconds
    return min(timing.seconds for timing in timings.values()) / ours


def sweep(options):
    ratios = []
    for _, (batch, m, n, k, dtype, layouts) in zip(range(options.count), random_cases(options), strict=False):
        a, b = operand(batch, (m, k), dtype, layouts[0]), operand(batch, (k, n), dtype, layouts[1])
        ratios.append(best_peer_ratio(a, b, options.seconds))
        if ratios[-1] < 0.95:
            print(f"{ratios[-1]:.2f}x  {batch} x {m}x{n}x{k} {dtype} {','.join(layouts)}", flush=True)
    behind = sum(ratio < 0.95 for ratio in ratios)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x, {behind} under 0.95x")


BENCHMARKS = {"start": start, "peak": peak, "random": sweep}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("what", choices=BENCHMARKS)
parser.add_argument("--count", type=int, default=100)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--least", type=int, default=16, help="the smallest M, N or K")
parser.add_argument("--most", type=int, default=4096)
parser.add_argument("--seconds", type=float, default=0.004, help="to time each library for, in each case")
options = parser.parse_args()
BENCHMARKS[options.what](options)
