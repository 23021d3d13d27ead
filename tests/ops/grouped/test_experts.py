"""Grouped products of quantised experts, with a bias, and the gradient of their weights."""

import itertools
import pickle

import numpy as np
import pytest
from ml_dtypes import bfloat16

import anygemm as ag
from anygemm.core.options import Options
from anygemm.ops.grouped.operation import run_sums
from anygemm.ops.quantised import stacks, stored
from anygemm.ops.quantised.weights import around, header_of
from tests.support import Guarded, exact_product, quantised, random_values, require, small_integers
from tests.support.quantised import stack_of

ENDS = np.array([0, 5, 5, 140, 141], np.int32)  # with empty groups, and rows left over


def groups_of(ends, rows):
    bounds = np.maximum.accumulate(np.clip([0, *ends], 0, rows))
    return [slice(*pair) for pair in itertools.pairwise(bounds)]


def assert_grouped(result, x, values, ends, bias=None):
    groups = groups_of(ends, len(x))
    for number, rows in enumerate(groups):
        added = {} if bias is None else {"epilogue": lambda total, own: total + own, "operands": [bias[number]]}
        quantised.assert_product(result[rows], x[rows], values[number], **added)
    assert not result[groups[-1].stop :].any()


@pytest.mark.parametrize("name", quantised.FORMATS)
def test_every_format(device, name):
    if device in ("opencl", "webgpu") and name not in ("int4", "Q6_K", "shuffled"):
        return pytest.skip("the formats are decoded by the same code as without groups")
    weights, values = stack_of(name, 5, 40, 512)
    dtype = bfloat16 if device == "cuda" else np.float32
    x, bias = random_values((150, 512), dtype), random_values((5, 40), dtype, 1)
    out = Guarded(np.empty((150, 40), dtype), device, poisoned=True)
    ag.grouped_matmul(
        Guarded(x, device).array,
        ag.to_device(weights, device).mT,
        ENDS,
        bias=Guarded(bias, device).array,
        out=out.array,
    )
    assert_grouped(out.read(), x, values.mT, ENDS, bias)


@pytest.mark.parametrize("name", ["int4", "shuffled"])
@pytest.mark.parametrize("is_sideways", [False, True])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_either_way_round_and_from_the_host(device, name, is_sideways, is_streamed):
    weights, values = stack_of(name, 5, 40, 256)
    b, values = (weights, values) if is_sideways else (weights.mT, values.mT)
    x, bias = random_values((150, b.shape[1]), "f4"), random_values((5, b.shape[2]), "f4", 1)
    a, b, own = (x, b, bias) if is_streamed else (ag.to_device(each, device) for each in (x, b, bias))
    assert_grouped(np.asarray(ag.grouped_matmul(a, b, ENDS, bias=own, device=device)), x, values, ENDS, bias)


@pytest.mark.parametrize("kernel", ["cpu.decoding", "cpu.blocked", "cpu.dot", "cuda.wgmma", "cuda.mma", "cuda.blocked"])
@pytest.mark.parametrize("rows", [1, 7, 700])
def test_each_kernel_takes_experts(kernel, rows):
    device = require(kernel.partition(".")[0])
    weights, values = stack_of("int4", 70, 136, 300)
    ends = np.sort(np.random.default_rng(0).integers(rows + 1, size=70))
    x, bias = random_values((rows, 300), bfloat16), random_values((70, 136), bfloat16, 1)
    a, b, own = (ag.to_device(each, device) for each in (x, weights.mT, bias))
    assert_grouped(np.asarray(ag.grouped_matmul(a, b, ends, bias=own, kernel=kernel)), x, values.mT, ends, bias)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16, np.int8, np.complex64])
@pytest.mark.parametrize("k", [0, 40])
def test_a_bias_reaches_its_own_group_alone(device, dtype, k):
    if (device, dtype) == ("webgpu", np.complex64):
        return pytest.skip("WebGPU has no complex numbers")
    a, b, bias = (small_integers(shape, dtype, 1) for shape in ((150, k), (5, k, 72), (5, 72)))
    expected = np.zeros((150, 72), complex if dtype is np.complex64 else float)
    for number, rows in enumerate(groups_of(ENDS, 150)):
        expected[rows] = exact_product(a[rows], b[number]) + bias[number]
    expected = expected.astype(np.int32 if dtype is np.int8 else dtype).astype(dtype)
    arrays = Guarded(a, device).array, Guarded(b, device).array, ENDS
    np.testing.assert_array_equal(ag.grouped_matmul(*arrays, bias=Guarded(bias, device, "col").array), expected)
    for memory in (None, 40_000):  # all the groups at once, and one at a time
        np.testing.assert_array_equal(ag.grouped_matmul(a, b, ENDS, bias=bias, device=device, memory=memory), expected)


