"""With the switch on, attention on the CPU gives what PyTorch gives."""

import dataclasses
import random

import pytest

import anygemm as ag
from anygemm.generators.registry import host_kernels
from tests.support.cpu import USABLE

torch = pytest.importorskip("torch")
attention = torch.nn.functional.scaled_dot_product_attention


def random_call(seed, dtype):
    choose, generator = random.Random(seed).choice, torch.Generator().manual_seed(seed)
    queries, keys, depth = choose([1, 17, 70, 200]), choose([1, 15, 64, 97, 600, 1100]), choose([2, 9, 40, 64, 130])
    shared_heads, group = choose([1, 2]), choose([1, 1, 3])

    def tensor(heads, tokens):
        values = torch.randn(2, tokens, heads, depth, generator=generator).to(dtype).transpose(1, 2)
        return choose([values, values.contiguous(), values[:1].expand_as(values)])

    options = {"scale": choose([None, 0.3]), "enable_gqa": group > 1}
    shape = choose([(queries, keys), (2, 1, 1, keys), (2, shared_heads * group, queries, keys), (1, 1, queries, 1)])
    terms = torch.randn(shape, generator=generator)
    masks = terms > 0, terms.to(dtype), terms.masked_fill(terms < 0, -torch.inf).to(dtype).mT.contiguous().mT
    options |= choose([{}, {"is_causal": True}, *({"attn_mask": mask} for mask in masks)])
    return (tensor(shared_heads * group, queries), tensor(shared_heads, keys), tensor(shared_heads, keys)), options


def assert_like_pytorch(tensors, options):
    expected = attention(*tensors, **options)
    with ag.accelerate() as run:
        found = attention(*tensors, **options)
    assert run.taken == 1, run
    error = 2e-5 if found.dtype == torch.float32 else 2e-2
    torch.testing.assert_close(found, expected, rtol=error, atol=error, equal_nan=True)
    steps = (
        [step for step, size in zip(each.stride(), each.shape, strict=True) if size > 1] for each in (found, expected)
    )
    assert next(steps) == next(steps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("isa", USABLE)
def test_random_calls(greedy, monkeypatch, isa, dtype):
    attending = host_kernels().attending
    monkeypatch.setattr(
        host_kernels(), "attending", lambda device, call: attending(dataclasses.replace(device, architecture=isa), call)
    )
    for seed in range(12):
        assert_like_pytorch(*random_call(seed + 100 * USABLE.index(isa), dtype))


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float32).min])
def test_rows_that_are_wholly_masked(greedy, fill):
    mask = torch.zeros(40, 700)
    mask[3], mask[5, :600], mask[7, 100:] = fill, fill, fill
    assert_like_pytorch([torch.randn(1, 2, tokens, 32) for tokens in (40, 700, 700)], {"attn_mask": mask})


def test_nan_reaches_only_its_own_query(greedy):
    query, key = torch.randn(2, 1, 1, 50, 16)
    query[0, 0, 7, 3] = torch.nan
    assert_like_pytorch((query, key, key), {})


def test_a_call_that_needs_a_gradient_is_left(greedy, run):
    query = torch.randn(1, 2, 40, 16, requires_grad=True)
    attention(query, query, query).sum().backward()
    assert run.taken == 0 and "a gradient may be needed" in str(run)
