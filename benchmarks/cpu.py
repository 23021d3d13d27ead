"""The CPU figures that `anygemm bench` cannot express: whole calls of `matmul`, as a user would make them.

python benchmarks/cpu.py start    the first call of a new process, with an empty and a warm cache
python benchmarks/cpu.py peak     float32 1024^3 beside a loop of nothing but multiply-adds
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

import numpy as np

import anygemm as ag
from anygemm.generators.cpu.ir.code import F32, vector
from anygemm.generators.cpu.launch import CpuLaunch, RecordHead, Routine
from anygemm.profiler.clock import Schedule
from anygemm.profiler.timing import compare
from anygemm.runtimes.registry import runtime_for

FIRST_CALL = """
import time, numpy
a, counts = numpy.random.default_rng(0).random((200, 200), numpy.float32), numpy.ones((400, 400), int)
start = time.perf_counter()
import anygemm as ag
{}
print(time.perf_counter() - start)
"""
FIRST_CALLS = (
    "ag.matmul(a, a)",
    "ag.gemm(a, a, bias=a[0], activation='gelu')",
    "ag.matmul(counts, counts)",
    "ag.einsum('ikac,kbcj->ijab', *numpy.ones((2, 20, 20, 20, 20)))",
    "ag.nearest(a, a, k=3)",
    "ag.matmul(a, ag.quantize(a, 'int4').T)",
)


def start():
    print("seconds beyond importing NumPy, with an empty cache and a warm one")
    for call in FIRST_CALLS:
        command, empty, warm = [sys.executable, "-c", FIRST_CALL.format(call)], [], []
        for _ in range(3):
            with tempfile.TemporaryDirectory() as cache:
                for samples in (empty, warm):
                    samples.append(
                        float(subprocess.check_output(command, env=os.environ | {"ANYGEMM_CACHE_DIR": cache}))
                    )
        print(f"{statistics.median(empty):5.2f} {statistics.median(warm):5.2f}  {call}", flush=True)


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


def peak():
    runtime, tasks = runtime_for("cpu"), 64
    routine = MultiplyAdds(runtime.device.isa)
    cycles = tasks * routine.CHAINS * routine.STEPS / 2  # an estimate, from which the launch takes its threads
    launch = runtime.load(CpuLaunch("", lambda threads: RecordHead(routine, tasks, threads), cycles))
    a, b, out = (np.random.default_rng(0).random((1024, 1024), np.float32) for _ in range(3))
    flops = {"peak": tasks * routine.CHAINS * routine.STEPS * routine.isa.vector_bytes // 2, "ours": 2 * 1024**3}
    works = {"peak": lambda _: launch([], []), "ours": lambda _: ag.matmul(a, b, out)}
    timings = compare(works, schedule=Schedule(duration=1, rounds=25))
    rates = {name: flops[name] / timing.seconds / 1e9 for name, timing in timings.items()}
    print(f"{rates['ours']:.0f} GFLOP/s, {rates['ours'] / rates['peak']:.0%} of a peak of {rates['peak']:.0f}")


BENCHMARKS = {"start": start, "peak": peak}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("what", choices=BENCHMARKS)
BENCHMARKS[parser.parse_args().what]()
