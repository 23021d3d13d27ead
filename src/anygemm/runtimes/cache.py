"""Compiled binaries, kept on disk between processes."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from anygemm.support import storage

MOST_BYTES = 512 << 20
_DIGEST_SIZE = hashlib.sha256().digest_size
_BLOCK = 4096  # a file takes whole ones

_room: dict[Path, int] = {}  # the bytes that this process may add to a folder before it looks again


def cache_dir() -> Path:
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
    """What `build` returns, from disk if it is there. The key names the source, compiler version, flags and target."""
    path = _path(key)

    # A loader may crash on a damaged binary, so each entry starts with a checksum of its name and content.
    def checksum(binary: bytes) -> bytes:
        return hashlib.sha256(path.name.encode() + binary).digest()

    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_SIZE] == checksum(entry[_DIGEST_SIZE:]):
            _mark_used(path)
            return entry[_DIGEST_SIZE:]
    binary = build()
    with contextlib.suppress(OSError):  # an unwritable folder only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with storage.replacing(path, durable=False) as file:
            file.write(checksum(binary) + binary)
        _room[path.parent] = _room.get(path.parent, 0) - len(binary) - _BLOCK
        if _room[path.parent] < 0:
            _room[path.parent] = _trim(path.parent)
    return binary


def _mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def _trim(folder: Path) -> int:
    """Removes the entries used longest ago, until a sixteenth of the limit is free. Returns that many bytes."""
    entries, room = [], MOST_BYTES // 16
    for path in folder.iterdir():
        with contextlib.suppress(OSError):  # another process has removed it
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size + -status.st_size % _BLOCK, path))
    excess = sum(size for _, size, _ in entries) + room - MOST_BYTES
    for _, size, path in sorted(entries):
        if excess <= 0:
            break
        with contextlib.suppress(OSError):
            path.unlink()
        excess -= size
    return room
