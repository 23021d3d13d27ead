"""Fits the rates of the GPU cost models to the timings in `hopper_timings.jsonl.gz`. It needs SciPy, and no GPU.

    python benchmarks/fit_costs.py                # the rates, and how well they choose on cases that they have not seen
    python benchmarks/fit_costs.py --worth        # also what leaving out each rate would cost on those
    python benchmarks/fit_costs.py --measure=SEED # on an H100 or H200: adds the timings of new random cases

A line of the file holds a GPU, a case as options of `anygemm bench`, and the nanoseconds of its promising kernels.
"""

import argparse
import dataclasses
import functools
import gzip
import itertools
import json
import math
import multiprocessing
import random
from collections import Counter
from pathlib import Path

from cost_fitting import Timings, described, nanoseconds, problem_of, report

from anygemm.cli.options import single_case
from anygemm.export.targets import typical_nvidia
from anygemm.generators.family import Workspace
from anygemm.generators.registry import families
from anygemm.planning.choice import candidates
from anygemm.profiler.cases import Case
from anygemm.profiler.operands import Operands
from anygemm.profiler.plans import CasePlan
from anygemm.profiler.random_cases import random_shapes
from anygemm.profiler.sweep import case_of
from anygemm.runtimes.cuda.compiler import compile_cubin
from anygemm.runtimes.registry import runtime_for
from anygemm.support.sizes import round_up

TIMINGS = Path(__file__).with_name("hopper_timings.jsonl.gz")
MOST_TIMED = {"cuda.wgmma": 24, "cuda.mma": 6, "cuda.direct": 4, "cuda.blocked": 2, "cuda.dot4": 1}
MOST_FLOPS = 1e12
H100 = typical_nvidia(90)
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
    kinds = [aligned] * 4 + [layer] * 2 + [quantised] + [lambda _: next(of_any_type)] * 7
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


def prepared(device, case):
    """Compiles a case's promising kernels into the cache on disk. Returns them, with their launches and workspaces."""
    problem = CasePlan(case, described(device), "cuda.direct").problem
    choices, emitted = list(promising(problem, device)), []
    for choice in choices:
        workspace = Workspace(3 + case.bias)
        emitted.append((launches := choice.family.emit(problem, choice.config, workspace), workspace))
        for launch in launches:
            compile_cubin(launch.source, device.capability)
    return case, [each._replace(family=each.family.name) for each in choices], emitted  # a family cannot be pickled


def measure(seed, count, path):
    """Times each case as soon as its kernels are compiled."""
    runtime = runtime_for("cuda")
    by_name = {each.name: each for each in families(runtime.device)}
    gpu = next(name for name in GPUS if name in runtime.device.name)
    with multiprocessing.get_context("spawn").Pool() as compilers, gzip.open(path, "at") as file:
        cases = draw_cases(runtime.device, seed, count)
        for case, named, emitted in compilers.imap_unordered(functools.partial(prepared, runtime.device), cases):
            choices = [each._replace(family=by_name[each.family]) for each in named]
            times = zip(choices, nanoseconds(choices, emitted, Operands(case, runtime)), strict=True)
            rows = [[x.family.name, *map(int, dataclasses.astuple(x.config)), round(time)] for x, time in times]
            line = {"gpu": gpu, "case": case.options, "times": rows}
            print(json.dumps(line, separators=(",", ":")), file=file, flush=True)


def read():
    by_name = {gpu: {each.name: each for each in families(device) if each.automatic} for gpu, device in GPUS.items()}
    models = list({id(family.model): family.model for family in by_name["H100"].values()}.values())
    rows = []
    with gzip.open(TIMINGS, "rt") as file:
        for number, line in enumerate(map(json.loads, file)):
            problem = problem_of(line["case"], H100, "cuda.direct")
            for name, *values, time in line["times"]:
                family = by_name[line["gpu"]][name]
                demands = family.demands(problem, family.config_type(*values))
                rows.append((models.index(family.model), number, time, demands))
    return Timings(rows, models)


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
    report(timings, options.worth)
