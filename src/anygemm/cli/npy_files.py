"""This module reads and writes .npy files through memory maps, so that they may be larger than memory."""

import contextlib
import errno
import io
import math
import mmap
import os
import shutil
import stat
import tokenize
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from anygemm.core.views import View
from anygemm.support import dtypes, storage

_WRITE_BYTES = 8 << 20  # finished output is handed to the disk in multiples of this
_UNNAMED_TYPE = "holds raw bytes, because .npy cannot name types such as bfloat16 and float8; save it as float32"


def map_array(path: Path) -> NDArray[Any]:
    """Maps the array in a .npy file, read-only. Only the header is read at this point."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise ValueError(f"{path} is not a regular file")
    with path.open("rb") as file:
        if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
            raise ValueError(f"{path} is not a .npy file")
        file.seek(0)
        try:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, is_fortran, dtype = read_header(file)
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
            if "'<f1'" in str(error):  # NumPy writes this for float8_e5m2, and cannot read it
                raise ValueError(f"{path} {_UNNAMED_TYPE}") from None
            raise ValueError(f"{path} has a truncated or damaged .npy header") from None
        if dtype.hasobject:
            raise ValueError(f"{path} holds pickled objects, which are never loaded")
        if dtype.kind == "V" and not dtype.names:
            raise ValueError(f"{path} {_UNNAMED_TYPE}")
        if dtypes.native(dtype) not in dtypes.ALL:
            raise ValueError(f"{path} has the type {dtype}, which no kernel multiplies")
        if min(shape, default=0) < 0:
            raise ValueError(f"{path} has a damaged .npy header, with the shape {shape}")
        start = file.tell()  # on Windows, mapping a file moves its position
        needed, held = math.prod(shape) * dtype.itemsize, os.fstat(file.fileno()).st_size - start
        if held < needed:
            raise ValueError(f"{path} is truncated: {dtype}{list(shape)} takes {needed} bytes, and it has {held}")
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(shape, dtype, pages, start, order="F" if is_fortran else "C")


@contextlib.contextmanager
def new_array(path: Path, view: View) -> Iterator[tuple[NDArray[Any], Callable[[int], None]]]:
    """Creates a .npy file, and yields an array that is mapped onto it and a function `write_behind`.

    Call `write_behind(n)` once the array's first n bytes are final. They are then written to disk while the rest is
    computed. If a page were written any sooner, it would be written again for every block of the result that touches
    it.
    """
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": view.dtype.str, "fortran_order": False, "shape": view.shape})
    size = header.tell() + view.span[1]
    try:
        with contextlib.ExitStack() as files:
            descriptor = files.enter_context(storage.replacing(path)).fileno()
            thread = files.enter_context(ThreadPoolExecutor(1, "anygemm-write"))
            _reserve(descriptor, size, path.resolve().parent)
            pages = files.enter_context(mmap.mmap(descriptor, size))  # Windows renames no file that is mapped
            pages.write(header.getvalue())
            written = 0

            def write_behind(finished: int) -> None:
                nonlocal written
                start, written = written, max(written, finished - finished % _WRITE_BYTES)
                if start < written and hasattr(os, "posix_fadvise"):
                    # Unmap the newly finished pages and start writing them. Pages that were written earlier leave the
                    # page cache, which makes room for the next part of the result.
                    pages.madvise(mmap.MADV_DONTNEED, start, written - start)
                    with contextlib.suppress(RuntimeError):  # if no thread can start, the final flush writes them
                        thread.submit(os.posix_fadvise, descriptor, 0, written, os.POSIX_FADV_DONTNEED)

            yield np.ndarray(view.shape, view.dtype, pages, header.tell()), write_behind
            pages.flush()
    except OSError as error:
        raise OSError(f"cannot write {size} bytes to {path}: {error.strerror}") from None


def _reserve(descriptor: int, size: int, folder: Path) -> None:
    """Claims the file's disk space in advance, because a disk that fills up under a mapped file kills the process."""
    if size > shutil.disk_usage(folder).free:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, 0, size)
    else:
        os.ftruncate(descriptor, size)
