"""Times searches and reduced products. `cpu` needs faiss and scikit-learn, and `cuda` PyTorch.

Each peer's index, or its norms of y, is built beforehand. Ours is timed on plain `y`, and on `pack(y)`.
"""

import statistics
import sys

import numpy as np

import anygemm as ag
from anygemm.profiler.clock import Schedule
from anygemm.profiler.timing import compare

# Queries, rows, their width, and k.
CPU_SEARCHES = [
    (2000, 100_000, 128, 10), (100_000, 256, 64, 1), (1, 1_000_000, 128, 10), (16, 200_000, 384, 10),
    (500, 50_000, 768, 100), (20_000, 20_000, 8, 5),
]  # fmt: skip
CUDA_SEARCHES = [(10_000, 10**6, 128, 10), (10**6, 1024, 128, 1), (64, 10**6, 768, 10), (4096, 200_000, 768, 100)]


def report(title, ours, peers, device="cpu"):
    """Returns our speed over the best peer's, for each of ours."""
    timings = compare(ours | peers, device, Schedule(iterations=5, rounds=5))
    best = min(timings[name].seconds for name in peers)
    ratios = [best / timings[name].seconds for name in ours]
    times = "  ".join(f"{name} {each.seconds * 1e3:.4g} ms ±{each.spread:.0%}" for name, each in timings.items())
    print(f"{title:30}", *(f"{ratio:5.2f}x" for ratio in ratios), "", times, flush=True)
    return ratios


def our_searches(x, y, k):
    packed = ag.pack(y)
    return {"anygemm": lambda turn: ag.nearest(x, y, k), "packed": lambda turn: ag.nearest(x, packed, k)}


def require(is_right, title):
    if not is_right:
        sys.exit(f"{title}: the results differ")


def cpu_search(x, y, k):
    import faiss
    from sklearn.neighbors import NearestNeighbors

    index, model, ours = (
        faiss.IndexFlatL2(y.shape[1]),
        NearestNeighbors(algorithm="brute").fit(y),
        our_searches(x, y, k),
    )
    index.add(y)
    peers = {"faiss": lambda turn: index.search(x, k), "scikit-learn": lambda turn: model.kneighbors(x, k)}
    title, expected = f"{len(x)}x{len(y)}x{y.shape[1]}, k={k}", peers["scikit-learn"](0)[1]
    require(all((work(0)[1] == expected).mean() > 0.999 for work in ours.values()), title)
    return report(title, ours, peers)


def cpu():
    from sklearn.metrics import euclidean_distances

    normal = np.random.default_rng(0).standard_normal
    ratios = [cpu_search(normal((m, depth), "f4"), normal((n, depth), "f4"), k) for m, n, depth, k in CPU_SEARCHES]
    for name, column in zip(("anygemm", "packed"), zip(*ratios, strict=True), strict=True):
        print(f"{name}: geometric mean {statistics.geometric_mean(column):.2f}x, worst {min(column):.2f}x")
    x, y = normal((2, 2000, 128))
    require(np.allclose(ag.distances(x, y), euclidean_distances(x, y), rtol=1e-9), "distances")
    peers = {"scikit-learn": lambda turn: euclidean_distances(x, y)}
    report("float64 distances 2000x2000x128", {"anygemm": lambda turn: ag.distances(x, y)}, peers)


def cuda_search(x, y, k):
    import torch

    norms, ours = y.float().square().sum(1).to(y.dtype), our_searches(x, y, k)

    def in_chunks(elements):
        """It ranks bfloat16 scores, so its answers are only roughly right."""
        for rows in x.split(max(elements // len(y), 1)):
            scores = torch.addmm(norms, rows, y.T, alpha=-2)
            scores.min(1) if k == 1 else scores.topk(k, largest=False)

    title, expected = f"{len(x)}x{len(y)}x{y.shape[1]}, k={k}", torch.cdist(x[:32].double(), y.double())
    for work in ours.values():  # rows that all but tie may swap
        found = expected.gather(1, work(0)[1][:32])
        require(torch.allclose(found, expected.topk(k, largest=False)[0], rtol=1e-6, atol=0), title)
    report(
        title, ours, {f"chunks of 2^{bits}": lambda turn, bits=bits: in_chunks(1 << bits) for bits in (28, 30)}, "cuda"
    )


def cuda():
    import torch

    def normal(*shape):
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    torch.manual_seed(0)
    for m, n, depth, k in CUDA_SEARCHES:
        cuda_search(normal(m, depth), normal(n, depth), k)
    x, weight = normal(8192, 768), normal(50257, 768) / 16
    padded = torch.nn.functional.pad(weight, (0, 0, 0, -len(weight) % 64))  # cuBLAS is slow on an odd N
    reductions = {"eager": torch.logsumexp, "compiled": torch.compile(torch.logsumexp)}
    peers = {name: lambda turn, f=f: f((x @ padded.T)[:, : len(weight)], -1) for name, f in reductions.items()}
    ours = {"anygemm": lambda turn: ag.gemm(x, weight.T, reduce="logsumexp")}
    require(torch.allclose(ours["anygemm"](0), peers["eager"](0), rtol=0.02), "logsumexp")
    report("logsumexp 8192x50257x768", ours, peers, "cuda")


if __name__ == "__main__":
    for part in sys.argv[1:] or sys.exit(__doc__):
        {"cpu": cpu, "cuda": cuda}[part]()
