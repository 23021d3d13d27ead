import pytest


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    """A device as PyTorch names it."""
    torch = pytest.importorskip("torch")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    return request.param


@pytest.fixture
def random(place):
    """Makes seeded tensors, by default float64 ones that want gradients."""
    import torch

    generator = torch.Generator().manual_seed(0)

    def make(*shape, dtype=torch.float64, grad=True):
        return torch.randn(shape, dtype=dtype, generator=generator).to(place).requires_grad_(grad)

    return make
