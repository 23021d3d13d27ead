"""The measurements behind docs/speed/scaling.md. Results are checked, and times are medians of interleaved rounds."""

import contextlib
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import typer

import anygemm as ag
from anygemm.cli.multiply import parse_bytes
from anygemm.profiler.check import check_product
from anygemm.profiler.timing import Timing
from anygemm.runtimes.registry import runtime_for

app = typer.Typer(help=__doc__, add_completion=False, pretty_exceptions_enable=False)


def race(works, rounds):
    samples = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            began = time.perf_counter()
            work()
            samples[name].append(time.perf_counter() - began)
    for name, times in samples.items():
        print(f"{name}: {np.median(times):.3f} s ({min(times):.3f} to {max(times):.3f})")
    return {name: Timing.of(times).seconds for name, times in samples.items()}


def fill(array, seed):
    """Each row is another stretch of one random sequence: as good for timing as fresh numbers, and far quicker."""
    random, (rows, columns) = np.random.default_rng(seed), array.shape
    values = random.standard_normal(columns + 64 * rows) * (100 if array.dtype.kind == "i" else 1)
    array[...] = np.lib.stride_tricks.sliding_window_view(values.astype(array.dtype), columns)[::64][:rows]
    return array


def verify(result, a, b):
    """Checks 64 rows by 64 columns, spread over the whole result."""
    rows, columns = (np.linspace(0, size - 1, 64).astype(int) for size in result.shape)
    verdict = check_product(result[np.ix_(rows, columns)], a[rows], b[:, columns])
    assert verdict, verdict.message


def show_blocks(plan):
    print(*(line for line in str(plan).splitlines() if line.startswith(("kernel", "blocks", "copies"))), sep="\n")


