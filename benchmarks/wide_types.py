"""Times wide types beside the best that their users have, and measures the error of float64 `"split"` on hard data.

Name the parts to run: `cpu`, or on a CUDA GPU `integers` (needs CuPy), `floats` and `errors`, which all need PyTorch.
"""

import sys

import numpy as np

import anygemm as ag
from anygemm.profiler.timing import compare


def report(title, works, device):
    timings = compare({name: lambda turn, work=work: work() for name, work in works.items()}, device)
    ours = timings["anygemm"].seconds
    cells = (
        f"{name} {time * 1e3:.3f} ms ±{spread:.0%} ({time / ours:.2f}x)" for name, (time, spread) in timings.items()
    )
    print(f"{title:<34}", " | ".join(cells), flush=True)


def cpu(size=1024):
    random = np.random.default_rng(0)
    for dtype, high in (("i8", 1), ("i8", 1000), ("i8", 10**6), ("i8", None), ("i4", 1), ("i4", None)):
        limits = (0, high) if high else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        a, b = random.integers(*limits, (2, size, size), dtype, endpoint=True)
        works = {
            "anygemm": lambda a=a, b=b: ag.matmul(a, b),
            "not narrowed": lambda a=a, b=b: ag.matmul(a, b, kernel="cpu.blocked"),
        }
        if high:
            works["NumPy by float64"] = lambda a=a, b=b: (a.astype(float) @ b.astype(float)).astype(a.dtype)
        for work in works.values():
            np.testing.assert_array_equal(work()[:8], a[:8] @ b)
        report(f"{np.dtype(dtype)} {size}^3, " + (f"0 to {high}" if high else "full range"), works, "cpu")


def integers(size=4096):
    import cupy
    import torch

    for dtype in ("i2", "i4", "i8"):
        limits = np.iinfo(dtype)
        a, b = cupy.asarray(np.random.default_rng(0).integers(limits.min, limits.max, (2, size, size), dtype))

        def on_timed_stream(multiply, a=a, b=b):
            with cupy.cuda.Stream.from_external(torch.cuda.current_stream()):
                return multiply(a, b)

        assert (ag.matmul(a, b) == a @ b).all()
        works = {"anygemm": lambda: on_timed_stream(ag.matmul), "CuPy": lambda: on_timed_stream(cupy.matmul)}
        report(f"{np.dtype(dtype)} {size}^3", works, "cuda")


def floats():
    import torch

    for dtype, size in [(dtype, size) for dtype in (torch.float64, torch.complex128) for size in (2048, 4096, 8192)]:
        a, b = torch.randn(2, size, size, dtype=dtype, device="cuda")
        out = torch.empty_like(a)
        assert (ag.matmul(a, b, precision="split") - a @ b).abs().max() < 1e-15 * size
        works = {
            "anygemm": lambda a=a, b=b, out=out: ag.matmul(a, b, out=out, precision="split"),
            "cuBLAS": lambda a=a, b=b, out=out: torch.matmul(a, b, out=out),
        }
        report(f"{dtype} {size}^3", works, "cuda")


def errors(size=4096):
    import torch

    def normal(*shape):
        return torch.randn(shape or (size, size), dtype=torch.float64, device="cuda")

    torch.manual_seed(0)
    scales = torch.exp2(20 * normal(size))
    cases = {
        "normal": lambda: (normal(), normal()),
        "positive": lambda: (normal().abs(), normal().abs()),
        "lines scaled by 2^(20 z)": lambda: (normal() * scales[:, None], normal() * scales),
        "B inverts A": lambda: (a := normal(), a.inverse()),
        "a tenth of A not zero": lambda: (normal() * (normal() > 1.28), normal()),
        **{
            f"elements scaled by e^({f} z)": lambda f=f: normal(2, size, size) * (f * normal(2, size, size)).exp()
            for f in (0.5, 1, 4)
        },
        "K scaled by 2^(20 z), and back": lambda: (normal() * scales, normal() / scales[:, None]),
        "triangular": lambda: (normal().triu(), normal().tril()),
    }
    print(f"{size}^3. The largest error of 64 x 128 sums, in units of 2^-53 |a| @ |b|; and the time")
    for name, make in cases.items():
        a, b = make()
        rows, columns = slice(None, None, size // 64), slice(None, None, size // 128)
        left, right = (each.cpu().numpy().astype(np.longdouble) for each in (a[rows], b[:, columns]))
        exact, unit = left @ right, abs(left) @ abs(right) * 2.0**-53
        works = {"anygemm": lambda a=a, b=b: ag.matmul(a, b, precision="split"), "cuBLAS": lambda a=a, b=b: a @ b}
        found = [(abs(work()[rows, columns].cpu().numpy() - exact) / unit).max() for work in works.values()]
        report(f"{name:<32} ours {found[0]:6.2f} DGEMM {found[1]:6.2f} ", works, "cuda")


if __name__ == "__main__":
    for part in sys.argv[1:] or ["cpu"]:
        {each.__name__: each for each in (cpu, integers, floats, errors)}[part]()
