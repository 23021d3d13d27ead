"""The host's time for one warm call on CUDA tensors, beside PyTorch's: python benchmarks/host_time.py"""

import statistics
import time

import torch

import anygemm as ag

CALLS = 400  # few enough that the launch queue never fills
ROUNDS = 40


def microseconds(function, a, b):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        result = function(a, b)  # noqa: F841  (kept, as in real code, so that the next one has another address)
    return (time.perf_counter() - start) / CALLS * 1e6


def main():
    for size, dtype in ((128, torch.float16), (512, torch.bfloat16), (128, torch.float32)):
        a, b = (torch.randn(size, size, dtype=dtype, device="cuda") for _ in range(2))
        torch.testing.assert_close(ag.matmul(a, b), torch.mm(a, b), rtol=2e-2, atol=2e-2)
        rounds = [[microseconds(function, a, b) for function in (ag.matmul, torch.mm)] for _ in range(ROUNDS)]
        ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"{dtype} {size}^3: anygemm {ours:.2f} us, torch.mm {theirs:.2f} us, {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
