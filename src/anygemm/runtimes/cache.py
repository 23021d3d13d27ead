"""Compiled binaries, kept on disk between processes."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

_DIGEST_SIZE = hashlib.sha256().digest_size


def cache_dir() -> Path:
    if chosen := os.environ.get("ANYGEMM_CACHE_DIR"):
        return Path(chosen).expanduser()
    return _users_cache_dir()


@functools.cache
def _users_cache_dir() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("anygemm", appauthor=False)


def write_atomically(path: Path, content: bytes) -> None:
    """Readers, and other writers, see the old file or the whole new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def cached_binary(key: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """What `build` returns, from disk if it is there. The key names the source, compiler version, flags and target."""
    name = hashlib.sha256(repr(tuple(key)).encode()).hexdigest()
    path = cache_dir() / "binaries" / name

    # A loader may crash on a damaged binary, so each entry starts with a checksum of its name and content.
    def checksum(binary: bytes) -> bytes:
        return hashlib.sha256(name.encode() + binary).digest()

    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_SIZE] == checksum(entry[_DIGEST_SIZE:]):
            return entry[_DIGEST_SIZE:]
    binary = build()
    with contextlib.suppress(OSError):  # an unwritable folder only costs time
        write_atomically(path, checksum(binary) + binary)
    return binary
