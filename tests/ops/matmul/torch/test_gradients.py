import weakref

import numpy as np
import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad, gradcheck, gradgradcheck  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

SHAPES = [
    ((3, 4), (4, 2)),
    ((4,), (4, 2)),
    ((3, 4), (4,)),
    ((4,), (4,)),
    ((2, 3, 4), (4, 2)),
    ((3, 4), (2, 4, 2)),
    ((4,), (2, 4, 3)),
    ((2, 3, 4), (4,)),
    ((2, 1, 2, 3), (3, 3, 2)),
    ((1, 1), (1, 1)),
    ((3, 0), (0, 2)),
    ((2, 0, 3), (3, 2)),
]


@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES)
def test_matmul_has_the_gradients_of_torch(random, a_shape, b_shape):
    a, b = random(*a_shape), random(*b_shape)
    weights = random(*(a @ b).shape, grad=False)
    assert_close(torch.autograd.grad(ag.matmul(a, b), (a, b), weights), torch.autograd.grad(a @ b, (a, b), weights))


def test_matmul_can_be_differentiated_twice(random):
    inputs = random(2, 3, 4), random(4, 2)
    assert gradcheck(ag.matmul, inputs)
    assert gradgradcheck(ag.matmul, inputs)


@pytest.mark.parametrize("activation", [None, "relu", "gelu", "gelu_tanh", "silu"])
def test_bias_and_activation(random, activation):
    def layer(x, weight, bias):
        return ag.gemm(x, weight.T, bias=bias, activation=activation)

    inputs = random(3, 4), random(2, 4), random(2)
    assert gradcheck(layer, inputs)
    assert gradgradcheck(layer, inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_every_term_of_gemm(random, dtype):
    def call(a, b, c, alpha, beta, scale_a, scale_b, bias):
        return ag.gemm(a, b, c, alpha=alpha, beta=beta, scale_a=scale_a, scale_b=scale_b, bias=bias)

    shapes = (2, 3, 4), (4, 2), (3, 2), (), (), (3, 1), (2,), (2,)
    assert gradcheck(call, [random(*shape, dtype=dtype) for shape in shapes], fast_mode=True)


def test_numbers_as_factors(random):
    inputs = random(3, 4), random(4, 2), random(3, 2)
    assert gradcheck(lambda a, b, c: ag.gemm(a, b, c, alpha=0.5, beta=-2, scale_b=np.float32(3)), inputs)


def test_scales_of_a_vector_product(random):
    inputs = random(3, 4), random(4), random(3, 1), random(3)
    assert gradcheck(lambda a, b, scale, bias: ag.gemm(a, b, scale_a=scale, bias=bias), inputs)


def test_real_times_complex(random):
    assert gradcheck(ag.matmul, (random(3, 4), random(4, 2, dtype=torch.complex128)))


def test_gradient_passes_frozen_int8_weights(random, place):
    x, scale = random(3, 4, dtype=torch.float32), random(2, dtype=torch.float32, grad=False)
    weights = torch.arange(-4, 4, dtype=torch.int8, device=place).reshape(4, 2)
    ag.gemm(x, weights, scale_b=scale).sum().backward()
    assert_close(x.grad, (weights * scale).sum(1).expand(3, 4))


def test_training_has_the_bits_of_inference(random):
    x, weight, bias = (random(*shape, dtype=torch.bfloat16) for shape in ((9, 32), (32, 16), (16,)))
    with torch.no_grad():
        expected = ag.gemm(x, weight, bias=bias, activation="gelu")
    assert torch.equal(ag.gemm(x, weight, bias=bias, activation="gelu"), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_grouped_with_an_empty_group_and_spare_rows(random, place, dtype):
    offsets = torch.tensor([2, 2, 5], dtype=torch.int32, device=place)
    inputs = random(6, 3, dtype=dtype), random(3, 3, 2, dtype=dtype)
    assert gradcheck(lambda a, b: ag.grouped_matmul(a, b, offsets), inputs, fast_mode=True)
    assert gradgradcheck(lambda a, b: ag.grouped_matmul(a, b, offsets), inputs, fast_mode=True)


def test_grouped_checks_host_offsets(random):
    a, b = random(6, 3), random(2, 3, 2)
    assert gradcheck(lambda a, b: ag.grouped_matmul(a, b, [1, 6]), (a, b))
    with pytest.raises(ValueError, match="never decrease"):
        ag.grouped_matmul(a, b, [4, 2])


def test_activation_checkpointing(random):
    def block(a, b):
        return ag.gemm(ag.grouped_matmul(a, b, [2, 4]), b[0], activation="relu")

    assert gradcheck(lambda a, b: checkpoint(block, a, b, use_reentrant=False), (random(4, 3), random(2, 3, 3)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, w: ag.matmul(x, w, out=torch.empty_like(w)), "out= has no gradient"),
        (lambda x, w: ag.matmul(w, w, out=x), "out= has no gradient"),
        (lambda x, w: ag.grouped_matmul(x, w[None], [2], out=torch.empty_like(w)), "out= has no gradient"),
        (lambda x, w: ag.matmul(x, w, dtype=torch.int32), "int32 has no gradient"),
    ],
)
def test_a_gradient_that_is_not_offered_raises(random, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(random(2, 2), random(2, 2, grad=False))


def test_forward_mode_raises(random):
    x = random(2, 2, grad=False)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        ag.matmul(forward_ad.make_dual(x, x), x)


@pytest.mark.parametrize("grad", [False, True])
def test_autocast(random, place, grad):
    x, weight, bias = (random(*shape, dtype=torch.float32, grad=grad) for shape in ((5, 8), (8, 3), (3,)))
    with torch.autocast(place, torch.bfloat16):
        results = ag.matmul(x, weight), ag.gemm(x, weight, bias=bias), ag.grouped_matmul(x, weight[None], [5])
        assert ag.matmul(x.double(), weight.double()).dtype == torch.float64
        assert ag.matmul(x.to(torch.int8), weight.to(torch.int8)).dtype == torch.int8
    product = x.bfloat16().float() @ weight.bfloat16().float()
    assert_close(results, (product.bfloat16(), (product + bias).bfloat16(), product.bfloat16()))
    if grad:
        gradients = torch.autograd.grad(results[1].sum(), (x, weight, bias))
        expected = torch.autograd.grad((product + bias).sum(), (x, weight, bias))
        assert_close(gradients, expected, rtol=2**-7, atol=0)


def test_autocast_leaves_out_alone(random, place):
    x = random(4, 4, dtype=torch.float32, grad=False)
    expected, out = ag.matmul(x, x), torch.empty_like(x)
    with torch.autocast(place, torch.bfloat16):
        assert ag.matmul(x, x, out=out) is out
    assert torch.equal(out, expected)


def test_plain_inference_skips_the_dispatcher(random):
    x = random(2, 2)

    def operators_called():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            ag.matmul(x, x)
        return {event.name for event in profile.events()}

    assert "EagerGemm" in operators_called()
    with torch.no_grad():
        assert not {"EagerGemm", "anygemm::gemm"} & operators_called()


@pytest.mark.parametrize("bad", [{"activation": 3}, {"precision": 1}, {"memory": "all"}, {"bias": "none"}], ids=str)
def test_bad_options_raise_as_without_gradients(random, bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))):
        ag.gemm(random(2, 2), random(2, 2), **bad)


