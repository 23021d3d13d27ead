"""Gradients through a traced epilogue, and through an activation whose input was kept."""

import numpy as np
import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
from torch.autograd import grad, gradcheck, gradgradcheck  # noqa: E402
from torch.testing import assert_close  # noqa: E402


def gated(x, gate, shift):
    return np.tanh(x) * gate + shift


def test_every_input_to_any_order(random):
    def layer(a, b, bias, gate):
        return ag.gemm(a, b, bias=bias, alpha=0.5, activation="relu", epilogue=gated, operands=(gate, 2))

    inputs = random(2, 3, 4), random(4, 2), random(2), random(3, 1)
    assert gradcheck(layer, inputs)
    assert gradgradcheck(layer, inputs, fast_mode=True)


def test_operands_of_no_dimensions_and_of_integers(random):
    a, b, gate = random(4), random(4), random()
    shift = torch.tensor(3, device=a.device)
    found = grad(ag.gemm(a, b, epilogue=gated, operands=(gate, shift)), (a, b, gate))
    assert_close(found, grad(torch.tanh(a @ b) * gate, (a, b, gate)))


def test_integer_sums_and_whole_numbers(random):
    gate = random(4, dtype=torch.float32)
    a = torch.arange(-16, 16, dtype=torch.int8, device=gate.device).reshape(4, 8)
    found = ag.gemm(a, a.T, epilogue=lambda x, g: np.arctan2(3 * g / 50, x * 1000), operands=(gate,))
    expected = torch.atan2(3 * gate / 50, a.float() @ a.T.float() * 1000)
    assert_close(grad(found.sum(), gate), grad(expected.sum(), gate), rtol=1e-4, atol=0)


def test_complex_values(random):
    def layer(a, b, real, z):
        return ag.gemm(a, b, epilogue=lambda x, r, z: x.conj() * x / z + np.exp(r) * x**2, operands=(real, z))

    a, b, z = (random(*shape, dtype=torch.complex128) for shape in ((2, 3), (3, 2), (2,)))
    assert gradcheck(layer, (a, b, random(2), z), fast_mode=True)


def test_captured_values_are_those_of_the_forward_pass(random):
    a, b, results = random(3, 4), random(4, 2, grad=False), []
    for factor in (2.0, 5.0):
        results.append(ag.gemm(a, b, epilogue=lambda x: x * factor))  # noqa: B023
    factors = iter([10.0, 100.0, 1000.0])
    results.append(ag.gemm(a, b, epilogue=lambda x: x * next(factors)))
    assert_close(sum(results), 17 * a @ b)
    assert_close(grad(sum(results).sum(), a), grad((17 * a @ b).sum(), a))


def test_gradients_at_corners(place):
    a = torch.tensor([[-1.0], [0], [1], [2]], device=place, requires_grad=True)
    result = ag.gemm(a, torch.ones(1, 1, device=place), epilogue=lambda x: np.clip(x, 0, 1))
    assert grad(result.sum(), a)[0].ravel().tolist() == [0, 1, 1, 0]
    result = ag.gemm(a, torch.ones(1, 1, device=place), epilogue=lambda x: abs(x) ** 1.5)
    assert_close(grad(result.sum(), a), grad((abs(a) ** 1.5).sum(), a))


@pytest.mark.parametrize("epilogue", [None, gated])
def test_a_deep_layer_has_the_bits_of_inference_and_the_gradients_of_torch(random, epilogue):
    inputs = x, weight, bias, gate = [random(*s, dtype=torch.float32) for s in ((130, 700), (140, 700), (140,), (140,))]

    def layer():
        operands = (gate, 0) if epilogue else ()
        return ag.gemm(x, weight.T, alpha=0.03, bias=bias, activation="gelu", epilogue=epilogue, operands=operands)

    result, expected = layer(), torch.nn.functional.gelu(0.03 * x @ weight.T + bias)
    expected = expected.tanh() * gate if epilogue else expected
    assert (result.grad_fn.saved_tensors[2] is not None) == x.is_cpu
    with torch.no_grad():
        assert torch.equal(result, layer())
    for create_graph in (False, True):
        found, wanted = (
            grad(y.square().sum(), inputs[: 3 + bool(epilogue)], retain_graph=True, create_graph=create_graph)
            for y in (result, expected)
        )
        assert_close(found, wanted, rtol=1e-3, atol=1e-3)
    assert_close(grad(found[2].sum(), bias), grad(wanted[2].sum(), bias), rtol=1e-3, atol=1e-3)


def test_under_the_compiler(random):
    def layer(a, b, gate):
        return ag.gemm(a, b, epilogue=gated, operands=(gate, 2))

    inputs = random(3, 4), random(4, 2), random(2)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_close(grad(compiled(*inputs).square().sum(), inputs), grad(layer(*inputs).square().sum(), inputs))
