"""Writes files in such a way that a full disk, an error or Ctrl-C leaves their previous contents intact."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a temporary file, the *draft*, which atomically replaces `path` if the `with` block raises nothing.

    If `path` is a symbolic link, its target is replaced. Without `durable`, the new file may not survive a power cut,
    and a process that is killed may leave its draft behind.
    """
    with contextlib.suppress(FileNotFoundError):
        path.stat()  # raises on a loop of symbolic links, which `exists` would report as a missing file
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
                # Gives the unnamed file its name. Passing src_dir_fd makes Python call linkat, which follows the link
                # in /proc. The descriptor itself is ignored, because the path is absolute.
                os.link(f"/proc/self/fd/{file.fileno()}", draft, src_dir_fd=file.fileno())
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _unnamed_file(draft: Path) -> BinaryIO:
    """Opens a file with no name in the draft's folder, so that even a killed process leaves nothing behind.

    Where the system lacks O_TMPFILE, this creates `draft` itself.
    """
    try:
        return open(os.open(draft.parent, os.O_TMPFILE | os.O_RDWR, 0o666), "r+b")
    except (AttributeError, OSError):
        return draft.open("x+b")


@contextlib.contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Rewords an OSError to name `path`. The system's own message would name the draft, or no file at all."""
    try:
        yield
    except OSError as error:
        raise OSError(f"cannot write to {path}: {error.strerror or error}") from None


def replace(path: Path, content: bytes) -> None:
    with blaming(path), replacing(path) as file:
        file.write(content)


def append(path: Path, content: bytes) -> None:
    """Appends all of `content` to the file. If a write fails, the part that was already written is removed."""
    with blaming(path), path.open("ab", buffering=0) as file:
        written = 0
        try:
            while written < len(content):  # on a full disk, one write is short and only the next one fails
                written += file.write(content[written:])
        except OSError:
            if written:
                file.truncate(file.tell() - written)
            raise