def test_a_zero_gradient_that_has_no_memory(random):
    x = random(3, 3)
    torch.sgn(ag.matmul(x, x)).sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize(("scale", "incoming"), [(1000.0, 128.0), (2.0**-14, 2.0**-13)], ids=["large", "small"])
@pytest.mark.parametrize(
    ("name", "shape"), [("alpha", ()), ("scale_b", ()), ("scale_a", (1, 1)), ("scale_b", (64,)), ("scale_a", (2, 1))]
)
def test_float16_gradients_keep_their_range_on_the_way(place, name, shape, scale, incoming, activation):
    def gradients(dtype):
        size = 2.0**-10 if scale > 1 else 2.0**10
        a, b = (torch.full(sizes, size, dtype=dtype, device=place, requires_grad=True) for sizes in ((2, 4), (4, 64)))
        result = ag.gemm(a, b, activation=activation, **{name: torch.full(shape, scale, dtype=dtype, device=place)})
        return torch.autograd.grad(result, (a, b), torch.full_like(result, incoming))

    expected = [each.half() for each in gradients(torch.float64)]
    assert all(each.isfinite().all() and each.all() for each in expected)
    assert_close(gradients(torch.float16), expected, rtol=2e-3, atol=0)


def test_a_scale_in_a_tensor_gives_the_gradient_of_a_number(place):
    a = torch.ones(2, 4, dtype=torch.float16, device=place, requires_grad=True)
    result = ag.gemm(a, torch.full((4, 64), 2.0**-10).to(a), scale_b=torch.tensor(1000.0))
    result.backward(torch.full_like(result, 128))
    assert (a.grad == 8000).all()


