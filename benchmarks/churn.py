"""Memory and caches over many calls of changing shapes: python benchmarks/churn.py [DEVICE [CALLS]]"""

import resource
import sys
import time

import numpy as np

import anygemm as ag
from anygemm.call import cache
from anygemm.runtimes.cache import cache_dir


def main(device="cpu", calls="100000"):
    random, calls = np.random.default_rng(0), int(calls)
    pool = random.integers(-3, 4, (200, 200)).astype(np.float32)
    start = time.perf_counter()
    for call in range(1, calls + 1):
        m, n, k = random.integers(1, 200, 3)
        a, b = pool[:m, :k].copy(), pool[:k, :n].copy()
        result = ag.gemm(a, b, alpha=2.0, device=device) / 2 if call % 2 else ag.matmul(a, b, device=device)
        assert result[-1, -1] == a[-1] @ b[:, -1]
        if call % (calls // 10) == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            binaries = len(list(cache_dir().glob("binaries/*")))
            elapsed = time.perf_counter() - start
            print(f"{call:7} calls {elapsed:6.1f} s: {peak:.0f} MiB, {len(cache.plans)} plans, {binaries} binaries")


if __name__ == "__main__":
    main(*sys.argv[1:])
