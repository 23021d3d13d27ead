"""Times each program in `programs/` by the wall clock, under `python` and under `anygemm run`, on warm caches.

    python benchmarks/whole_programs.py [--rounds N] [NAME ...]

Both must print the same numbers. `gpt2_training` needs a GPU, and runs only if it is named.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

PROGRAMS = {path.stem: path for path in sorted(Path(__file__).with_name("programs").glob("*.py"))}
UNSET = ("PYTHONDONTWRITEBYTECODE", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # each would slow a program down
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in UNSET}


def timed(*command):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *command], env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, np.array(done.stdout.split(), float)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[name for name in PROGRAMS if name != "gpt2_training"])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    for name in options.names:
        commands = [PROGRAMS[name]], ["-m", "anygemm", "run", PROGRAMS[name]]
        timed(*commands[1])
        times = []
        for _ in range(options.rounds):
            (plain, expected), (ours, printed) = (timed(*command) for command in commands)
            np.testing.assert_allclose(printed, expected, rtol=1e-2)
            times.append((plain, ours))
        plain, ours = map(statistics.median, zip(*times, strict=True))
        ratios = [each / our for each, our in times]
        rounds = f"single rounds {min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name:20} {plain:6.2f} s {ours:6.2f} s {plain / ours:6.2f}x  ({rounds})", flush=True)


if __name__ == "__main__":
    main()
