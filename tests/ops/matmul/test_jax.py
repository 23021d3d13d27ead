"""Products inside JAX's transformations, against the same formulas in jax.numpy."""

import numpy as np
import pytest

import anygemm as ag
from tests.support import random_values, require
from tests.support.cpu import run_python

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(params=["cpu", "cuda"])
def random(request):
    where = jax.devices(require(request.param))[0]
    with jax.default_matmul_precision("highest"), jax.default_device(where):
        yield lambda *shape, dtype="float32": jax.device_put(
            random_values(shape, dtype, len(shape) + sum(shape)), where
        )


def assert_same_values_and_gradients(ours, theirs, *inputs, tolerance=1e-4):
    def with_gradients(function):
        def both(*arrays):
            result, pullback = jax.vjp(function, *arrays)
            return result, *pullback(jnp.cos(result))

        return jax.jit(both)(*inputs)

    for found, expected in zip(with_gradients(ours), with_gradients(theirs), strict=True):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(found.astype("complex64"), expected.astype("complex64"), tolerance, tolerance)


@pytest.mark.parametrize(
    ("a", "b"),
    [((3, 4), (4, 2)), ((4,), (2, 4, 3)), ((2, 3, 4), (4,)), ((4,), (4,)), ((2, 1, 2, 3), (3, 3, 2)), ((3, 0), (0, 2))],
)
def test_matmul(random, a, b):
    assert_same_values_and_gradients(ag.matmul, jnp.matmul, random(*a), random(*b))


@pytest.mark.parametrize(("dtype", "tolerance"), [("complex64", 1e-3), ("bfloat16", 0.1)])
def test_other_types(random, dtype, tolerance):
    inputs = (random(*shape, dtype=dtype) / 2 for shape in ((3, 4), (4, 2), (2,)))
    ours, theirs = (lambda a, b, s: ag.gemm(a, b, scale_b=s)), (lambda a, b, s: a @ b * s)
    assert_same_values_and_gradients(ours, theirs, *inputs, tolerance=tolerance)


def test_every_term_of_gemm(random):
    def ours(a, b, c, alpha, scale_a, bias, gate):
        terms = {"alpha": alpha, "beta": 0.5, "scale_a": scale_a, "bias": bias, "activation": "silu"}
        return ag.gemm(a, b, c, **terms, epilogue=lambda x, g: np.tanh(x) * g, operands=(gate,))

    def theirs(a, b, c, alpha, scale_a, bias, gate):
        return jnp.tanh(jax.nn.silu(alpha * scale_a * (a @ b) + 0.5 * c + bias)) * gate

    shapes = (2, 3, 4), (4, 5), (3, 5), (), (3, 1), (5,), (2, 3, 5)
    assert_same_values_and_gradients(ours, theirs, *(random(*shape) for shape in shapes))


def test_a_scale_beside_a_vector(random):
    ours, theirs = (lambda a, b, s: ag.gemm(a, b, scale_a=s)), (lambda a, b, s: s[:, 0] * (a @ b))
    assert_same_values_and_gradients(ours, theirs, random(3, 4), random(4), random(3, 1))


def test_vmap_scan_constants_and_second_derivatives(random):
    weight, xs = random_values((4, 4), "float32"), random(5, 2, 4)

    def loss(multiply):
        def inner(x):
            return jax.lax.scan(lambda h, _: (jnp.tanh(multiply(h, weight)), None), x, length=2)[0].sum()

        return lambda xs: (jax.vmap(jax.grad(inner))(xs) ** 2).sum()

    assert_same_values_and_gradients(loss(ag.matmul), loss(jnp.matmul), xs, tolerance=1e-2)


def test_integers_are_exact_and_a_long_product_is_ordered(random):
    a = (random(600, 1001) * 40).astype("int8")
    result = jax.jit(lambda a: ag.matmul(a + 1, a.T, dtype="int32") - 1)(a)
    assert (np.asarray(result) == (np.asarray(a + 1, float) @ np.asarray(a.T, float)) - 1).all()


def test_a_bad_call_is_refused_while_it_is_traced(random):
    x = random(3, 4)
    for kind, message, call in [
        (ValueError, "summed dimension", lambda x: ag.matmul(x, x)),
        (ValueError, "out cannot", lambda x: ag.matmul(x, x.T, np.empty((3, 3)))),
        (TypeError, "Packed", lambda x: ag.matmul(x, ag.pack(np.ones((4, 4))))),
        (TypeError, "traced by JAX", lambda x: ag.grouped_matmul(x, x.T[None], [3])),
    ]:
        with pytest.raises(kind, match=message):
            jax.jit(call)(x)


def test_data_parallel_gradients_inside_shard_map():
    script = """
import jax, jax.numpy as jnp
P, mesh = jax.sharding.PartitionSpec, jax.sharding.Mesh(np.array(jax.devices()), ("data",))
x, w, bias = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(8, 5), (5, 3), (3,)])
def gradients(layer):
    def loss(w, bias, x):
        return jax.lax.psum(layer(x, w, bias).sum(), "data")
    specs = P(), P(), P("data")
    inside = jax.shard_map(jax.grad(loss, (0, 1, 2)), mesh=mesh, in_specs=specs, out_specs=specs)
    outside = jax.grad(jax.shard_map(loss, mesh=mesh, in_specs=specs, out_specs=P()), (0, 1, 2))
    return *jax.jit(inside)(w, bias, x), *jax.jit(outside)(w, bias, x)
expected = gradients(lambda x, w, bias: jax.nn.silu(x @ w + bias))
for layer in (
    lambda x, w, bias: ag.gemm(x, w, bias=bias, activation="silu"),
    lambda x, w, bias: jax.nn.silu(ag.einsum("ij,jk", x, w) + bias),
):
    print(all(np.allclose(*pair, atol=1e-5) for pair in zip(gradients(layer), expected)), mesh.size)
"""
    output = run_python(script, JAX_PLATFORMS="cpu", XLA_FLAGS="--xla_force_host_platform_device_count=2")
    assert output.split() == ["True", "2"] * 2


def test_a_residue_is_never_narrowed():
    a, b = jnp.array([[100000]]), jnp.array([[30000]])
    assert ag.matmul(a, b, modulus=2**31).item() == 3_000_000_000 % 2**31
    with pytest.raises(TypeError, match="set jax_enable_x64"):
        ag.matmul(a, b, modulus=2**32 - 5)
