"""LLVM ends the process when an allocation fails, so it is only entered with memory to spare."""

import mmap

LIBRARY_BYTES = 192 << 20  # of address space, to map LLVM and run its initialisers
COMPILING_BYTES = 64 << 20
LOADING_BYTES = 8 << 20


def require_memory(byte_count: int, purpose: str) -> None:
    """Maps that much as an allocator would, and lets it go untouched."""
    try:
        mmap.mmap(-1, byte_count, access=mmap.ACCESS_COPY).close()
    except OSError:
        raise MemoryError(f"{byte_count >> 20} MiB must be free to {purpose}") from None