def test_experts_past_one_binding(pretend):
    pretend(device := require("webgpu"), max_binding=1 << 15)
    weights, values = stack_of("int4", 5, 40, 512)
    x, bias, ends = random_values((12, 512), "f4"), random_values((5, 40), "f4", 1), [1, 1, 4, 9, 11]
    a, b, own = (ag.to_device(each, device) for each in (x, weights.mT, bias))
    assert_grouped(np.asarray(ag.grouped_matmul(a, b, ends, bias=own)), x, values.mT, ends, bias)


@pytest.mark.parametrize("kernel", ["cpu.blocked", "opencl.blocked", "cuda.wgmma", "cuda.mma", "cuda.blocked"])
@pytest.mark.parametrize("ends", [[0, 5, 5, 140, 141], [300], [300, 20, -7, 310, 2**31 - 1], range(0, 280, 4)])
def test_the_weights_gradient_sums_each_groups_rows(kernel, ends):
    device = require(kernel.partition(".")[0])
    ends = np.array(ends, np.int32) if device != "cpu" else np.maximum.accumulate(np.clip(ends, 0, 300))
    a, b = small_integers((300, 136), bfloat16, 1), small_integers((300, 264), bfloat16, 2)
    a[141], b[141] = np.nan, np.inf  # which only its own group may see
    arrays = (Guarded(each, device).array for each in (a, b, ends))
    result = run_sums(*arrays, Options(dtype=np.float32, kernel=kernel))
    with np.errstate(invalid="ignore"):
        expected = [exact_product(a[rows].T, b[rows]) for rows in groups_of(ends, 300)]
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("name", quantised.FORMATS)
def test_a_stack_holds_its_experts_values(name):
    weights, values = stack_of(name, 3, 24, 256)
    np.testing.assert_array_equal(weights.dequantize(), values)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(weights.mT)).dequantize(), values.mT)
    np.testing.assert_array_equal(weights.mT[-1].dequantize(), values[2].T)
    content, header = weights._content(), header_of(weights)
    np.testing.assert_array_equal(stored.expanded(stored.compact(content, header), header), content)


@pytest.mark.parametrize("group", [32, 40])
def test_an_expert_is_a_matrix_like_any_other(device, group):
    floats = random_values((3, 24, 200), "f4")
    expert, x = ag.to_device(ag.quantize(floats, "int4", group), device)[1], random_values((5, 200), "f4")
    values = ag.quantize(floats[1], "int4", group).dequantize()
    np.testing.assert_array_equal(expert.dequantize(), values)
    quantised.assert_product(ag.to_device(x, device) @ expert.T, x, values.T)


@pytest.mark.parametrize("name", ["int4", "nvfp4", "Q6_K", "shuffled"])
@pytest.mark.parametrize(("n", "is_interleaved"), [(32, False), (24, False), (24, True)])
def test_joining_two_stacks_changes_no_weight(name, n, is_interleaved):
    weights, values = stack_of(name, 2, n, 256)
    first = stacks.Content(weights._content(), weights._coded, weights.shape)
    memory = first.memory.copy()
    for expert in first._replace(memory=memory).matrices():
        expert.memory[:64] ^= 0x55
    second = first._replace(memory=memory)
    memory, coded, shape = stacks.joined(first, second, is_interleaved)
    expected = np.stack([values, second.decoded()], 1 + is_interleaved).reshape(2, 2 * n, 256)
    np.testing.assert_array_equal(around(memory, stored.header_for(coded, shape)).dequantize(), expected)


def test_bad_calls_name_their_cause():
    weights, x = ag.quantize(np.ones((2, 16, 32)), "int4"), np.ones((4, 32), "f4")
    for call, error, message in [
        (lambda: ag.matmul(x, weights.mT), TypeError, "only grouped_matmul takes"),
        (lambda: weights.T, ValueError, r"use \.mT"),
        (lambda: weights[2], IndexError, "no expert 2"),
        (lambda: weights[:1], TypeError, "the number of one expert"),
        (lambda: weights[0][0], TypeError, "only a stack"),
        (lambda: ag.grouped_matmul(x, weights[0].T, [4]), ValueError, r"b \(groups, K, N\)"),
        (lambda: ag.grouped_matmul(x, weights.mT, [1, 4], bias=np.ones(16)), ValueError, r"bias must .* \(2, 16\)"),
        (lambda: ag.quantize(np.ones((0, 16, 32)), "int4"), ValueError, "at least one expert"),
        (lambda: ag.quantize(np.ones((1, 2, 16, 32)), "int4"), ValueError, r"\(E, N, K\)"),
    ]:
        with pytest.raises(error, match=message):
            call()
