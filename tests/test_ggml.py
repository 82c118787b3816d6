"""llama.cpp's K and IQ formats, against gguf's own decoder."""

import gguf
import numpy
import pytest
import torch
from support import ENGLISH, halfbyte, kl, load, our_logits, random_tokens, results, save_model

import halfbyte as package
from halfbyte._encoding import Encoding

FORMATS = ["q3_k", "iq4_xs", "iq4_nl", "q4_k", "q4_1", "q5_0", "q5_k", "q5_1", "q6_k"]
SAMPLE = ["--calibrate", ENGLISH, "--calibration-windows", 4]
TOKENS = random_tokens(40)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": 256, "intermediate_size": 288, "num_hidden_layers": 1}
    return save_model(tmp_path_factory.mktemp("wide") / "model", **sizes)


def their_values(blocks, format):
    kind = gguf.GGMLQuantizationType[format.upper()]
    return torch.from_numpy(gguf.dequantize(numpy.asarray(blocks), kind))


@pytest.mark.parametrize("format", FORMATS)
def test_gguf_decodes_any_bytes_as_we_do(format):
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]
    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (20, 512 // block, size), dtype=torch.uint8, generator=generator)
    # These bytes may be the top of a scale, which then stays finite.
    blocks[..., [1, 3, -1]] &= 0xBF
    packed = Encoding(format).join((20, 512), {"packed": blocks.flatten(1)})
    ours = torch.frombuffer(packed.decode(package._cpu.current()), dtype=torch.float32)
    assert torch.equal(ours.view(20, 512), their_values(blocks.flatten(1), format))


@pytest.mark.parametrize("format", ["q4_1", "q5_0", "q5_1"])
def test_the_search_loses_less_than_ggufs_encoder(format):
    weights = torch.randn(32, 256, generator=torch.Generator().manual_seed(0))
    theirs = gguf.quantize(weights.numpy(), gguf.GGMLQuantizationType[format.upper()])
    ours = package.quantize(weights, format).dequantize()
    assert (ours - weights).norm() < 0.96 * (their_values(theirs, format) - weights).norm()


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_holds_what_the_decoder_runs(format, wide, tmp_path, out):
    file = tmp_path / "a.gguf"
    notes = halfbyte("quantize", wide, "-o", file, "--format", format.upper()).stderr
    halfbyte("quantize", wide, "-o", out, "--format", format, "--layout", "dense")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}
    up, down = tensors["blk.0.ffn_up.weight"], tensors["blk.0.ffn_down.weight"]
    expected = load(out).get_parameter("model.layers.0.mlp.up_proj.weight")
    assert torch.equal(their_values(up.data, up.tensor_type.name).bfloat16(), expected.bfloat16())
    assert up.tensor_type.name == format.upper()

    # 288 columns are whole blocks of 32, but not of 256.
    substitutes = {"q3_k": "iq4_nl", "iq4_xs": "iq4_nl", "q4_k": "iq4_nl", "q5_k": "q5_0"}
    substitute = (substitutes | {"q6_k": "q8_0"}).get(format, format)
    assert down.tensor_type.name == substitute.upper()
    assert (f"becomes {substitute}" in notes) == (substitute != format)
    assert torch.equal(our_logits(file, TOKENS, "stored"), our_logits(wide, TOKENS, format))


def test_transformers_runs_them_in_our_layout_and_other_devices_refuse(wide, out, monkeypatch):
    halfbyte("quantize", wide, "-o", out, "--format", "q4_k", "--override", "embed_tokens=q6_k")
    found = load(out, dtype=torch.float32)(TOKENS[None]).logits[0]
    assert kl(our_logits(out, TOKENS, "stored"), found).mean() < 0.02
    monkeypatch.setenv("HALFBYTE_BACKEND", "torch")
    with pytest.raises(ValueError, match="q5_k layers run only on the CPU"):
        package.nn.Linear.from_float(torch.nn.Linear(256, 8), "q5_k")


@pytest.mark.parametrize("override", ["*_proj=q3_k", "lm_head=iq4_xs"])
def test_calibration_helps_layers_and_heads(override, wide):
    flags = ["--text", ENGLISH, "--windows", 2, "--format", "q8_0", "--override", override]
    [plain], [calibrated] = results("eval", wide, *flags), results("eval", wide, *flags, *SAMPLE)
    assert calibrated["kl"] < 0.85 * plain["kl"]