def private_bytes(process):
    """Resident memory that no file backs, and the size that RLIMIT_DATA counts."""
    fields = dict(line.split(":") for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
    return [int(fields.get(name, "0").split()[0]) << 10 for name in ("RssAnon", "VmData")]


@app.command()
def make_files(folder: Path, m: int, n: int, k: int, dtype: str = "float32"):
    """Writes the operands that `files` multiplies."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (name, shape) in enumerate({"a.npy": (m, k), "b.npy": (k, n)}.items()):
        fill(np.lib.format.open_memmap(folder / name, "w+", dtype, shape), seed).flush()


@app.command()
def files(folder: Path, memory: str = "256MiB", allowance: str = "192MiB"):
    """`anygemm multiply`, from cold files to a synced one, capped at MEMORY + ALLOWANCE, against a call in memory."""
    cap, peaks = parse_bytes(memory) + parse_bytes(allowance), []
    a, b = np.load(folder / "a.npy"), np.load(folder / "b.npy")
    ag.matmul(a[:1024], b[:, :1024])
    for name in ("a.npy", "b.npy"):
        with open(folder / name) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def multiply():
        command = [sys.executable, "-m", "anygemm", "multiply", "a.npy", "b.npy", "-o", "c.npy", "--memory", memory]
        with subprocess.Popen(
            command, cwd=folder, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
        ) as process:
            while process.poll() is None:
                peaks.append(private_bytes(process))
                time.sleep(0.05)
        assert process.returncode == 0

    times = race({"files": multiply, "in memory": lambda: ag.matmul(a, b)}, 1)
    verify(result := np.load(folder / "c.npy", mmap_mode="r"), a, b)
    show_blocks(ag.plan(a, b, memory=parse_bytes(memory)))
    resident, mapped = np.max(peaks, axis=0) >> 20
    print(f"files of {(a.nbytes + b.nbytes + result.nbytes) >> 20} MiB: {times['in memory'] / times['files']:.2f}x")
    print(f"private memory: {resident} MiB resident, {mapped} MiB mapped, under a cap of {cap >> 20} MiB")


@contextlib.contextmanager
def local_cluster(count):
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=count, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        yield client


def finished(client, lazy, **options):
    """Computes an array and leaves it on the workers."""
    from distributed import wait

    held = client.persist(lazy, **options)
    wait(held)
    return held


def random_operands(client, size, chunk, dtype, **options):
    import dask.array as da

    def random(seed):
        values = da.random.default_rng(seed).random((size, size), np.float32, chunks=chunk)
        return finished(client, (200 * values - 100).astype(dtype), **options)

    return random(0), random(1)


def verify_chunked(result, a, b):
    step = len(result) // 64
    verify(result[::step, ::step].compute(), a[::step].compute(), b[:, ::step].compute())


@app.command()
def dask(size: int, chunk: int, dtype: str = "float32", rounds: int = 7):
    """Against Dask's own `a @ b`, on a LocalCluster of two workers that hold the operands and keep the result."""
    with local_cluster(2) as client:
        a, b = random_operands(client, size, chunk, dtype)
        verify_chunked(finished(client, ag.matmul(a, b)), a, b)
        finished(client, a[:64] @ b[:, :64])
        works = {"anygemm": lambda: finished(client, ag.matmul(a, b)), "Dask": lambda: finished(client, a @ b)}
        times = race({name: released(client, work) for name, work in works.items()}, rounds)
    print(f"{times['Dask'] / times['anygemm']:.2f}x")


def released(client, work):
    """Waits for the workers to drop the result as well, so that the next round cannot reuse it."""

    def run():
        name = work().name
        while client.run_on_scheduler(lambda dask_scheduler: name in dask_scheduler.task_groups):
            time.sleep(0.002)

    return run


@app.command()
def workers(size: int = 6144, chunk: int = 768, most: int = 16, rounds: int = 2):
    """The same float32 product on 1, 2, 4 and more one-thread workers. One or two workers get one round."""
    with local_cluster(most) as client:
        names = list(client.nthreads())
        client.run(lambda: ag.matmul(*[np.ones((chunk, chunk), np.float32)] * 2).shape)
        counts, times = [1 << shift for shift in range(most.bit_length())], {}
        for count in reversed(counts):
            chosen = {"workers": names[:count], "allow_other_workers": False, "optimize_graph": False}
            a, b = random_operands(client, size, chunk, "float32", **chosen)
            if count == most:
                verify_chunked(finished(client, ag.matmul(a, b), **chosen), a, b)
            before = received(client)
            work = released(client, lambda a=a, b=b, chosen=chosen: finished(client, ag.matmul(a, b), **chosen))
            times |= race({count: work}, repeats := min(rounds, max(count // 2, 1)))
            print(f"  {(received(client) - before) // repeats >> 20} MiB sent between workers")
            del a, b, work
    for count in counts:
        print(
            f"{count}: {2 * size**3 / times[count] / 1e9:.0f} GFLOP/s, efficiency {times[1] / times[count] / count:.2f}"
        )


def received(client):
    return sum(client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values())


@app.command()
def stream(size: int = 32768, memory: str = "2GiB", rounds: int = 5):
    """Host float16 operands through a CUDA device, against its time to multiply them and its time to copy them."""
    from anygemm.runtimes.cuda.transfers import Lane

    runtime, budget, shape = runtime_for("cuda"), parse_bytes(memory), (size, size)
    a, b, out = fill(np.empty(shape, "f2"), 0), fill(np.empty(shape, "f2"), 1), np.empty(shape, "f2")
    with runtime.context:
        lanes = [Lane(a.nbytes) for _ in range(3)]
    pinned = [lane.staging(shape, a.dtype) for lane in lanes]
    pinned[0][...], pinned[1][...] = a, b
    resident = [ag.to_device(array, "cuda") for array in pinned]
    places = [array._address for array in resident]

    def compute():
        ag.matmul(*resident)
        ag.synchronize("cuda")

    def copy_once(*arrays):
        lhs, rhs, result = (array.reshape(-1).view(np.uint8) for array in arrays)
        runtime.upload(places[0], lhs, runtime.stream)
        runtime.upload(places[1], rhs, runtime.stream)
        runtime.download(result, places[2], runtime.stream)

    options = {"device": "cuda", "memory": budget}
    show_blocks(ag.plan(a, b, **options))
    verify(ag.matmul(a, b, out, **options), a, b)
    verify(ag.matmul(*pinned, **options), a, b)
    compute()
    race({"copying each matrix once, pageable": lambda: copy_once(a, b, out)}, 1)
    works = {
        "compute": compute,
        "copying each matrix once, pinned": lambda: copy_once(*pinned),
        "streamed, pinned": lambda: ag.matmul(*pinned, **options),
        "streamed, pageable": lambda: ag.matmul(a, b, out, **options),
        "streamed, pageable, new result": lambda: ag.matmul(a, b, **options),
    }
    race(works, rounds)


if __name__ == "__main__":
    app()
