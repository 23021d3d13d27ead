"""Times exported products beside the same calls from Python: python benchmarks/exports.py TARGET [THREADS]

Each product's example is built with make. It then takes turns with Python, which times a series of calls on one set of
operands as the example does. The ratio is the exported code's speed over Python's.
"""

import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from anygemm.export import files, targets
from anygemm.export.product import ExportedProduct
from anygemm.profiler.cases import Case
from anygemm.profiler.figures import duration, times
from anygemm.profiler.operands import Operands
from anygemm.profiler.plans import CasePlan
from anygemm.runtimes.registry import runtime_for

ROUNDS = 7


def cases_for(kind):
    side, narrow = (4096, "bf16") if kind != "cpu" else (1024, "f32")
    return [
        Case.of(256, 512, 128, bias=True, activation="gelu"),
        Case.of(side, side, side, narrow),
        Case.of(side - 1, side - 1, side - 1, "f16"),
        Case.of(side, side, side, "s8", "s8:col"),
        Case.of(64, 64, 65536),
        Case.of(1, 4096, 4096, narrow, "int4"),
    ]


def python_seconds(call, runtime):
    calls, seconds = 1, 0
    while seconds < 0.1 or calls < 4:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        runtime.synchronize()
        calls, seconds = 2 * calls, time.perf_counter() - start
    return seconds / (calls / 2)


def compare(case, target, threads, folder):
    files.write(files.files_of(ExportedProduct(case, targets.device_for(target), "layer")), folder)
    subprocess.run(["make", "-s", "-B", "-C", folder], check=True)
    operands = Operands(case, runtime := runtime_for(target.partition(":")[0]))
    arrays = operands.rotation()[0]
    plan = CasePlan(case, runtime).public(arrays)
    ours, theirs = [], []
    for _ in range(ROUNDS):
        theirs.append(python_seconds(lambda: plan(**arrays), runtime))
        time.sleep(0.02)  # for Python's threads to stop spinning
        report = subprocess.run([folder / "example", *threads], capture_output=True, text=True, check=True).stdout
        ours.append(float(re.search(r"([\d.]+) us", report)[1]) / 1e6)
    exported, python = statistics.median(ours), statistics.median(theirs)
    print(f"| {case} | {duration(exported)} | {duration(python)} | {times(python / exported)} |", flush=True)


if __name__ == "__main__":
    target, *threads = sys.argv[1:]
    if threads:
        os.environ["ANYGEMM_NUM_THREADS"] = threads[0]
    with tempfile.TemporaryDirectory() as scratch:
        for each in cases_for(target.partition(":")[0]):
            compare(each, target, threads, Path(scratch))
