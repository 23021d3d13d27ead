"""This module defines the built-in benchmark suites, which --suite selects. Most scale their sizes to the device."""

import itertools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

from anygemm.generators.family import Device
from anygemm.profiler.contraction_suite import ATTENTION, CHEMISTRY, NETWORKS
from anygemm.profiler.sweep import ShapeRow, einsum_shape

_LAYOUTS = list(itertools.product(("row", "col"), repeat=2))


class Suite(NamedTuple):
    shapes: list[ShapeRow]
    type: str = "f32"  # the type of any shape that states none, unless --A or --B is given
    other_kernels: tuple[str, ...] = ()  # the patterns of kernels to measure beside the default one


def _shape(m: int, n: int, k: int, type: str = "", layouts: tuple[str, ...] = (), **others: object) -> ShapeRow:
    typed = {"type": type} if type else {}
    return {"m": m, "n": n, "k": k, **typed, **dict(zip(("a_layout", "b_layout"), layouts, strict=False)), **others}


def _is_fast(device: Device) -> bool:
    """Whether the device is a large GPU, which needs larger problems to keep it busy."""
    return device.kind in ("cuda", "rocm")


def _quick(device: Device, seed: int) -> Suite:
    """Gives a first look: some problems that vendor libraries are good at, and some that they are not."""
    side, half = (4096, "f16") if _is_fast(device) else (1024, "f32") if device.kind == "cpu" else (512, "f32")
    shapes = [
        _shape(side, side, side, half),
        _shape(side - 1, side - 1, side - 1, half),
        _shape(16, 2048, 2048, half, ("row", "col")),
        _shape(64, 64, 32 * side, half),
        _shape(4, 4, 4, "f32", batch=50_000),
    ]
    others = ("f32", "bf16", "s8", "s32") if _is_fast(device) else ("f16", "bf16", "s8", "s32")
    return Suite(shapes + [_shape(side // 2, side // 2, side // 2, name) for name in others])


def _dot(device: Device, seed: int) -> Suite:
    """Covers 40 float16 sizes in all four layouts: squares, few columns, deep K and few rows."""
    sizes = [(s, s, s) for s in (128, 256, 384, 512, 768, 1024, 1280, 1536, 2048, 4096, 8192)]
    sizes += [(s, 16, s) for s in (256, 512, 768, 1024, 1280, 1536, 2048, 3072, 4096, 5120, 6144, 7168)]
    sizes += [(64, 64, k) for k in (4096, 8192, 16384, 32768, 65536, 131072)]
    sizes += [(127008, 768, 576)]
    sizes += [(m, s, s) for s in (2048, 4096) for m in (16, 32, 64, 128, 7000)]
    shapes = [_shape(*size, layouts=layouts) for size in sizes for layouts in _LAYOUTS]
    return Suite(shapes, "f16", ("best:triton.*",) if device.kind == "cuda" else ())


def _aligned(device: Device, seed: int) -> Suite:
    """Draws 100 shapes of the kind that models mostly run and vendor libraries are tuned for.

    They have 16-bit types, and their sides are multiples of 8, so that every row starts on a 16-byte boundary.
    """
    generator, longest = random.Random(seed), 10_000 if _is_fast(device) else 2000

    def side() -> int:
        return 8 * round(math.exp(generator.uniform(math.log(16), math.log(longest))) / 8)

    types = ("f16", "bf16")
    return Suite(
        [_shape(side(), side(), side(), generator.choice(types), generator.choice(_LAYOUTS)) for _ in range(100)]
    )


def _cliffs(device: Device, seed: int) -> Suite:
    """Looks for performance cliffs, by leaving the common case in size, layout, shape, batch, type or epilogue."""
    side, half = (4096, "f16") if _is_fast(device) else (512, "f32")
    cube = (side, side, side)
    shapes = [
        _shape(side - 1, side - 1, side - 1, half),
        _shape(side, 50257 if _is_fast(device) else 5027, 768, half, ("row", "col")),
        *(_shape(*cube, "s8", layouts) for layouts in _LAYOUTS),
        _shape(16, 4096, 4096, "s8", ("row", "col")),
        _shape(16, 4096, 4096, half),
        _shape(4096, 16, 4096, half),
        _shape(64, 64, 131072, half),
        _shape(4, 4, 4, "f32", batch=100_000),
        _shape(16, 16, 16, "f16", batch=100_000 if _is_fast(device) else 10_000),
        *(_shape(*cube, name) for name in ("f16", "s32", "s64")),
        _shape(*cube, "f32", precision="split"),
        _shape(2 * side, 3072, 768, "bf16", ("row", "col"), bias=True, activation="gelu_tanh"),
    ]
    return Suite(shapes)


def _llm(device: Device, seed: int) -> Suite:
    """Covers the linear layers of two decoder language models, for several numbers of tokens."""
    # Each model's width, key width, feed-forward width and vocabulary size.
    models = {"8B": (4096, 1024, 14336, 128256), "70B": (8192, 1024, 28672, 128256)}
    shapes = []
    for model, (width, keys, hidden, vocabulary) in list(models.items())[: 2 if _is_fast(device) else 1]:
        layers = {"qkv": (width + 2 * keys, width), "output": (width, width), "gate_up": (2 * hidden, width)}
        layers |= {"down": (width, hidden)} | ({"head": (vocabulary, width)} if _is_fast(device) else {})
        for (layer, (n, k)), tokens in itertools.product(layers.items(), (1, 16, 128, 4096)[: 3 + _is_fast(device)]):
            shapes.append(_shape(tokens, n, k, layouts=("row", "col"), labels=(("model", model), ("layer", layer))))
    return Suite(shapes, "bf16")


def _einsum(device: Device, seed: int) -> Suite:
    """Covers the contractions in `contraction_suite.py`, each in the type that its field uses most."""
    fields = (CHEMISTRY, "f64"), (NETWORKS, "cf32"), (ATTENTION, "bf16" if _is_fast(device) else "f32")
    shapes: list[ShapeRow] = []
    for field, type in fields:
        for subscripts, *sizes in field:
            # A list of sizes may serve several contractions, so drop the indices that this one lacks.
            own = "".join(each for each in sizes[_is_fast(device)] if not each.isalpha() or each in subscripts)
            shapes.append({**einsum_shape(subscripts, own), "type": type})
    return Suite(shapes)


# Each function takes the device and a seed, which only the random suites use.
SUITES: dict[str, Callable[[Device, int], Suite]] = {
    "quick": _quick,
    "dot": _dot,
    "aligned": _aligned,
    "cliffs": _cliffs,
    "llm": _llm,
    "einsum": _einsum,
}
