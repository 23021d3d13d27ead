"""Making and importing weights."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import anygemm as ag
from anygemm.ops.quantised import layout, rounding, stored
from anygemm.ops.quantised.weights import header_of
from anygemm.support import dtypes
from tests.support import random_values
from tests.support.quantised import (
    FORMATS,
    GGUF,
    IMPORTED,
    OWN,
    WIDENED,
    awq_arrays,
    gguf_tensor,
    gptq_arrays,
    nf4_arrays,
    weights_of,
)


@pytest.mark.parametrize("name", sorted({*IMPORTED, *WIDENED}))
def test_importing_changes_no_weight(name, monkeypatch):
    monkeypatch.setattr(layout, "_WEIGHTS_AT_ONCE", 1)  # so that there are several bands
    weights, values = weights_of(name)
    np.testing.assert_array_equal(weights.dequantize(), values, strict=True)
    np.testing.assert_array_equal(weights.T.dequantize(), values.T, strict=True)
    assert (weights.shape, weights.T.shape, weights.T.T.shape) == ((40, 512), (512, 40), (40, 512))


@pytest.mark.parametrize("name", GGUF)
def test_a_gguf_tensor_stays_about_its_size(name):
    tensor, _ = gguf_tensor(name, 32, 1024)
    assert 1 <= ag.Quantized.from_gguf(tensor).nbytes / tensor.data.nbytes < {"Q2_K": 1.24, "Q3_K": 1.1}.get(name, 1.06)


def test_a_gguf_file(tmp_path):
    gguf = pytest.importorskip("gguf")
    kind, writer = gguf.GGMLQuantizationType.Q5_1, gguf.GGUFWriter(tmp_path / "w.gguf", "llama")
    writer.add_tensor("w", gguf.quants.quantize(random_values((5, 96), "f4"), kind), raw_dtype=kind)
    writer.add_tensor("norm", np.ones((2, 32), "f4"))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    tensor, norm = gguf.GGUFReader(tmp_path / "w.gguf").tensors
    np.testing.assert_array_equal(
        ag.Quantized.from_gguf(tensor).dequantize(), gguf.quants.dequantize(tensor.data, kind)
    )
    with pytest.raises(ValueError, match="norm has the GGUF type F32"):
        ag.Quantized.from_gguf(norm)


@pytest.mark.parametrize(
    "groups", [np.arange(200) // 64, np.zeros(200, int), np.arange(200) // 40, np.arange(200) ** 2 % 7]
)
@pytest.mark.parametrize(("version", "dtype"), [(1, dtypes.BFLOAT16), (2, np.float32)])
def test_gptq_with_any_groups(groups, version, dtype):
    arrays, values = gptq_arrays(24, 200, 4, groups, version, dtype)
    np.testing.assert_array_equal(ag.Quantized.from_gptq(*arrays, groups, version=version).dequantize(), values)


@pytest.mark.parametrize(("n", "k", "block"), [(3, 7, 64), (20, 96, 64), (17, 100, 128), (2, 4096, 2048), (1, 50, 64)])
def test_nf4_blocks_run_on_into_the_next_row(n, k, block):
    arrays, values = nf4_arrays(n, k, block)
    np.testing.assert_array_equal(ag.Quantized.from_nf4(*arrays, (n, k), block=block).dequantize(), values)


@pytest.mark.parametrize("shape", [(24, 256), (5, 50)])
def test_nf4_as_bitsandbytes_reads_it(shape):
    functional, torch = pytest.importorskip("bitsandbytes.functional"), pytest.importorskip("torch")
    for is_nested in (False, True):
        weight = torch.from_numpy(random_values(shape, "f4"))
        packed, state = functional.quantize_4bit(weight, quant_type="nf4", compress_statistics=is_nested)
        assert ag.Quantized.from_nf4(packed, state).dequantize().equal(functional.dequantize_4bit(packed, state))
    packed, state = functional.quantize_4bit(torch.from_numpy(random_values(shape, "f4")), quant_type="nf4")
    ours = ag.Quantized.from_nf4(packed, state.absmax, shape, block=state.blocksize)
    assert ours.dequantize().equal(functional.dequantize_4bit(packed, state))


def test_other_states_of_bitsandbytes_are_refused():
    bnb, torch = pytest.importorskip("bitsandbytes"), pytest.importorskip("torch")
    weight = torch.from_numpy(random_values((64, 128), "f4"))
    with pytest.raises(ValueError, match="quant_type 'fp4'"):
        ag.Quantized.from_nf4(*bnb.functional.quantize_4bit(weight))
    parameter = bnb.nn.Params4bit(weight, quant_type="fp4", compress_statistics=False).to("cpu")
    with pytest.raises(ValueError, match="quant_type 'fp4'"):
        ag.Quantized.from_nf4(parameter, parameter.quant_state.absmax, weight.shape)
    packed, state = bnb.functional._convert_weight_packed_for_cpu(
        *bnb.functional.quantize_4bit(weight, quant_type="nf4")
    )
    for arguments in ([state], [state.absmax, state.shape]):
        with pytest.raises(ValueError, match="repacked"):
            ag.Quantized.from_nf4(packed, *arguments)


@pytest.mark.parametrize(
    ("bits", "word", "zeros"), [(4, 0x7777776F, [0, 8, 8, 8, 8, 8, 8, 8]), (8, 0x7F7EFEFF, [0, 0, 128, 128])]
)
def test_a_zero_point_of_gptq_version_1_borrows_from_its_neighbour(bits, word, zeros):
    qweight, scales = np.zeros((1, len(zeros)), np.int32), np.ones((1, len(zeros)), np.float16)
    weights = ag.Quantized.from_gptq(qweight, np.array([[word]], np.int32), scales, bits=bits)
    assert (-weights.dequantize()[:, 0]).tolist() == zeros


@pytest.mark.parametrize(("k", "group", "other"), [(192, 128, 96), (960, 128, 120), (192, 96, 128), (320, 96, 80)])
def test_a_group_size_is_never_guessed(k, group, other):
    (gptq, gptq_values), (awq, awq_values) = gptq_arrays(8, k, 4, np.arange(k) // group), awq_arrays(8, k, group)
    for importer, arrays, values in (
        (ag.Quantized.from_gptq, gptq, gptq_values),
        (ag.Quantized.from_awq, awq, awq_values),
    ):
        np.testing.assert_array_equal(importer(*arrays, group=group).dequantize(), values)
        with pytest.raises(ValueError, match=rf"\b{other}\b.* weights each; pass group="):
            importer(*arrays)
        with pytest.raises(ValueError, match="group=32 cuts"):
            importer(*arrays, group=32)


@pytest.mark.parametrize(("k", "group"), [(256, 128), (320, 128), (576, 96), (200, -1)])
def test_a_group_size_that_the_shapes_settle_needs_no_argument(k, group):
    arrays, values = gptq_arrays(8, k, 4, np.arange(k) // (group if group > 0 else k))
    for keywords in ({}, {"group": group}, {"g_idx": np.zeros(k, np.int32)}):
        np.testing.assert_array_equal(ag.Quantized.from_gptq(*arrays, **keywords).dequantize(), values)


def test_a_big_endian_gguf_file_is_refused(tmp_path):
    gguf = pytest.importorskip("gguf")
    kind, writer = (
        gguf.GGMLQuantizationType.Q8_0,
        gguf.GGUFWriter(tmp_path / "w", "llama", endianess=gguf.GGUFEndian.BIG),
    )
    writer.add_tensor("w", gguf.quants.quantize(random_values((5, 96), "f4"), kind), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    with pytest.raises(ValueError, match="big-endian"):
        ag.Quantized.from_gguf(gguf.GGUFReader(tmp_path / "w").tensors[0])


GROUPED = [(name, group) for name in OWN for group in ([None] if "fp4" in name else [16, 128])]


@pytest.mark.parametrize(("name", "group"), GROUPED)
def test_rounding_twice_changes_nothing(name, group):
    weight = random_values((500, 1024), "f4") ** 3
    weight[:100] = np.abs(weight[:100])
    once = ag.quantize(weight, name, group).dequantize()
    np.testing.assert_array_equal(ag.quantize(once, name, group).dequantize(), once)


def plainly_rounded(weight, name):
    """Rounds each row as one group, with the scale that its extremes give."""
    if name == "int4":
        lowest, highest = weight.min(1, keepdims=True, initial=0), weight.max(1, keepdims=True, initial=0)
        scales = (highest - lowest) / 15
        zeros = np.rint(-lowest / scales)
        return (np.clip(np.rint(weight / scales) + zeros, 0, 15) - zeros) * scales
    levels = np.array(rounding.FORMATS[name].coding.levels.values)
    scales = np.abs(weight).max(1, keepdims=True) / levels.max()
    scales = 2 ** np.ceil(np.log2(scales)) if name == "mxfp4" else scales
    return levels[np.abs((weight / scales)[..., None] - levels).argmin(-1)] * scales


@pytest.mark.parametrize(("name", "group"), [("int4", 32), ("int4", 128), ("nf4", 64), ("mxfp4", 32), ("nvfp4", 16)])
def test_the_search_beats_plain_rounding(name, group):
    weight = np.random.default_rng(0).standard_normal((512, 256), np.float32)
    plain = plainly_rounded(weight.reshape(-1, group), name).reshape(weight.shape)
    searched = ag.quantize(weight, name, group).dequantize()
    assert np.square(searched - weight).mean() < 0.96 * np.square(plain - weight).mean()


def test_a_column_of_small_weights_is_rounded_with_more_care():
    weight = np.random.default_rng(0).standard_normal((512, 256), np.float32)
    weight[:, 5::32] /= 4
    errors = np.square(ag.quantize(weight, "int4", 32).dequantize() - weight)
    assert errors[:, 5::32].mean() < 0.7 * errors[:, 6::32].mean()


@given(
    st.sampled_from(OWN),
    st.integers(1, 40),
    st.integers(1, 300),
    st.sampled_from([16, 32, 48, 100, 128, 256, 1000]),
    st.sampled_from([1e-30, 1, 1e30]),
)
def test_each_weight_goes_to_a_nearest_level(name, n, k, group, size):
    """No weight is nearer to the value that another of its group was given, and none is more than a step away."""
    weight, group = random_values((n, k), "f4") * np.float32(size), {"mxfp4": 32, "nvfp4": 16}.get(name, group)
    weight[0, :group] = 0
    rounded = ag.quantize(weight, name, group).dequantize()
    assert not rounded[0, :group].any()
    for start in range(0, k, group):
        part, given_values = (each[:, start : start + group].astype(float) for each in (weight, rounded))
        errors, largest = np.abs(given_values - part), np.abs(part).max(1, keepdims=True)
        assert (errors <= np.abs(given_values[:, None] - part[..., None]).min(-1) + 1e-6 * largest).all()
        assert (errors <= largest * {"int8": 1 / 126, "fp8": 1 / 27, "mxfp4": 1 / 2}.get(name, 1 / 4)).all()


@pytest.mark.parametrize(("name", "group"), [*GROUPED, ("int4", 50)])
def test_pytorch_rounds_packs_and_decodes_as_numpy_does(name, group, place):
    torch = pytest.importorskip("torch")
    weight, group = random_values((70, 300), "f4"), rounding.checked_group(name, group)
    tensor = torch.from_numpy(weight).to(place)
    content, coded = layout.packed(rounding.rounded(tensor, name, group), tensor)
    values = layout.read(content.cpu().numpy(), coded, 70, 300)
    wanted = torch.tensor([69, 3, 3, 16], device=place)
    np.testing.assert_array_equal(layout.read(content, coded, 70, 300, wanted).cpu(), values[[69, 3, 3, 16]])
    # The libraries add the errors up in different orders, so a near tie between two scales may go either way.
    assert (values != ag.quantize(weight, name, group).dequantize()).mean() < 0.01


@pytest.mark.parametrize("name", FORMATS)
def test_pytorch_decodes_every_format(name, place):
    torch, (weights, values) = pytest.importorskip("torch"), weights_of(name)
    content = torch.from_numpy(weights._content()).to(place)
    np.testing.assert_array_equal(layout.read(content, weights._coded, *values.shape).cpu(), values)


@given(st.sampled_from(FORMATS), st.integers(1, 5), st.integers(0, 300))
def test_the_compact_form_loses_nothing(name, eighths, k):
    weights = weights_of(name, 8 * eighths, k if name in OWN else 256)[0]
    header, content = header_of(weights), weights._content()
    assert stored.described_by(header)[0].coding == weights._coded.coding
    np.testing.assert_array_equal(stored.expanded(stored.compact(content, header), header), content)


def test_the_compact_form_has_no_padding():
    weights = ag.quantize(np.ones((32, 576)), "int4", 32)
    saved = stored.compact(weights._content(), header_of(weights))
    assert saved.size == 32 * 576 * (4 + (16 + 4) / 32) / 8
    with pytest.raises(ValueError, match="damaged"):
        stored.expanded(saved[:-1], header_of(weights))


@pytest.mark.parametrize(
    ("name", "bits"), [("int8", 8.25), ("int4", 4.25), ("nf4", 4.25), ("mxfp4", 4.25), ("nvfp4", 4.75), ("fp8", 8.25)]
)
def test_sizes(name, bits):
    assert ag.quantize(np.ones((32, 1024)), name).nbytes == 32 * 1024 * bits / 8


@pytest.mark.parametrize("shape", [(0, 8), (8, 0)])
def test_empty_weights(shape):
    weights = ag.quantize(np.ones(shape), "int4")
    assert weights.dequantize().shape == shape
    np.testing.assert_array_equal(np.ones((2, shape[1])) @ weights.T, np.zeros((2, shape[0])), strict=True)


def test_tensors_give_tensors(place):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.randn(20, 70, device=place, dtype=torch.bfloat16))
    values = ag.quantize(weight, "int8").dequantize()
    assert (values.device, values.dtype) == (weight.device, torch.float32) and (values - weight).abs().max() < 0.03


@pytest.mark.parametrize("name", ["int4", "shuffled"])
def test_copies_and_pickles(name, device):
    weights, values = weights_of(name)
    placed = ag.to_device(weights.T, device)
    for each in (pickle.loads(pickle.dumps(placed)), copy.deepcopy(placed), ag.pack(placed)):
        assert each.device == placed.device and each.nbytes == weights.nbytes
        np.testing.assert_array_equal(ag.to_device(each, "cpu").dequantize(), values.T)


def with_one(value):
    weight = np.ones((40, 9))
    weight[33, 2] = value
    return weight


GPTQ, AWQ, NF4 = gptq_arrays(16, 64, 4, np.arange(64) // 32)[0], awq_arrays(16, 64, 32)[0], nf4_arrays(4, 64)[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ag.quantize(with_one(1), "int3"), "unknown format 'int3'"),
        (lambda: ag.quantize(with_one(np.nan), "int4"), r"weight\[33, 2\] is nan"),
        (lambda: ag.quantize(with_one(-np.inf), "nf4"), "is -inf"),
        (lambda: ag.quantize(with_one(1e300), "int8"), "is 1e.300"),
        (lambda: ag.quantize(with_one(1), "int4", 0), "group must be 1 or more"),
        (lambda: ag.quantize(with_one(1), "mxfp4", 128), "mxfp4 has groups of 32"),
        (lambda: ag.quantize(with_one(1), "int4", 1.5), "whole number"),
        (lambda: ag.quantize(np.ones(8), "int4"), r"shape \(N, K\)"),
        (lambda: ag.quantize(np.ones((2, 2), complex), "int4"), "real numbers"),
        (lambda: ag.Quantized.from_gguf(np.ones(3)), "ReaderTensor"),
        (lambda: ag.Quantized.from_gptq(*GPTQ, bits=3), "4 or 8"),
        (lambda: ag.Quantized.from_gptq(*GPTQ, bits=8), "qzeros has shape"),
        (lambda: ag.Quantized.from_gptq(*GPTQ, version=0), "1 or 2"),
        (lambda: ag.Quantized.from_gptq(*GPTQ[:2], GPTQ[2].T), "scales has shape"),
        (lambda: ag.Quantized.from_gptq(*GPTQ, np.zeros(63, int)), "g_idx has shape"),
        (lambda: ag.Quantized.from_gptq(*GPTQ, np.full(64, 2)), "from 0 to 1"),
        (lambda: ag.Quantized.from_gptq(*GPTQ, np.arange(64) // 32, group=16), "g_idx has a group of 32"),
        (
            lambda: ag.Quantized.from_gptq(*gptq_arrays(8, 64, 4, np.arange(64) // 16)[0], np.arange(64) // 32),
            "counts 2",
        ),
        (lambda: ag.Quantized.from_nf4(*NF4), "needs the weights' shape"),
        (lambda: ag.Quantized.from_gptq(GPTQ[0].astype(float), *GPTQ[1:]), "qweight must be int32"),
        (lambda: ag.Quantized.from_awq(*GPTQ), "scales has shape"),
        (lambda: ag.Quantized.from_awq(AWQ[0][:1], *AWQ[1:]), "2 groups"),
        (lambda: ag.Quantized.from_nf4(*NF4, (4, 128)), "packed has 128 items"),
        (lambda: ag.Quantized.from_nf4(*NF4, (4, 64), block=32), "absmax has 4 items"),
        (lambda: ag.Quantized.from_nf4(NF4[0], NF4[1].astype("u1"), (4, 64)), "itself quantised"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
