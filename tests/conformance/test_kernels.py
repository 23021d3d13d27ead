"""Every kernel of every device that is present. A kernel joins by being listed."""

import contextlib
import functools
import itertools
from typing import NamedTuple

import numpy as np
import pytest

import anygemm as ag
from anygemm.call.cache import plan_for
from anygemm.call.operation import Call
from anygemm.core.options import Options
from anygemm.ops.matmul.operation import Matmul
from anygemm.planning.choice import candidates
from anygemm.support import dtypes
from anygemm.support.errors import UnsupportedError
from tests.support import (
    LAYOUTS,
    Guarded,
    assert_product,
    dense_kernels,
    exact_product,
    guarded_product,
    natural_result,
    random_values,
    small_integers,
)

DEVICES = {device.kind: device for device in reversed(ag.devices())}
KERNELS = {f"{kind}-{kernel}": (kind, kernel) for kind in reversed(DEVICES) for kernel in dense_kernels(kind)}
every_kernel = pytest.mark.parametrize(("device", "kernel"), KERNELS.values(), ids=KERNELS)
PRODUCTION = {name: pair for name, pair in KERNELS.items() if pair[1].automatic or pair[1].rung is None}
production_kernels = pytest.mark.parametrize(("device", "kernel"), PRODUCTION.values(), ids=PRODUCTION)

# batch, M, N, K. The later ones are for kernels that take only thin or tiny matrices.
SHAPES = [(2, 72, 136, 208), (2, 3, 136, 208), (2, 1, 136, 208), (300, 4, 4, 4), (300, 16, 16, 16)]
TYPES = [(dtypes.FLOAT32, "ieee"), (dtypes.FLOAT16, "ieee"), (dtypes.FLOAT32, "tf32"), (dtypes.FLOAT32, "split")]
TYPES += [(dtype, "ieee") for dtype in dtypes.ALL if dtype not in (dtypes.FLOAT32, dtypes.FLOAT16)]
EDGES = [edge + shift for edge in (8, 16, 32, 64, 128, 256) for shift in (-1, 0, 1)]


class Refusals(NamedTuple):
    """The most cases of each test that a kernel may refuse."""

    layouts: int = 0  # of 4
    edges: int = 0  # of 21
    types: int = 0  # of 19
    epilogues: int = 0  # of 1


# Any other kernel takes every case.
REFUSALS = {
    "cpu.axpy": Refusals(edges=1),
    "cpu.first_true": Refusals(types=18, epilogues=1),
    # It unrolls up to a number of instructions, so narrower vectors reach fewer shapes.
    "cpu.tiny": {64: Refusals(edges=14), 32: Refusals(edges=18), 16: Refusals(edges=19, types=1)}[
        DEVICES["cpu"].isa.vector_bytes
    ],
    "triton.pointer": Refusals(types=2),
    "triton.tma": Refusals(types=12),
    "cuda.wgmma": Refusals(types=10),
    "cuda.mma": Refusals(types=6),
    **{f"{kind}.dot4": Refusals(types=17) for kind in ("cuda", "opencl", "webgpu")},
    **{f"webgpu.{name}": Refusals(types=5) for name in ("direct", "blocked")},
}


def refusals_of(kernel):
    return REFUSALS.get(str(kernel), Refusals())


def takes(device, kernel, shape, dtype, precision="ieee", layouts=("row", "col")):
    batch, m, n, k = shape
    a, b = (
        Guarded(np.empty((batch, *sizes), dtype), device, layout).array
        for sizes, layout in zip(((m, k), (k, n)), layouts, strict=True)
    )
    with contextlib.suppress(UnsupportedError):
        return ag.plan(a, b, dtype=natural_result(dtype), kernel=kernel, precision=precision)
    return None


@functools.cache
def home_ground(device, kernel):
    """The first shape, type and precision that the kernel takes."""
    if str(kernel).startswith("triton"):
        pytest.importorskip("triton"), pytest.importorskip("torch")
    for (dtype, precision), shape in itertools.product(TYPES, SHAPES):
        if takes(device, kernel, shape, dtype, precision):
            return shape, dtype, precision
    raise AssertionError(f"{kernel} takes none of the suite's problems")


def is_interpreted(device, kernel):
    """Triton's interpreter is slow, so it gets less work."""
    return device == "cpu" and str(kernel).startswith("triton")


