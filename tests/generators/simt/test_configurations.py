"""The tiles and patches that a real GPU gets, run on whatever is here."""

import os
from random import Random

import numpy as np
import pytest

import anygemm as ag
from anygemm.generators.simt.blocked import GpuBlocked
from anygemm.planning.choice import candidates
from anygemm.runtimes.registry import runtime_for
from anygemm.support import dtypes
from tests.support import LAYOUTS, Guarded, exact_product, guarded_product, random_values, small_integers


def tile_name(gpu, family, *sides):
    names = ("tile_m", "tile_n", "tile_k", "thread_m", "thread_n", "split_k")
    return f"{gpu}.{family}" + "".join(f":{name}={side}" for name, side in zip(names, sides, strict=True))


def assert_exact(gpu, kernel, m, n, k, dtype="float32", layouts=("row", "row"), batch=(), **placement):
    a, b = small_integers((*batch, m, k), dtype, 1), small_integers((*batch, k, n), dtype, 2)
    result = guarded_product(a, b, gpu, layouts, kernel=kernel, **placement)
    np.testing.assert_array_equal(result, exact_product(a, b).astype(result.dtype))


@pytest.mark.parametrize("index", range(len(GpuBlocked.tiles)))
def test_every_tile_across_its_edges(gpu, index):
    tile = GpuBlocked.tiles[index]
    depth = tile.tile_k
    if runtime_for(gpu).device.emulated:  # it compiles slowly, and has little workgroup memory
        depth = min(depth, max(256 // (tile.thread_m * tile.thread_n), 4))
    kernel = tile_name(gpu, "blocked", tile.tile_m, tile.tile_n, depth, tile.thread_m, tile.thread_n, 1)
    assert_exact(gpu, kernel, tile.tile_m + 4, tile.tile_n + 4, 3 * depth + 4, layouts=LAYOUTS[index % 4])


@pytest.mark.parametrize(
    ("a_type", "b_type", "layouts", "offset"),
    [
        ("int8", "int8", ("row", "col"), 0),
        ("uint8", "int8", ("col", "row"), 0),
        ("int8", "uint8", ("row", "row"), 1),
        ("uint8", "uint8", ("col", "col"), 2),
    ],
)
def test_packed_products_of_either_sign_in_the_small_tile(gpu, a_type, b_type, layouts, offset):
    a, b, c = random_values((36, 260), a_type), random_values((260, 40), b_type, 1), small_integers((36, 40), "int32")
    kernel = tile_name(gpu, "dot4", 32, 32, 128 if offset == 0 else 16, 4, 4, 1)
    result = guarded_product(a, b, gpu, layouts, offset=offset, kernel=kernel, c=c, alpha=3, beta=-2)
    np.testing.assert_array_equal(result, 3 * (a.astype(int) @ b) - 2 * c)


@pytest.mark.parametrize(
    ("shape", "dtype", "layouts", "patch"),
    [
        ((1, 72, 1000), "float32", ("row", "row"), "rows=1:columns=4:depth=8:k_lanes=32:split_k=1"),
        ((3, 37, 1304), "float16", ("row", "col"), "rows=4:columns=2:depth=8:k_lanes=128:split_k=1"),
        ((2, 7, 5003), "float32", ("row", "row"), "rows=2:columns=8:depth=2:k_lanes=256:split_k=1"),
        ((1, 3, 9001), "float32", ("row", "col"), "rows=1:columns=1:depth=8:k_lanes=256:split_k=2"),
        ((72, 2, 301), "int8", ("col", "row"), "rows=8:columns=2:depth=2:k_lanes=8:split_k=3"),
        ((16, 16, 16), "float16", ("row", "row"), "rows=4:columns=8:depth=8:k_lanes=1:split_k=1"),
        ((35, 77, 1), "complex64", ("row", "row"), "rows=2:columns=16:depth=1:k_lanes=1:split_k=1"),
        ((35, 77, 2), "complex64", ("col", "row"), "rows=4:columns=8:depth=2:k_lanes=1:split_k=1"),
        ((3, 3, 3), "int32", ("col", "col"), "rows=1:columns=4:depth=4:k_lanes=1:split_k=1"),
    ],
)
def test_patches(gpu, shape, dtype, layouts, patch):
    if (gpu, dtype) == ("webgpu", "complex64"):
        pytest.skip("WebGPU has no complex types")
    assert_exact(gpu, f"{gpu}.direct:{patch}", *shape, dtype, layouts, batch=(19,))


def test_split_k_applies_the_epilogue_once_in_every_batch(gpu):
    a, b = small_integers((2, 1, 9, 700), "float32"), small_integers((1, 3, 700, 11), "float32", 1)
    c = small_integers((2, 3, 9, 11), "float32", 2)
    result = guarded_product(a, b, gpu, c=c, alpha=2, beta=3, kernel=tile_name(gpu, "blocked", 32, 32, 8, 4, 4, 11))
    np.testing.assert_array_equal(result, 2 * a @ b + 3 * c)


@pytest.mark.parametrize(("dtype", "shape"), [("int8", (40, 48)), ("float16", (37, 45)), ("float32", (36, 20))])
def test_transposing_copies(gpu, pretend, dtype, shape):
    pretend(gpu, emulated=False)
    source = random_values(shape, dtype)
    empty = np.zeros((shape[0], 0), dtype), np.zeros((0, shape[1]), dtype)
    out = Guarded(source, gpu, poisoned=True)
    operands = (Guarded(source, gpu, "col").array,)
    ag.gemm(*(ag.to_device(each, gpu) for each in empty), epilogue=lambda _, x: x, operands=operands, out=out.array)
    np.testing.assert_array_equal(out.read(), source)


def test_every_tile_gives_a_batch_invariant_row_the_same_bits(gpu):
    a, b = random_values((70, 203), dtypes.FLOAT32), random_values((203, 50), dtypes.FLOAT32, 1)
    results = [
        guarded_product(a[:rows], b, gpu, batch_invariant=True, kernel=tile_name(gpu, "blocked", *tile, 1))[0]
        for rows, tile in ((70, (32, 32, 8, 4, 4)), (1, (16, 64, 4, 4, 8)))
    ]
    assert results[0].tobytes() == results[1].tobytes()


@pytest.mark.parametrize("seed", range(int(os.environ.get("ANYGEMM_TEST_EXAMPLES", "25")) // 2))
def test_any_candidate_on_any_strides(gpu, pretend, seed):
    """Of the kernels that a real GPU would consider, one at random, on operands of random types and layouts."""
    pretend(gpu, emulated=False)
    random = Random(seed)
    m, n, k = (random.choice([1, 2, 3, 8, 16, 20, 33, 64, 132]) for _ in range(3))
    k, batch = k * random.choice([1, 1, 8]), random.choice([(), (), (3,), (2, 3)])
    kinds = random.choice([["int8", "uint8"], ["int16", "int32", "bool"], ["float32"], ["float16", "float32", "int8"]])
    a, b = (small_integers((*batch, *sides), random.choice(kinds), seed) for sides in ((m, k), (k, n)))
    result = random.choice(["float16", "float32"] if "float32" in kinds else ["int8", "int16", "int32"])
    c = small_integers(random.choice([(m, n), (m, 1), (n,)]), result, seed)

    def placed(values, **options):
        steps = tuple(random.choice([1, 1, 1, 1, -1, 2]) for _ in values.shape)
        place = {"pad": random.choice([0, 0, 1, 4]), "offset": random.choice([0, 0, 0, 1, 2]), "steps": steps}
        return Guarded(values, gpu, random.choice(["row", "col"]), **place, **options)

    out = placed(np.empty((*batch, m, n), result), poisoned=True)
    arrays, options = [placed(each).array for each in (a, b, c)], {"out": out.array, "dtype": result}
    problem = ag.plan(*arrays, **options, kernel=f"{gpu}.blocked")._planned.product.problem
    choices = candidates(problem, runtime_for(gpu).device, f"{gpu}.[bd][lio][ort]*")
    choices = [each for each in choices if getattr(each.config, "thread_n", 0) < 8 or gpu == "cuda"]  # quick to compile
    family = random.choice(sorted({each.family.name for each in choices}))
    kernel = random.choice([each.name for each in choices if each.family.name == family])
    ag.gemm(*arrays, **options, kernel=kernel)
    expected = (exact_product(a, b) + c).astype(int).astype(result)
    np.testing.assert_array_equal(out.read(), expected, err_msg=kernel)
