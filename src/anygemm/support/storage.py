"""Writes files so that a full disk, an error or Ctrl-C leaves what they held."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, or of the file that it links to, if the block ends well.

    Unless `durable`, it may not survive a power cut, and a kill may leave a draft behind.
    """
    with contextlib.suppress(FileNotFoundError):
        path.stat()  # `exists` would take a loop of links for no file
        if not path.is_file():
            raise OSError(errno.EINVAL, "it is not a regular file")
        if not os.access(path, os.W_OK):
            raise OSError(errno.EACCES, "it is read-only")
    path = Path(os.path.realpath(path))
    draft = path.with_name(f".anygemm-{os.urandom(8).hex()}.tmp")
    try:
        with _unnamed_file(draft) if durable else draft.open("x+b") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
            if not draft.exists():
                # A directory descriptor, which an absolute path ignores, makes Python call linkat and follow the link.
                os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _unnamed_file(draft: Path) -> BinaryIO:
    try:  # where a file can have no name until it is complete, not even a kill leaves one behind
        return open(os.open(draft.parent, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    except (AttributeError, OSError):
        return draft.open("x+b")


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """The system's own message would name a draft, or no file at all."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write to {path}: {error.strerror or error}") from None


def replace(path: Path, content: bytes) -> None:
    with blaming(path), replacing(path) as file:
        file.write(content)


def append(path: Path, content: bytes) -> None:
    """Adds all of it, or none."""
    with blaming(path), path.open("ab", buffering=0) as file:
        written = 0
        try:
            while written < len(content):  # a disk that fills up first takes what fits, and only then fails
                written += file.write(content[written:])
        except OSError:
            if written:
                file.truncate(file.tell() - written)
            raise
