"""One layer meets 60 new numbers of rows, with an empty cache: python benchmarks/new_rows.py [N K [MOST_ROWS]]"""

import os
import random
import sys
import tempfile
import time

import torch

from anygemm.torch import Linear


def seconds(layer, inputs):
    torch.cuda.synchronize()
    start = time.perf_counter()
    results = [layer(x) for x in inputs]
    torch.cuda.synchronize()
    return time.perf_counter() - start, results


@torch.no_grad()
def main(n=4096, k=4096, most_rows=4096):
    theirs, ours = (cls(k, n, device="cuda", dtype=torch.bfloat16) for cls in (torch.nn.Linear, Linear))
    ours.load_state_dict(theirs.state_dict())
    counts = random.Random(n + k).sample(range(1, most_rows + 1), 60)
    inputs = [torch.randn(rows, k, device="cuda", dtype=torch.bfloat16) for rows in counts]
    (peer, expected), (own, results) = seconds(theirs, inputs), seconds(ours, inputs)
    torch.testing.assert_close(results, expected, rtol=2e-2, atol=2e-2)
    print(f"{k} to {n}, up to {most_rows} rows: {own:.2f} s, PyTorch {peer:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ.update(ANYGEMM_CACHE_DIR=folder, CUDA_CACHE_DISABLE="1")  # NVRTC has a cache of its own
        main(*map(int, sys.argv[1:]))
