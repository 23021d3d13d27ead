"""Times a float64 product after a NumPy call whose threads are still spinning.

python benchmarks/between_numpy.py [SIZE]
"""

import statistics
import sys
import time

import numpy as np

import anygemm as ag

CALLS, ROUNDS = 12, 9


def seconds(between, multiply):
    """Of one product, and of one turn of the whole loop."""
    products, start = [], time.perf_counter()
    for _ in range(CALLS):
        between()
        before = time.perf_counter()
        multiply()
        products.append(time.perf_counter() - before)
    return statistics.fmean(products), (time.perf_counter() - start) / CALLS


def main(n=700):
    a, b, out = np.random.default_rng(0).standard_normal((3, n, n))
    definite = a @ a.T + n * np.eye(n)
    np.testing.assert_allclose(ag.matmul(a, b), a @ b, atol=1e-9)
    calls = {"nothing": lambda: None, "cholesky": lambda: np.linalg.cholesky(definite), "@": lambda: a @ b}
    for name, between in calls.items():
        ratios = []
        for _ in range(ROUNDS):
            theirs = seconds(between, lambda: np.matmul(a, b, out))
            time.sleep(0.2 * (name == "nothing"))
            ratios.append(np.divide(theirs, seconds(between, lambda: ag.matmul(a, b, out))))
        low, middle, high = np.quantile(ratios, [0.25, 0.5, 0.75], axis=0)
        product = f"{middle[0]:.2f}x ({low[0]:.2f} to {high[0]:.2f})"
        print(f"after {name:9} the product {product}, the whole loop {middle[1]:.2f}x")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
