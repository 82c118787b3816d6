"""A format for each layer and table, and MXFP4, from the command line."""

import json

import gguf
import pytest
import torch
from families import save_family
from safetensors.torch import load_file
from support import (
    ENGLISH,
    halfbyte,
    kl,
    load,
    load_decoded,
    our_logits,
    random_tokens,
    refused,
    results,
    save_model,
    their_logits,
)
from torchao.prototype.mx_formats.mx_tensor import MXTensor

TOKENS = random_tokens(60)


def overrides(*pairs):
    return [word for pair in pairs for word in ["--override", pair]]


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def decoded(folder):
    dense = folder.with_name(f"{folder.name}-dense")
    halfbyte("convert", folder, "-o", dense, "--layout", "dense")
    return dense


def formats(folder):
    [found] = results("inspect", folder)
    assert found["faults"] == []
    return {module: group["format"] for group in found["formats"] for module in group["modules"]}


@pytest.fixture
def model(tmp_path):
    """Its tables have more rows than are encoded at once."""
    return save_model(tmp_path / "model", intermediate_size=128, vocab_size=2100)


def test_each_layer_of_a_mix_is_what_it_would_be_alone(model, out):
    mix = overrides("mlp=nf3", "*.down_proj=Q8_0", "embed_tokens=int5", "lm_head=nvfp4")
    result = halfbyte("quantize", model, "-o", out, *mix, "--json")
    assert "so the output has the halfbyte layout" in result.stderr
    assert json.loads(result.stdout)["formats"] == {"nvfp4": 8, "nf3": 4, "q8_0": 2}
    assert quantization_config(out)["format_version"] == 2
    found, mixed = formats(out), load_file(decoded(out) / "model.safetensors")
    assert (found["model.embed_tokens"], found["lm_head"]) == ("int5", "nvfp4")
    for format, layer in [("nvfp4", "self_attn.k"), ("nf3", "mlp.up"), ("q8_0", "mlp.down")]:
        module, alone = f"model.layers.1.{layer}_proj", out.with_name(format)
        halfbyte("quantize", model, "-o", alone, "--format", format, "--layout", "dense")
        expected = load_file(alone / "model.safetensors")[f"{module}.weight"]
        assert found[module] == format
        assert torch.equal(mixed[f"{module}.weight"], expected)
    for table, error in [("model.embed_tokens.weight", 0.06), ("lm_head.weight", 0.11)]:
        original = load_file(model / "model.safetensors")[table]
        assert ((mixed[table] - original).norm(dim=1) < 2 * error * original.norm(dim=1)).all()

    expected = their_logits(load(out.with_name("out-dense"), dtype=torch.float32), TOKENS)
    assert kl(expected, our_logits(out, TOKENS, "nvfp4")).mean() < 0.005
    text = ["--text", ENGLISH, "--windows", 1, "--context", 64]
    [stored], [direct] = results("eval", out, *text), results("eval", model, *text, *mix)
    assert stored["perplexity"] == pytest.approx(direct["perplexity"], rel=1e-6)


def test_one_format_is_still_version_1(model, out):
    halfbyte("quantize", model, "-o", out, "--format", "int4", *overrides("layers.0=none"))
    assert quantization_config(out)["format_version"] == 1
    assert all(".layers.1." in module for module in formats(out))


def test_compressed_tensors_holds_a_mix_with_fused_layers_alike(model, out):
    flags = [*overrides("k_proj=int4", "down_proj=mxfp4"), "--range", "absmax"]
    result = halfbyte("quantize", model, "-o", out, *flags)
    assert "q_proj.weight and 3 more like it: it becomes int4 too" in result.stderr
    assert quantization_config(out)["format"] == "mixed-precision"
    found = formats(out)
    layers = ["self_attn.v_proj", "self_attn.o_proj", "mlp.down_proj"]
    assert [found[f"model.layers.0.{layer}"] for layer in layers] == ["int4", "nvfp4", "mxfp4"]
    expected = their_logits(load(decoded(out)), TOKENS)
    assert kl(expected, their_logits(load(out), TOKENS)).mean() < 1e-3


