"""This module shows on a terminal that kernels are being compiled, without Rich, which is slow to import."""

import contextlib
import os

COMPILING = "anygemm is compiling a kernel"

# The notice is written at the cursor, with line wrapping off, and the cursor is then put back. Other output therefore
# overwrites the notice, and erasing to the end of the line removes what is left of it.
_SHOW = f"\x1b7\x1b[?7l{COMPILING}...\x1b[?7h\x1b8".encode()
_ERASE = b"\x1b[K"
_STANDARD_ERROR = 2


def show_compiling(is_compiling: bool) -> None:
    """Shows or erases the notice, if standard error is a terminal that understands escape sequences."""
    if os.isatty(_STANDARD_ERROR) and os.environ.get("TERM", "dumb") != "dumb":
        with contextlib.suppress(OSError):  # a terminal that has hung up must not fail the product
            os.write(_STANDARD_ERROR, _SHOW if is_compiling else _ERASE)
