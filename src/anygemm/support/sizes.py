"""Integer arithmetic on sizes: rounding up, and dividing a length into blocks."""

MAX_DIMENSIONS = 64  # the most axes that a NumPy array can have


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(count: int, unit: int) -> int:
    return count + -count % unit


def even_blocks(size: int, most: int, unit: int) -> int:
    """Returns a block size that divides `size` into nearly equal blocks of at most about `most`.

    The block size is rounded up to a multiple of `unit`, so it may exceed `most` by less than one unit.
    """
    return round_up(ceil_div(max(size, 1), ceil_div(max(size, 1), max(most, unit))), unit)


def power_of_two_above(count: int) -> int:
    """Returns the smallest power of two that is at least `count`."""
    return 1 << max(count - 1, 0).bit_length()
