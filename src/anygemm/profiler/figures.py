"""This module formats measurements for people to read."""

import math


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{figure(seconds * scale)} {unit}"


def figure(value: float) -> str:
    """Formats a positive number with at least three significant digits, and never with an exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def times(ratio: float) -> str:
    """Formats a ratio of speeds, such as 0.97x, 15.3x or 120x."""
    return f"{ratio:.2f}x" if ratio < 10 else f"{figure(ratio)}x"