def test_gguf_holds_a_mix(model, tmp_path):
    mix = overrides("v_proj=q8_0", "down_proj=mxfp4", "embed_tokens=q4_0", "lm_head=none")
    halfbyte("quantize", model, "-o", tmp_path / "mix.gguf", *mix)
    file = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "mix.gguf").tensors}
    original = load_file(model / "model.safetensors")
    for name, stored, kind in [
        ("blk.0.attn_v", "model.layers.0.self_attn.v_proj", "Q8_0"),
        ("blk.1.ffn_down", "model.layers.1.mlp.down_proj", "MXFP4"),
        ("token_embd", "model.embed_tokens", "Q4_0"),
        ("output", "lm_head", "F32"),
    ]:
        tensor, expected = file[f"{name}.weight"], original[f"{stored}.weight"]
        assert tensor.tensor_type.name == kind
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        assert (values - expected).norm() < 0.13 * expected.norm()
    assert file["blk.0.attn_k.weight"].tensor_type.name == "NVFP4"


def test_an_override_of_one_expert_takes_its_layers_others(tmp_path, out):
    source = save_family("mixtral", tmp_path / "model")
    result = halfbyte("quantize", source, "-o", out, *overrides("layers.0.*.experts.1.w2=int6"))
    assert "it becomes int6 too" in result.stderr
    wide = [module for module, format in formats(out).items() if format == "int6"]
    assert len(wide) > 1
    assert all(".layers.0." in module and module.endswith("w2") for module in wide)


def test_calibration_takes_a_mix(model):
    flags = ["--text", ENGLISH, "--windows", 2, "--context", 128]
    flags += overrides("q_proj=int3", "up_proj=mxfp4")
    [plain] = results("eval", model, *flags)
    [calibrated] = results("eval", model, *flags, "--calibrate", ENGLISH)
    [w4a4] = results("eval", model, *flags, "--calibrate", ENGLISH, "--activations")
    assert calibrated["kl"] < 0.9 * plain["kl"]
    assert calibrated["kl"] < w4a4["kl"] < 4 * calibrated["kl"]


@pytest.mark.parametrize(
    ("flags", "naming"),
    [
        (overrides("nothing=q8_0"), ["--override nothing", "matches no"]),
        (overrides("input_layernorm=q8_0"), ["--override input_layernorm", "matches no"]),
        (overrides("[=q8_0"), ["--override [", "not a glob"]),
        ([*overrides("mlp=int6"), "--layout", "modelopt"], ["modelopt", "int6", "halfbyte"]),
        (
            [*overrides("embed_tokens=nvfp4"), "--layout", "compressed-tensors"],
            ["model.embed_tokens", "--layout halfbyte"],
        ),
    ],
)
def test_an_override_that_cannot_be_followed_is_refused(flags, naming, llama, out):
    refused("quantize", llama, "-o", out, *flags, naming=naming)
    assert not out.exists()


@pytest.mark.parametrize("text", ["mlp", "=q8_0", "mlp=q9"])
def test_a_malformed_override_is_a_usage_error(text, llama, out):
    assert "--override" in halfbyte("quantize", llama, "-o", out, "--override", text, code=2).stderr


def test_mxfp4_by_the_standard_rule_matches_torchao(model, out):
    flags = ["--format", "mxfp4", "--scale", "max", "--layout", "compressed-tensors"]
    halfbyte("quantize", model, "-o", out, *flags)
    name = "model.layers.0.mlp.down_proj.weight"
    weight = load_file(model / "model.safetensors")[name]
    expected = MXTensor.to_mx(weight, torch.float4_e2m1fn_x2, 32).dequantize(torch.float32)
    assert torch.equal(load_decoded(out).state_dict()[name].float(), expected)
