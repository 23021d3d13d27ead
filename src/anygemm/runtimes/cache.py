"""This module keeps compiled binaries on disk, so that later processes need not compile them again.

Each binary is one file, named by a hash of its key. When the folder outgrows its limit, the least recently used files
are removed.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from anygemm.runtimes.compile_notice import compiling
from anygemm.support import storage

MOST_BYTES = 512 << 20  # the limit on the size of the folder
_DIGEST_SIZE = hashlib.sha256().digest_size
_DISK_BLOCK = 4096  # a file is assumed to take a whole number of blocks of this many bytes

_room: dict[Path, int] = {}  # for each folder, the bytes that this process may add before it trims the folder again


def cache_dir() -> Path:
    """Returns the folder for binaries and for the tuning file: ANYGEMM_CACHE_DIR, or else the user's cache folder."""
    if chosen := os.environ.get("ANYGEMM_CACHE_DIR"):
        return Path(chosen).expanduser()
    return _users_cache_dir()


@functools.cache
def _users_cache_dir() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("anygemm", appauthor=False)


def _path(key: Sequence[str]) -> Path:
    return cache_dir() / "binaries" / hashlib.sha256(repr(tuple(key)).encode()).hexdigest()


def is_cached(key: Sequence[str]) -> bool:
    return os.path.exists(_path(key))


def cached_binary(key: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """Returns the binary for `key` from disk, or else calls `build` and stores what it returns.

    The key must name all that the binary depends on: the source, the compiler's version, the flags and the target.
    """
    path = _path(key)

    # A loader may crash on a damaged binary, so each entry starts with a checksum of its name and content.
    def checksum(binary: bytes) -> bytes:
        return hashlib.sha256(path.name.encode() + binary).digest()

    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_SIZE] == checksum(entry[_DIGEST_SIZE:]):
            _mark_used(path)
            return entry[_DIGEST_SIZE:]
    with compiling():
        binary = build()
    with contextlib.suppress(OSError):  # an unwritable folder only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with storage.replacing(path, durable=False) as file:
            file.write(checksum(binary) + binary)
        _room[path.parent] = _room.get(path.parent, 0) - len(binary) - _DISK_BLOCK
        if _room[path.parent] < 0:
            _room[path.parent] = _trim(path.parent)
    return binary


def _mark_used(path: Path) -> None:
    """Updates the file's modification time, by which `_trim` tells which entries are in use."""
    with contextlib.suppress(OSError):
        os.utime(path)


def _trim(folder: Path) -> int:
    """Removes the least recently used entries until a sixteenth of the limit is free. Returns that sixteenth."""
    entries, room = [], MOST_BYTES // 16
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another process may have removed the file
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size + -status.st_size % _DISK_BLOCK, path))
    excess = sum(size for _, size, _ in entries) + room - MOST_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            path.unlink()
        excess -= size
    return room
