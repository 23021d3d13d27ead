"""Times searches and reduced products. Name the parts to run. The first three need faiss and scikit-learn.

cpu         Euclidean searches of normal random data
difficult   data with ties, or far from the origin, beside the best peer whose answer is right
metrics     Manhattan and Hamming distances, which also need PyTorch and SciPy
cuda        Euclidean searches and a logsumexp, beside PyTorch
bits        a Hamming search on CUDA, beside our own bfloat16 search of the unpacked bits

Each peer's index, or its norms of y, is built beforehand. Ours is timed on plain `y`, and in some parts on `pack(y)`.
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
    (500, 50_000, 768, 100), (20_000, 20_000, 8, 5), (1, 1000, 128, 10),
]  # fmt: skip
CUDA_SEARCHES = [(10_000, 10**6, 128, 10), (10**6, 1024, 128, 1), (64, 10**6, 768, 10), (4096, 200_000, 768, 100)]


def report(title, ours, peers, device="cpu", iterations=5):
    """Returns our speed over the best peer's, for each of ours."""
    timings = compare(ours | peers, device, Schedule(iterations=iterations, rounds=5))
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
    return report(title, ours, peers, iterations=500 if len(x) * y.size < 10**6 else 5)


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


def difficult_rows(count, seed, depth=64):
    """Yields each kind of data, with its name and metric."""
    random = np.random.default_rng(seed)
    normal = random.standard_normal((count, depth), "f4")
    yield "normal", normal, "euclidean"
    for metric in ("euclidean", "cosine"):
        yield "a tenth of the rows zero", normal * (random.random((count, 1)) > 0.1), metric
    years = np.column_stack([random.integers(1990, 2025, count), normal[:, 1:]]).astype("f4")
    yield "a column of years", years, "euclidean"
    yield "years, Fortran order", np.asfortranarray(years), "euclidean"
    yield "a column of years", years, "cosine"
    towns = np.array([[48.86, 2.35], [51.51, -0.13], [40.71, -74.01]])
    yield "three towns", (towns[random.integers(0, 3, count)] + 0.03 * normal[:, :2]).astype("f4"), "euclidean"
    for metric in ("euclidean", "cosine"):
        yield "sparse flags", (random.random((count, depth)) < 0.03).astype("f4"), metric
    distinct = np.random.default_rng(0).standard_normal((50, depth), "f4")
    yield "50 distinct rows", distinct[random.integers(0, 50, count)] + 0.1 * normal * (seed == 1), "euclidean"


def difficult(k=10):
    import faiss
    from scipy.spatial.distance import cdist
    from sklearn.metrics.pairwise import cosine_distances
    from sklearn.neighbors import NearestNeighbors
    from sklearn.preprocessing import normalize

    for (name, x, metric), (_, y, _) in zip(difficult_rows(500, 1), difficult_rows(50_000, 2), strict=True):
        index = (faiss.IndexFlatIP if metric == "cosine" else faiss.IndexFlatL2)(y.shape[1])
        prepare = normalize if metric == "cosine" else np.ascontiguousarray
        index.add(prepare(y))
        model = NearestNeighbors(algorithm="brute", metric=metric).fit(y)
        works = {
            "anygemm": lambda turn, x=x, y=y, metric=metric: ag.nearest(x, y, k, metric=metric),
            "faiss": lambda turn, x=x, index=index, prepare=prepare: index.search(prepare(x), k),
            "scikit-learn": lambda turn, x=x, model=model: model.kneighbors(x, k),
        }
        true = np.nan_to_num(cdist(x[:100], y, metric), nan=1)
        best = np.sort(true)[:, :k]
        right = {
            label: work
            for label, work in works.items()
            if np.allclose(np.take_along_axis(true, work(0)[1][:100], 1), best, rtol=1e-4, atol=1e-9)
        }
        require(right.pop("anygemm", None), name)
        if not right:  # both peers need float64 here
            model = NearestNeighbors(algorithm="brute", metric=metric).fit(y.astype("f8"))
            right = {"scikit-learn in float64": lambda turn, x=x, model=model: model.kneighbors(x.astype("f8"), k)}
        report(f"{name}, {metric}", {"anygemm": works["anygemm"]}, right)
    x = np.random.default_rng(0).standard_normal((1000, 4096), "f4")
    require(np.allclose(ag.distances(x, metric="cosine"), cosine_distances(x), atol=1e-5), "cosines")
    ours = {"anygemm": lambda turn: ag.distances(x, metric="cosine")}
    report("cosine distances 1000x1000x4096", ours, {"scikit-learn": lambda turn: cosine_distances(x)})


def metrics(k=10):
    import faiss
    import torch
    from scipy.spatial.distance import cdist

    random = np.random.default_rng(0)
    x, y = random.standard_normal((1000, 128), "f4"), random.standard_normal((20_000, 128), "f4")
    peers = {
        "PyTorch": lambda turn: torch.cdist(torch.from_numpy(x), torch.from_numpy(y), p=1),
        "SciPy": lambda turn: cdist(x, y, "cityblock"),
    }
    require(np.allclose(ag.distances(x, y, metric="manhattan"), peers["SciPy"](0)), title := "Manhattan distances")
    report(title, {"anygemm": lambda turn: ag.distances(x, y, metric="manhattan")}, peers, iterations=2)
    bits = random.integers(0, 256, (101_000, 128), np.uint8)
    for metric, index, queries, rows in (
        ("manhattan", faiss.IndexFlat(128, faiss.METRIC_L1), x, y),
        ("hamming", faiss.IndexBinaryFlat(1024), bits[:1000], bits[1000:]),
        ("hamming", faiss.IndexBinaryFlat(1024), bits[:1], bits[1000:]),
    ):
        index.add(rows)
        ours = {"anygemm": lambda turn, x=queries, y=rows, metric=metric: ag.nearest(x, y, k, metric=metric)}
        peers = {"faiss": lambda turn, x=queries, index=index: index.search(x, k)}
        title = f"{metric} {len(queries)}x{len(rows)}x128"
        require(np.allclose(ours["anygemm"](0)[0], peers["faiss"](0)[0]), title)
        report(title, ours, peers, iterations=100 if len(queries) == 1 else 5)


def bits(k=10):
    import torch

    torch.manual_seed(0)
    x, y = (torch.randint(256, (count, 128), dtype=torch.uint8, device="cuda") for count in (10_000, 10**6))
    shifts = torch.arange(8, dtype=torch.uint8, device="cuda")
    wide_x, wide_y = ((each[..., None] >> shifts & 1).flatten(1).bfloat16() for each in (x, y))
    ours = {"anygemm": lambda turn: ag.nearest(x, y, k, metric="hamming")}
    peers = {"unpacked": lambda turn: ag.nearest(wide_x, wide_y, k, metric="sqeuclidean")}
    require(ours["anygemm"](0)[1].equal(peers["unpacked"](0)[1]), "Hamming")
    report("hamming 10000x1000000x1024 bits", ours, peers, "cuda")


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
        {each.__name__: each for each in (cpu, difficult, metrics, cuda, bits)}[part]()