def test_wide_terms_of_a_float16_product_get_wide_gradients(place):
    a = torch.ones(64, 64, dtype=torch.float16, device=place)
    c, bias, beta = (torch.full(shape, 8.0, device=place, requires_grad=True) for shape in ((64, 64), (64,), ()))
    result = ag.gemm(a, a, c, beta=beta, bias=bias)
    result.backward(torch.full_like(result, 2.0**14))
    assert (c.grad == 2**17).all() and (bias.grad == 2**20).all() and beta.grad == 2**29


@pytest.mark.parametrize("alpha", [0, torch.tensor(0.0)], ids=["number", "tensor"])
def test_alpha_of_zero_hides_the_other_operand_from_a_gradient(random, alpha):
    a, b = random(2, 2), random(2, 2, grad=False).fill_(torch.nan)
    ag.gemm(a, b, alpha=alpha).sum().backward()
    assert not a.grad.any()


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((64, 2, 48), (1, 48, 48)),
        ((1, 48, 48), (64, 48, 2)),
        ((32, 3, 2, 48), (3, 48, 48)),
        ((3, 32, 2, 48), (3, 1, 48, 48)),
        ((16, 1, 2, 48), (1, 4, 48, 48)),
        ((0, 2, 48), (1, 48, 48)),
    ],
)
def test_backward_through_a_broadcast_operand_stays_small(random, left, right, monkeypatch):
    from anygemm.ops.matmul.torch import operators

    a, b = random(*left), random(*right)
    result, sizes, run_gemm = ag.matmul(a, b), [], operators.run_gemm

    def recording(*arguments):
        product = run_gemm(*arguments)
        sizes.append(product.numel())
        return product

    monkeypatch.setattr(operators, "run_gemm", recording)
    incoming = random(*result.shape, grad=False)
    assert_close(*(torch.autograd.grad(each, (a, b), incoming) for each in (result, a @ b)))
    assert sizes == [a.numel(), b.numel()]


def test_autocast_casts_a_weight_once_in_a_region(random, place):
    weight, x = random(16, 16, dtype=torch.float32), random(1, 16, dtype=torch.float32)

    def copies_saved(**options):
        saved = []
        with (
            torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same),
            torch.autocast(place, torch.bfloat16, **options),
        ):
            total = sum(ag.matmul(x * step, weight.T).float().sum() for step in range(5))
        assert_close(total, 10 * (x @ weight.T).sum(), rtol=0.05, atol=1)
        assert_close(torch.autograd.grad(total, weight)[0], 10 * x.expand(16, 16), rtol=0.02, atol=0)
        return len({tensor.data_ptr() for tensor in saved if tensor.shape == weight.shape})

    assert copies_saved() == 1
    weight.data += 1  # the next region must not find the old copy
    assert copies_saved() == 1
    assert copies_saved(cache_enabled=False) == 5


def test_autocast_lets_its_copies_go_and_sees_updates(random, place):
    from anygemm.frameworks.torch.autocast import autocast

    weight = random(4, 4, dtype=torch.float32)
    with torch.autocast(place, torch.bfloat16):
        copy = weakref.ref(autocast(weight))
        assert autocast(weight) is copy()
        with torch.no_grad():
            weight.add_(1)
        assert torch.equal(autocast(weight), weight.bfloat16())
        result = checkpoint(ag.matmul, weight, weight, use_reentrant=False)
    assert copy() is None
    result.sum().backward()
