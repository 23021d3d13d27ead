import functools

import pytest

import anygemm as ag

torch = pytest.importorskip("torch")
from torch.testing import assert_close  # noqa: E402

CASES = [
    ("ikac,kbcj->ijab", [(2, 3, 2, 2), (3, 2, 2, 3)]),
    ("iij,jk->ki", [(3, 3, 2), (2, 2)]),
    ("...j,...j->...", [(2, 1, 3), (4, 1)]),
    ("ijx,jk,kl->il", [(2, 3, 2), (3, 2), (2, 2)]),
    ("ii", [(3, 3)]),
    ("ij,->ji", [(2, 3), ()]),
]


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(("subscripts", "shapes"), CASES)
def test_gradients_of_any_order(random, subscripts, shapes, dtype):
    inputs, einsum = [random(*shape, dtype=dtype) for shape in shapes], functools.partial(ag.einsum, subscripts)
    assert_close(einsum(*inputs), torch.einsum(subscripts, *inputs))
    assert torch.autograd.gradcheck(einsum, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(einsum, inputs, fast_mode=True)


def test_mixed_types_numbers_and_lazy_conjugates(random):
    real, whole = random(3, 4, dtype=torch.float32), random(4, 3, dtype=torch.complex128)
    results = ag.einsum("ij,ji,->ij", real, whole.conj(), 2), 2 * real * whole.conj().T
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result.abs().sum(), (real, whole)) for result in results))
    assert_close(ag.einsum("ij->ji", whole.detach().conj()), whole.detach().conj().T)


def test_autocast(random, place):
    a, b = (random(3, 4, 5, dtype=torch.float32) for _ in "ab")
    with torch.autocast(place, torch.bfloat16):
        result = ag.einsum("ijk,ljk->li", a, b)
    assert result.dtype == torch.bfloat16
    assert_close(result, ag.einsum("ijk,ljk->li", a.bfloat16(), b.bfloat16()))
    assert torch.autograd.grad(result.sum(), a)[0].dtype == torch.float32


def test_compiled_once_for_every_size(random):
    def model(x, w):
        return ag.einsum("bhk,khd,ee->dbe", x, w, w[:, 0, :3]) + ag.tensordot(x, w, ([2, 1], [0, 1])).sum()

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for rows, stance in ((6, "default"), (9, "fail_on_recompile")):
        inputs = random(rows, 2, 3), random(3, 2, 5)
        with torch.compiler.set_stance(stance):
            results = compiled(*inputs), model(*inputs)
        assert_close(*results)
        assert_close(*(torch.autograd.grad(result.square().sum(), inputs) for result in results))
