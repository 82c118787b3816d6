"""`halfbyte.quantize` and `halfbyte.nvfp4`, against the reference vectors and other libraries."""

import pickle

import bitsandbytes.functional
import gguf
import pytest
import torch
from compressed_tensors.quantization import (
    QuantizationStatus,
    forward_quantize,
    preset_name_to_scheme,
)
from training import assert_identical, normal, relative_error, vectors

import halfbyte
from halfbyte import nvfp4

FORMATS = ["nvfp4", "nf4", "nf3", *(f"int{bits}" for bits in range(2, 9)), "q4_0", "q8_0"]
BLOCKWISE, LAYOUT = vectors("blockwise"), vectors("nvfp4_layout")


def cases(collection, operation):
    return [name for name, (settings, _) in collection.items() if settings["op"] == operation]


@pytest.mark.parametrize("case", cases(BLOCKWISE, "quantize"))
def test_the_blockwise_vectors_match(case):
    given, expected = BLOCKWISE[case]
    q = halfbyte.quantize(
        expected["input"],
        ("nf" if given["use_normal_float"] else "int") + str(given["nbits"]),
        block_size="tensor" if case.startswith("ragged") else given["blocksize"],
        clip=None
        if given["clip_method"] == "no"
        else (given["clip_method"], given["clip_threshold"]),
        scale_shift=given["scale_shift"],
        range="minmax",
        scale="max",
    )
    assert q.outliers == expected["outliers"].item()
    output, theirs = q.dequantize().flatten(), expected["output"].flatten()
    # Under the shift, the original gives block maxima a code that does not fit.
    highs = q.parts()["max"].repeat_interleave(-(-len(theirs) // len(q.parts()["max"])))
    compared = theirs <= highs if given["scale_shift"] else torch.ones_like(theirs).bool()
    assert compared.float().mean() > 0.8
    torch.testing.assert_close(output[compared], theirs[compared], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("case", cases(BLOCKWISE, "dequantize"))
def test_the_decoding_vectors_match(case):
    expected = BLOCKWISE[case][1]
    size = 16 if len(expected["maxima"]) > 1 else "tensor"
    layer = halfbyte.nn.Linear(
        halfbyte.quantize(expected["output"], "int4", block_size=size, scale="max")
    )
    stored = halfbyte.pack(expected["codes"].flatten()), expected["minima"], expected["maxima"]
    state = layer.state_dict()
    pairs = zip(["weight_packed", "weight_min", "weight_max"], stored, strict=True)
    layer.load_state_dict({key: part.reshape(state[key].shape) for key, part in pairs})
    torch.testing.assert_close(layer.weight.clone(), expected["output"], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("case", cases(BLOCKWISE, "pack"))
def test_the_packing_vectors_match(case):
    expected = BLOCKWISE[case][1]
    codes, packed = expected["input"], expected["packed"]
    assert_identical(halfbyte.pack(codes, "high-first"), packed)
    assert_identical(halfbyte.pack(codes), packed >> 4 | packed << 4)
    for order in ["low-first", "high-first"]:
        assert_identical(halfbyte.unpack(halfbyte.pack(codes, order), codes.shape[1], order), codes)


@pytest.mark.parametrize("case", cases(LAYOUT, "swizzle") + cases(LAYOUT, "interleave"))
def test_the_layout_vectors_match_and_invert(case):
    given, expected = LAYOUT[case]
    source, result = expected["input"], expected["output"]
    if given["op"] == "swizzle":
        assert_identical(nvfp4.swizzle_scales(source), result)
        assert_identical(nvfp4.unswizzle_scales(result, *source.shape), source)
    else:
        options = given["group_size"], given["dim"]
        assert_identical(nvfp4.interleave_linear_and_gate(source, *options), result)
        assert_identical(nvfp4.deinterleave_linear_and_gate(result, *options), source)


@pytest.mark.parametrize("case", cases(LAYOUT, "post_load"))
def test_fused_layers_match_the_vectors_and_keep_each_scale(case):
    given, expected = LAYOUT[case]
    codes, scales = expected["in.weight"], expected["in.weight_scale"]
    if given["swiglu"]:
        mixed = [nvfp4.interleave_linear_and_gate(t.roll(len(t) // 2, 0)) for t in (codes, scales)]
        assert_identical(mixed[0], expected["out.weight_swiglu_interleaved"])
        swizzled = expected["out.weight_scale_swiglu_interleaved"]
        assert_identical(nvfp4.swizzle_scales(mixed[1]), swizzled)
    else:
        assert_identical(nvfp4.swizzle_scales(scales), expected["out.weight_scale_interleaved"])

    layer, shards = nvfp4.FusedLinear(given["k"], given["widths"], swiglu=given["swiglu"]), []
    x = normal((2, 3, given["k"]), 0)
    for i, parts in enumerate(
        zip(*(t.split(given["widths"]) for t in (codes, scales)), strict=True)
    ):
        with pytest.raises(RuntimeError, match=f"shard {i} was never loaded"):
            layer(x)
        shards.append(nvfp4.from_parts(*parts, expected["in.weight_scale_2"][i]))
        layer.load_shard(i, shards[i], expected["in.input_scale"][i])
    assert layer.input_scale == expected["out.input_scale"].item()
    encoded = nvfp4.encode_input(x, layer.input_scale)
    outputs = [encoded.dequantize() @ shard.dequantize().T for shard in shards]
    silu = torch.nn.functional.silu
    reference = silu(outputs[0]) * outputs[1] if given["swiglu"] else torch.cat(outputs, -1)
    assert relative_error(layer(x), reference) < 1e-5
    assert_identical(layer(encoded), layer(x).bfloat16())


def test_w4a4_agrees_with_compressed_tensors():
    x, dense = normal((37, 96), 0), torch.nn.Linear(96, 40)
    scale = x.abs().max().item() / 2688
    layer = halfbyte.nn.Linear.from_float(dense, input_scale=scale)
    arguments = preset_name_to_scheme("NVFP4", ["Linear"]).input_activations
    dense.input_global_scale = torch.tensor([1 / scale])
    dense.quantization_status = QuantizationStatus.FROZEN
    rounded = forward_quantize(dense, x[None], "input", arguments)[0]
    expected = torch.nn.functional.linear(rounded, layer.quantized().dequantize(), dense.bias)
    assert relative_error(layer(x), expected) < 1e-4
    assert relative_error(rounded, x) > 0.05


def test_slices_for_tensor_parallelism_add_up():
    q, x = halfbyte.quantize(normal((24, 96), 0)), normal((5, 96), 1)
    layer = halfbyte.nn.Linear
    by_rows = torch.cat([layer(q.narrow(0, start, 12))(x) for start in [0, 12]], 1)
    by_columns = sum(layer(q.narrow(1, start, 48))(x[:, start : start + 48]) for start in [0, 48])
    assert_identical(by_rows, layer(q)(x))
    assert relative_error(by_columns, by_rows) < 1e-6
    with pytest.raises(ValueError, match="multiples of 16"):
        q.narrow(1, 8, 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_plain_rules_give_other_libraries_bytes(dtype):
    weights = normal((33, 160), 0).to(dtype)
    weights[2] = 0
    codes, state = bitsandbytes.functional.quantize_4bit(weights, blocksize=64, quant_type="nf4")
    ours = halfbyte.quantize(weights, "nf4", scale="max").parts()
    assert_identical(ours["packed"] >> 4 | ours["packed"] << 4, codes.view(33, -1))
    assert_identical(ours["max"].float(), state.absmax)
    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = halfbyte.quantize(weights, "q4_0", scale="max").parts()["packed"]
    assert_identical(blocks, torch.from_numpy(gguf.quantize(weights.float().numpy(), kind)))
    searched = halfbyte.quantize(weights.float(), "q4_0")
    decoded = gguf.dequantize(searched.parts()["packed"].numpy(), kind)
    assert_identical(searched.dequantize(), torch.from_numpy(decoded))


def test_mxfp4_is_what_llama_cpp_makes_and_reads():
    weights, kind = (
        normal((33, 160), 0) * 2.0 ** normal((33, 1), 1),
        gguf.GGMLQuantizationType.MXFP4,
    )
    weights[2] = 0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weights.numpy(), kind), kind))
    assert torch.equal(halfbyte.quantize(weights, "mxfp4", scale="max").dequantize(), theirs)
    searched = pickle.loads(pickle.dumps(halfbyte.quantize(weights, "mxfp4")))
    assert relative_error(searched.dequantize(), weights) < relative_error(theirs, weights)
    assert searched.nbytes == weights.numel() * 4.25 / 8
    assert halfbyte.quantize(normal((3, 33), 0), "mxfp4").dequantize().shape == (3, 33)


@pytest.mark.parametrize("format", FORMATS)
def test_awkward_tensors_round_trip_and_are_left_alone(format):
    bits = int(next(character for character in format if character.isdigit()))
    noises = [normal((length,), length) for length in [0, 1, 63, 65, 4097]]
    tiny = (normal((64, 64), 1) * 1e-4).half()
    for data in [*noises, normal((40, 3, 64), 0).transpose(0, 2), tiny, torch.tensor(2.0)]:
        before, q = data.clone(), halfbyte.quantize(data, format)
        restored = q.dequantize()
        assert (restored.shape, restored.dtype) == (data.shape, data.dtype)
        assert not data.numel() or relative_error(restored, data) < 2.2 / 2**bits + 0.01
        assert_identical(data, before)
        assert_identical(pickle.loads(pickle.dumps(q)).dequantize(), restored)
    for value in [0.0, 0.3, -7.0]:
        constant = torch.full((3, 64), value)
        restored = halfbyte.quantize(constant, format).dequantize()
        torch.testing.assert_close(restored, constant, rtol=4e-3, atol=0)
    minute = (normal((256,), 0) * 1e-6).half()
    assert (
        relative_error(halfbyte.quantize(minute, format).dequantize(), minute) < 0.1 + 2 / 2**bits
    )
    extra = {"nf4": 0.25, "nf3": 0.25}.get(format, 0.5)
    assert halfbyte.quantize(tiny, format).nbytes == pytest.approx(512 * (bits + extra), abs=4)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("int9", {}, "nvfp4, mxfp4, nf4, nf3"),
        ("nvfp4", {"block_size": 32}, "block_size has no effect.*nf4, nf3, int2"),
        ("q4_0", {"clip": ("iqr", 1)}, "clip has no effect"),
        ("q8_0", {"scale": "max"}, "scale has no effect"),
        ("nf4", {"scale_shift": True}, "scale_shift has no effect.*of int2"),
        ("int4", {"scale_shift": True, "range": "absmax"}, "minmax"),
        ("int4", {"range": "full"}, "absmax, minmax"),
        ("int4", {"block_size": 0}, "at least 1"),
        ("int4", {"clip": ("median", 1)}, "zscore or iqr"),
        ("int4", {"clip": ("block_percentage", 5)}, "share"),
        ("int4", {}, "row 0, column 1"),
    ],
)
def test_bad_arguments_list_the_choices(format, options, message):
    with pytest.raises(ValueError, match=message):
        halfbyte.quantize(torch.tensor([1.0, torch.inf]), format, **options)
