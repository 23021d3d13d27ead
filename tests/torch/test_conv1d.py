"""Hugging Face's `Conv1D`, of which GPT-2 is made."""

import copy
import pickle

import pytest

torch = pytest.importorskip("torch")
Conv1D = pytest.importorskip("transformers.pytorch_utils").Conv1D
from torch.testing import assert_close  # noqa: E402

from anygemm.torch import swap_linears  # noqa: E402


def test_it_is_swapped_and_stays_what_it_was(place, monkeypatch):
    class Other(Conv1D):
        pass

    model = torch.nn.Sequential(Conv1D(40, 24), torch.nn.Tanh(), Conv1D(8, 40)).to(place)
    swapped = pickle.loads(pickle.dumps(swap_linears(copy.deepcopy(model))))
    assert isinstance(swapped[0], Conv1D) and "batch_invariant=False" in repr(swapped)
    assert type(swap_linears(Other(2, 2))) is Other
    assert_close(swapped.state_dict(), model.state_dict())
    x = torch.randn(2, 5, 24, device=place, requires_grad=True)
    expected = model(x)
    monkeypatch.delattr(torch, "addmm")
    result = swapped(x)
    assert_close(result, expected)
    found = torch.autograd.grad(result.square().sum(), (x, *swapped.parameters()))
    assert_close(found, torch.autograd.grad(expected.square().sum(), (x, *model.parameters())))
    assert all(each.is_contiguous() for each in found)
    with torch.no_grad():
        assert torch.equal(swapped(x), result)
        assert_close(torch.vmap(swapped)(x), result)
        rounded = swap_linears(swapped, weights="int8")(x)
    assert_close(rounded, expected, rtol=0, atol=2e-3)
    assert not torch.equal(rounded, result)
