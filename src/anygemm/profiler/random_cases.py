"""This module draws the cases of `anygemm bench --random`, which searches for slow cases that nobody foresaw."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from anygemm.generators.family import Device
from anygemm.profiler.cases import SHORT_TYPES, OperandFormat
from anygemm.profiler.sweep import ShapeRow, case_of
from anygemm.support.sizes import power_of_two_above, round_up

_LONGEST_SIDE = 1 << 20
_LARGEST_BATCH = 4096


class _Range(NamedTuple):
    """The limits on the cases for one kind of device, chosen so that a call takes a few milliseconds at most."""

    types: dict[str, int]  # the relative odds of drawing each type
    side: int  # the usual limit on M, N and K
    flops: float  # the most operations in a case
    byte_count: float  # the most memory that a case's arrays may span


_HOST_TYPES = {"f32": 8, "f64": 5, "cf32": 2, "cf64": 2, "f16": 1, "bf16": 1, "s8": 1, "s32": 1, "bool": 1}
_CUDA_TYPES = {"f16": 4, "bf16": 4, "f32": 3, "tf32": 1, "f64": 3, "cf32": 2, "cf64": 2, "s8": 1}
_RANGES = {"cuda": _Range(_CUDA_TYPES, 16384, 2**38, 2**30)}
_HOST_RANGE = _Range(_HOST_TYPES, 4096, 2**32, 2**27)


def random_shapes(device: Device, count: int, seed: int) -> Iterator[ShapeRow]:
    """Draws `count` shapes.

    A seed gives the same shapes on every device of one kind, and a longer run starts with the shapes of a shorter one.
    """
    limits, generator = _RANGES.get(device.kind, _HOST_RANGE), random.Random(seed)
    types = {name: odds for name, odds in limits.types.items() if SHORT_TYPES[name] not in device.lacking}
    drawn = (_shape(generator, limits.side, *generator.choices([*types], [*types.values()])) for _ in itertools.count())
    return itertools.islice((shape for shape in drawn if _fits(shape, limits)), count)


def _fits(shape: ShapeRow, limits: _Range) -> bool:
    case = case_of(dict(shape))
    return case.flops <= limits.flops and sum(view.span[1] for view in case.arrays.values()) <= limits.byte_count


def _size(generator: random.Random, largest: int) -> int:
    """Draws a log-uniform size. One time in four it is rounded up, to a multiple of 8 or to a power of two."""
    size = int(math.exp(generator.uniform(0, math.log(largest + 1))))
    return generator.choices([size, round_up(size, 8), power_of_two_above(size)], [6, 1, 1])[0]


def _shape(generator: random.Random, side: int, type: str) -> ShapeRow:
    """Draws one shape: 15% have one side that may be very long, 10% are A @ A.T, 30% draw a batch, 20% have a bias."""
    sizes = [_size(generator, side) for _ in "mnk"]
    if generator.random() < 0.15:
        sizes[generator.randrange(3)] = _size(generator, _LONGEST_SIDE)
    (m, n, k), symmetric = sizes, generator.random() < 0.1
    batch = _size(generator, _LARGEST_BATCH) if generator.random() < 0.3 else 1
    shared = generator.choice(["a", "b", None]) if batch > 1 and not symmetric else None
    a = _operand(generator, type, m, k, shared == "a")
    b = _operand(generator, type, k, n, shared == "b")
    bias = generator.random() < 0.2 and type != "bool"
    return {"m": m, "n": n, "k": k, "batch": batch, "a": a, "b": b, "bias": bias, "symmetric": symmetric}


def _operand(generator: random.Random, type: str, rows: int, columns: int, shared: bool) -> OperandFormat:
    """Draws an operand's layout and strides.

    Most operands are contiguous. The rest are a slice of a slightly wider array, a slice of an array whose width is a
    power of two, or every other element of an array.
    """
    layout = generator.choice(["row", "col"])
    length = columns if layout == "row" else rows
    wider, power = length + generator.randint(1, 64), power_of_two_above(length) << generator.randint(1, 3)
    ld, step = generator.choices([(0, 1), (wider, 1), (power, 1), (0, 2)], [33, 3, 3, 1])[0]
    return OperandFormat(type, layout, ld, step, shared)
