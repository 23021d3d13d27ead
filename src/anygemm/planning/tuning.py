"""Reads and writes tuning files, which record the kernel that was measured fastest for a kind of problem and device.

A tuning file holds one JSON object on each line, and a later line overrides an earlier one. Each entry is appended
whole, under a lock, so several tuners may run at once and an interrupted tuner keeps what it has found.

Sizes are rounded up to *buckets*, so one entry serves all problems of about the same size.
"""

import functools
import json
import math
import os
import re
import time
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from anygemm.core.problem import Problem
from anygemm.generators.family import Device
from anygemm.runtimes.cache import cache_dir
from anygemm.support import dtypes, storage

FORMAT = 1  # the version of the file format, which each line states


class Entry(NamedTuple):
    device: str  # see `device_key`
    problem: str  # see `problem_key`
    kernel: str  # the kernel's name, with its parameters


def tuned_kernel(problem: Problem, device: Device) -> str | None:
    """Returns the name of the kernel that the user's tuning file holds for the problem, or None."""
    # Choosing a kernel by shape would make a row's bits depend on M, and a key does not describe the other features.
    if problem.batch_invariant or problem.ends or problem.b_parts or problem.records or problem.norm:
        return None
    tuned = _table().get(device_key(device))
    return tuned.get(problem_key(problem)) if tuned else None


def covers_work_under(multiply_adds: int, device: Device) -> bool:
    """Whether the user has tuned a bucket that may hold a problem of at most this many multiply-adds."""
    keys = _table().get(device_key(device), ())
    buckets = [found.groups() for key in keys if (found := re.search(r" (\d+)x(\d+)x(\d+)x(\d+)", key))]
    # Every nonzero size in a bucket is more than 2/3 of the bucket's own size.
    return any(math.prod(float(size) * 2 / 3 for size in sizes) <= multiply_adds for sizes in buckets)


def user_path() -> Path:
    return cache_dir() / "tuning.jsonl"


def device_key(device: Device) -> str:
    return f"{device.kind} {device.architecture} {device.name}"


def problem_key(problem: Problem) -> str:
    """Returns the types, layouts, alignments and bucketed sizes, as in `float16:row:16 ... ieee 1x4096x96x4096`."""
    matrices = " ".join(f"{each.dtype.name}:{each.layout}:{each.line_alignment}" for each in problem.matrices[:3])
    sizes = "x".join(str(bucket(size)) for size in (problem.batch_count, problem.m, problem.n, problem.k))
    return f"{matrices} {problem.algebra or problem.precision} {sizes}{_epilogue_key(problem)}"


def _epilogue_key(problem: Problem) -> str:
    """Returns the epilogue's operations, its bucketed length and its operands' shapes.

    An example is ` then add,maximum,operand:6 float32:1xN`. The key is empty for an epilogue that only converts the
    sums, since the types in the problem's key already imply that.
    """
    nodes = problem.epilogue.nodes
    saturates = problem.out.dtype in dtypes.INTEGERS and not dtypes.is_exact(problem.accumulator)
    converting = {"sum", "cast", "constant", *(("rint", "minimum", "maximum") * saturates)}
    if not (operations := sorted({node.op for node in nodes} - converting)):
        return ""
    operands = [
        f" {each.dtype.name}:{'M' if each.strides[2] else 1}x{'N' if each.strides[3] else 1}"
        for each in problem.operands
    ]
    return f" then {','.join(operations)}:{bucket(len(nodes))}{''.join(operands)}"


def bucket(size: int) -> int:
    """Returns the least of 1, 2, 3, 4, 6, 8, 12, 16, 24, ... that is at least `size`."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def read(path: Path) -> list[Entry]:
    """Returns a file's entries, except those that are overridden. A damaged line raises a ValueError that names it."""
    entries = {}
    for number, line in enumerate(_settled_content(path).splitlines(), 1):
        if line.strip():
            entry = _parse(line, f"tuning file {path}, line {number}")
            entries[entry.device, entry.problem] = entry
    return list(entries.values())


def _settled_content(path: Path) -> bytes:
    """Returns the file's bytes, once they end with a newline or have stopped changing.

    An unfinished last line may be one that another tuner is still writing.
    """
    earlier, content = b"", path.read_bytes()
    while content != earlier and not content.endswith(b"\n"):
        time.sleep(0.2)
        earlier, content = content, path.read_bytes()
    return content


def _parse(line: bytes, place: str) -> Entry:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise ValueError(f"{place}: damaged, as it is not JSON") from None
    match record:
        case {"format": int(version)} if version != FORMAT:
            raise ValueError(f"{place}: it has format {version}, and this version of anygemm reads format {FORMAT}")
        case {"format": int(), "device": str(device), "problem": str(problem), "kernel": str(kernel)}:
            return Entry(device, problem, kernel)
    raise ValueError(f"{place}: damaged, as it needs a format, a device, a problem and a kernel")


def append(path: Path, entries: Iterable[Entry]) -> None:
    """Adds entries to a file. Raises ValueError, and leaves the file alone, if it is damaged."""
    from filelock import FileLock

    lines = "".join(json.dumps({"format": FORMAT, **entry._asdict()}) + "\n" for entry in entries)
    with storage.blaming(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        # The lock lies beside the real file, so tuners that reach the file by different symbolic links share it.
        lock = FileLock(f"{os.path.realpath(path)}.lock").acquire()
    with lock:
        if path.exists():
            read(path)
            if path.read_bytes()[-1:] not in (b"", b"\n"):
                lines = "\n" + lines
        storage.append(path, lines.encode())


def _migrated(kernel: str) -> str:
    """Returns a stored kernel name with its parameters' current spellings.

    Files of format 1 may call `split_k` either `slices` or `splits`, and may give `cuda.wgmma` a parameter `realign`,
    which that kernel does not have.
    """
    kernel = re.sub(r":(slices|splits)=", ":split_k=", kernel)
    return re.sub(r":realign=[01]", "", kernel) if kernel.startswith("cuda.wgmma:") else kernel


def _table() -> dict[str, dict[str, str]]:
    """Returns the user's tuning: a kernel's name, by device key and then by problem key."""
    path = user_path()
    try:
        status = path.stat()
    except OSError:
        return {}
    return _load_table(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=4)
def _load_table(path: Path, *_version: int) -> dict[str, dict[str, str]]:
    """Reads the table. `_version` is only part of the cache's key, so that a file that changes is read again."""
    table: dict[str, dict[str, str]] = {}
    try:
        for entry in read(path):
            table.setdefault(entry.device, {})[entry.problem] = _migrated(entry.kernel)
    except (OSError, ValueError) as error:
        warnings.warn(f"{error}; the file is ignored", RuntimeWarning, stacklevel=2)
    return table
