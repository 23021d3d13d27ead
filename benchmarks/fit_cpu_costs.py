"""Fits the rates of the CPU's cost models to the timings in `cpu_timings.jsonl.gz`. It needs SciPy.

    python benchmarks/fit_cpu_costs.py                 # the rates, and how well they choose on unseen cases
    python benchmarks/fit_cpu_costs.py --worth         # also what leaving out each rate would cost on those
    python benchmarks/fit_cpu_costs.py --measure=SEED  # adds this CPU's timings of new random cases, on one thread

A line of the file holds a CPU, a case as options of `anygemm bench`, and the nanoseconds of its promising kernels.
One set of rates serves every CPU. `ANYGEMM_CPU_ISA` makes a CPU measure an older instruction set.
"""

import argparse
import dataclasses
import gzip
import itertools
import json
import math
import random
from pathlib import Path

from cost_fitting import Timings, nanoseconds, problem_of, report

from anygemm.cli.options import single_case
from anygemm.generators.cost_model import ModelledFamily
from anygemm.generators.cpu.isa import CpuDevice
from anygemm.generators.family import Workspace
from anygemm.generators.registry import families
from anygemm.planning.choice import candidates
from anygemm.profiler.operands import Operands
from anygemm.profiler.plans import CasePlan
from anygemm.profiler.random_cases import random_shapes
from anygemm.profiler.sweep import case_of
from anygemm.runtimes.cpu.threads import limit_threads
from anygemm.runtimes.registry import runtime_for

TIMINGS = Path(__file__).with_name("cpu_timings.jsonl.gz")
LEAST_SECONDS, MOST_SECONDS = 5e-6, 0.02  # a briefer product's time is mostly its launch
CAUTION = 1.0  # it also fixes the scale of the rates, which ratios leave free


def layer(generator):
    """A linear layer for a few tokens, whose weights may be quantised."""
    m, n, k = (int(math.exp(generator.uniform(math.log(a), math.log(b)))) for a, b in ((1, 80), *[(128, 4096)] * 2))
    a, b = generator.choice(
        [("f32", "f32:col"), ("bf16", "bf16:col"), ("s8", "s8:col"), ("f32", "int4"), ("f32", "q8")]
    )
    return single_case({"m": str(m), "n": str(n), "k": str(k // 128 * 128), "a": a, "b": b})


def draw_cases(device, seed):
    generator = random.Random(seed)
    for number, shape in enumerate(random_shapes(device, 10**9, seed)):
        if (case := case_of(shape)).a.dtype != bool:  # such a product may end early, so its time depends on its values
            yield case
        if number % 8 == 0:
            yield layer(generator)


def promising(problem, device):
    """The kernels that could be chosen, and whose estimates are within four times the lowest."""
    choices = [each for each in candidates(problem, device) if each.family.is_default(problem, each.config)]
    near = [each for each in choices if each.estimate < 4 * choices[0].estimate]
    return [each for each in near if isinstance(each.family, ModelledFamily)]


def timed_cases(seed):
    runtime = runtime_for("cpu")
    device = runtime.device
    for case in draw_cases(device, seed):
        problem = CasePlan(case, runtime, "cpu.blocked").problem
        choices = promising(problem, device)
        if len(choices) > 1 and LEAST_SECONDS < choices[0].estimate < MOST_SECONDS:
            emitted = [(x.family.emit(problem, x.config, Workspace(0)), Workspace(0)) for x in choices]
            times = zip(choices, nanoseconds(choices, emitted, Operands(case, runtime)), strict=True)
            rows = [[x.family.name, *map(int, dataclasses.astuple(x.config)), round(time)] for x, time in times]
            yield {"cpu": [device.architecture, device.level2_bytes], "case": case.options, "times": rows}


def measure(seed, count, path):
    with limit_threads(1), gzip.open(path, "at") as file:
        for line in itertools.islice(timed_cases(seed), count):
            print(json.dumps(line, separators=(",", ":")), file=file, flush=True)


def read():
    models, rows = [], []
    with gzip.open(TIMINGS, "rt") as file:
        for number, line in enumerate(map(json.loads, file)):
            architecture, level2_bytes = line["cpu"]
            device = CpuDevice(kind="cpu", name="", architecture=architecture, cores=1, level2_bytes=level2_bytes)
            problem = problem_of(line["case"], device, "cpu.blocked")
            for name, *values, time in line["times"]:
                family = next(each for each in families(device) if each.name == name)
                models += [family.model] * (family.model not in models)
                demands = family.demands(problem, family.config_type(*values))
                rows.append((models.index(family.model), number, time, demands))
    return Timings(rows, models, is_relative=True, caution=CAUTION)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--measure", type=int, metavar="SEED")
    parser.add_argument("--cases", type=int, default=300, help="how many to measure")
    parser.add_argument("--output", type=Path, default=TIMINGS, help="the file that --measure adds to")
    parser.add_argument("--worth", action="store_true")
    options = parser.parse_args()
    if options.measure is None:
        report(read(), options.worth)
    else:
        measure(options.measure, options.cases, options.output)
