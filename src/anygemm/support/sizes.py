"""Arithmetic on sizes."""

MAX_DIMENSIONS = 64  # the most axes that a NumPy array can have


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return count + -count % unit


def even_blocks(size: int, most: int, unit: int) -> int:
    """A multiple of `unit` that cuts a length into blocks of much the same size, none much over `most`."""
    return round_up(ceil_div(max(size, 1), ceil_div(max(size, 1), max(most, unit))), unit)


def power_of_two_above(count: int) -> int:
    """The smallest that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