def factors(make, shape, dtype):
    batch, m, n, k = shape
    return make((batch, m, k), dtype, 1), make((batch, k, n), dtype, 2)


def check_exactly(device, kernel, shape, dtype, precision, layouts=("row", "col"), **placement):
    a, b = factors(small_integers, shape, dtype)
    result = guarded_product(a, b, device, layouts, kernel=kernel, precision=precision, **placement)
    total = exact_product(a, b)
    expected = (total.astype(np.int64) if dtypes.is_exact(result.dtype) else total).astype(result.dtype)
    wrong = np.argwhere(result != expected)
    assert not len(wrong), f"{kernel} {shape} {dtype} {layouts}: {len(wrong)} wrong, from {wrong[0]} to {wrong[-1]}"


def run_all_taken(cases, check, most_refused):
    refused = []
    for case in cases:
        try:
            check(*case)
        except UnsupportedError as error:
            refused.append((case, str(error)))
    assert len(refused) <= most_refused, f"{len(refused)} of {len(cases)} were refused: {refused}"


@every_kernel
def test_four_layouts(device, kernel):
    def check(*layouts):
        check_exactly(device, kernel, *home_ground(device, kernel), layouts)

    run_all_taken(LAYOUTS, check, refusals_of(kernel).layouts)


@every_kernel
def test_tile_edges_at_odd_addresses(device, kernel):
    home, dtype, precision = home_ground(device, kernel)
    sizes = zip(EDGES, EDGES[7:] + EDGES[:7], EDGES[::-1], strict=True)
    shapes = [(1, m if home[1] > 16 else home[1], n, k) for m, n, k in sizes]
    if is_interpreted(device, kernel):
        shapes = shapes[::4]

    def check(*shape):
        try:
            check_exactly(device, kernel, shape, dtype, precision, pad=1 - shape[3] % 2, offset=1)
        except UnsupportedError:  # a kernel that copies nothing may insist on aligned rows
            _, m, n, k = shape
            check_exactly(device, kernel, (1, m, n + -n % 16, k + -k % 16), dtype, precision)

    run_all_taken([*shapes, (3, 1, 1, 1), (70, 3, 5, 7), home], check, refusals_of(kernel).edges)


@every_kernel
def test_random_values_with_alpha_and_beta(device, kernel):
    shape, dtype, precision = home_ground(device, kernel)
    a, b = factors(random_values, shape, dtype)
    c = small_integers(shape[:3], natural_result(dtype))
    alpha, beta = (2, -3) if dtypes.is_exact(dtype) else (0.5, 0.7)
    options = {"c": c, "alpha": alpha, "beta": beta, "kernel": kernel, "precision": precision}

    def check():
        result = guarded_product(a, b, device, ("row", "col"), **options)
        assert_product(result, a, b, precision=precision, epilogue=lambda x, c: alpha * x + beta * c, operands=[c])
        assert guarded_product(a, b, device, ("row", "col"), **options).tobytes() == result.tobytes()

    run_all_taken([()], check, refusals_of(kernel).epilogues)


@production_kernels
def test_every_type_it_takes(device, kernel):
    home, *_ = home_ground(device, kernel)
    shape = (2, 24, 48, 80) if is_interpreted(device, kernel) else home

    def check(dtype, precision):
        a, b = factors(random_values, shape, dtype)
        result = guarded_product(a, b, device, ("row", "col"), kernel=kernel, precision=precision)
        assert_product(result, a, b, precision, precision=precision)

    run_all_taken(TYPES, check, refusals_of(kernel).types)


@production_kernels
def test_configurations_by_their_printed_names(device, kernel):
    home, dtype, precision = home_ground(device, kernel)
    shape = (*home[:3], 1040) if home[3] > 16 and not str(kernel).startswith("triton") else home
    a, b = (
        Guarded(x, device, layout).array
        for x, layout in zip(factors(small_integers, shape, dtype), LAYOUTS[1], strict=True)
    )
    plan, _ = plan_for(Call(Matmul(), Options(dtype=natural_result(dtype), precision=precision)), (a, b, None))
    names = [choice.name for choice in candidates(plan.product.problem, DEVICES[device], str(kernel))]
    most = 12 if device == "cuda" else 4
    for name in names[:: -(-len(names) // most)]:
        assert takes(device, name, shape, dtype, precision).kernel == name
        check_exactly(device, name, shape, dtype, precision)
