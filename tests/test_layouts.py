"""Each layout against the library that defines it, and conversions among them."""

import json

import gguf
import numpy
import pytest
import torch
import transformers
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from support import (
    ENGLISH,
    TEMPLATE,
    edit_json,
    edit_tensors,
    halfbyte,
    kl,
    load,
    our_logits,
    random_tokens,
    refused,
    results,
    save_model,
    their_logits,
)

from halfbyte import quantize

INT4 = ["--format", "int4", "--range", "absmax", "--block-size", 32]
W4A4 = ["--calibrate", ENGLISH, "--calibration-windows", 2, "--activations"]
UP = "model.layers.1.mlp.up_proj"
TOKENS = random_tokens(40)


def tensors(folder):
    return load_file(folder / "model.safetensors")


def decoded(folder):
    dense = folder.with_name(f"{folder.name}-dense")
    halfbyte("convert", folder, "-o", dense, "--layout", "dense")
    return load(dense, dtype=torch.float32)


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        (["--format", "nf4"], "bitsandbytes"),
        ([*INT4, "--layout", "compressed-tensors"], "compressed-tensors"),
        ([], "compressed-tensors"),
    ],
)
def test_transformers_computes_what_we_decode(tmp_path, out, flags, layout):
    llama = save_model(tmp_path / "llama", intermediate_size=128)
    [report] = results("quantize", llama, "-o", out, *flags, "--skip", "layers.1.mlp.down_proj")
    assert report["layout"] == layout
    theirs = their_logits(load(out, device_map="cpu"), TOKENS)
    assert kl(their_logits(decoded(out), TOKENS), theirs).mean() < 0.002
    assert kl(our_logits(out, TOKENS, report["format"], precise=True), theirs).mean() < 0.005
    assert kl(their_logits(load(llama), TOKENS), theirs).mean() > 0.01
    assert results("inspect", out)[0]["faults"] == []


def test_widths_that_bitsandbytes_misreads_get_our_layout(llama, out):
    notes = halfbyte("quantize", llama, "-o", out, "--format", "nf4").stderr
    assert "down_proj, whose width does not divide by 64" in notes
    assert results("inspect", out)[0]["layout"] == "halfbyte"


@pytest.mark.parametrize(("kind", "double"), [("llama", False), ("llama", True), ("gpt2", True)])
def test_we_run_what_bitsandbytes_wrote(tmp_path, out, kind, double):
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double
    )
    dense = save_model(tmp_path / kind, kind, intermediate_size=128)
    model = load(dense, quantization_config=config, device_map="cpu")
    model.save_pretrained(out, save_original_format=False)
    theirs = their_logits(model, TOKENS)
    assert kl(theirs, their_logits(decoded(out), TOKENS)).mean() < 5e-4
    # The decoder rounds inputs to 8 bits and levels to 6, which must cost far less than NF4 does.
    damage = kl(theirs, their_logits(load(dense), TOKENS)).mean()
    assert kl(theirs, our_logits(out, TOKENS, "nf4")).mean() < damage / 10
    assert results("inspect", out)[0]["faults"] == []


@pytest.mark.parametrize("strategy", ["tensor_group", "group", "channel"])
def test_we_run_what_compressed_tensors_wrote(llama, out, strategy):
    weights = {"num_bits": 4, "strategy": strategy} | {
        "tensor_group": {"type": "float", "group_size": 16, "scale_dtype": torch.float8_e4m3fn},
        "group": {"group_size": 32},
        "channel": {},
    }[strategy]
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    model = load(llama, dtype=torch.bfloat16)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for layer in (module for module in model.modules() if hasattr(module, "weight_scale")):
        blocks, shared = layer.weight.view(*layer.weight_scale.shape, -1), None
        if strategy == "tensor_group":
            shared = layer.weight_global_scale.copy_(generate_gparam(blocks.min(), blocks.max()))
        ranges = blocks.amin(-1), blocks.amax(-1)
        scales, _ = calculate_qparams(*ranges, layer.quantization_scheme.weights, shared)
        layer.weight_scale.copy_(scales)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    theirs = their_logits(load(out), TOKENS)
    assert kl(theirs, their_logits(decoded(out), TOKENS)).mean() < 0.002
    format = "nvfp4" if strategy == "tensor_group" else "int4"
    assert kl(theirs, our_logits(out, TOKENS, format)).mean() < 0.005
    if strategy == "tensor_group":
        # Each of these layers has a global scale of its own.
        refused("convert", out, "-o", out / "x", "--layout", "modelopt", naming=["fuse", "up_proj"])
        # As the error advises.
        halfbyte("quantize", llama, "-o", out / "x", "--layout", "modelopt")


@pytest.mark.parametrize(
    ("flags", "layouts"),
    [
        (W4A4, ["modelopt", "halfbyte", "compressed-tensors"]),
        ([], ["halfbyte", "compressed-tensors", "modelopt"]),
        (INT4, ["halfbyte", "compressed-tensors"]),
        (["--format", "nf4"], ["bitsandbytes", "halfbyte"]),
    ],
)
def test_a_round_of_conversions_keeps_every_code(llama, tmp_path, flags, layouts):
    [report] = results("quantize", llama, "-o", tmp_path / "0", *flags, "--layout", layouts[0])
    for step, layout in enumerate([*layouts[1:], layouts[0]], 1):
        halfbyte(
            "convert", tmp_path / f"{step - 1}", "-o", tmp_path / f"{step}", "--layout", layout
        )
        [found] = results("inspect", tmp_path / f"{step}")
        assert (found["layout"], found["activations"]) == (layout, flags is W4A4)
        assert found["layers"] == report["layers"]
    first, last = tensors(tmp_path / "0"), tensors(tmp_path / f"{len(layouts)}")
    assert first.keys() == last.keys()
    for name, tensor in first.items():
        # A global scale's reciprocal may move its last bit.
        slack = 2e-7 if tensor.numel() == 1 else 0
        torch.testing.assert_close(last[name].double(), tensor.double(), rtol=slack, atol=0)


def test_what_other_tools_add_is_converted_or_refused(tmp_path, out):
    dense = save_model(tmp_path / "dense", tie_word_embeddings=False)
    halfbyte("quantize", dense, "-o", source := tmp_path / "source", "--layout", "halfbyte")

    def quantize_head(all):
        parts = quantize(all.pop("lm_head.weight")).parts()
        all |= {f"lm_head.weight_{suffix}": part for suffix, part in parts.items()}

    edit_tensors(source, quantize_head)
    halfbyte("convert", source, "-o", out, "--layout", "compressed-tensors")
    assert results("inspect", out)[0]["faults"] == []
    expected = their_logits(decoded(source), TOKENS)
    assert kl(expected, our_logits(out, TOKENS, "nvfp4")).mean() < 0.005
    edit_tensors(out, lambda all: all.update({f"{UP}.k_scale": torch.ones(())}))
    assert "k_scale" in halfbyte("convert", out, "-o", tmp_path / "a", "--layout", "dense").stderr
    edit_tensors(out, lambda all: all.update(experts=torch.zeros(2, 8, 8, dtype=torch.uint8)))
    refused("convert", out, "-o", tmp_path / "b", "--layout", "modelopt", naming=["`experts`"])
    assert "not checking experts" in halfbyte("inspect", out).stderr


def test_modelopt_has_both_configs_and_either_serves(llama, out):
    halfbyte("quantize", llama, "-o", out, "--layout", "modelopt", *W4A4)
    assert json.loads((out / "hf_quant_config.json").read_text())["quantization"] == {
        "quant_algo": "NVFP4",
        "group_size": 16,
        "kv_cache_quant_algo": None,
        "exclude_modules": ["lm_head"],
    }
    parts = {name.removeprefix(UP): tensor for name, tensor in tensors(out).items() if UP in name}
    assert {name: (tensor.dtype, list(tensor.shape)) for name, tensor in parts.items()} == {
        ".weight": (torch.uint8, [96, 32]),
        ".weight_scale": (torch.float8_e4m3fn, [96, 4]),
        ".weight_scale_2": (torch.float32, []),
        ".input_scale": (torch.float32, []),
    }
    logits = our_logits(out, TOKENS, "nvfp4")
    edit_json(out / "config.json", remove=["quantization_config"])
    assert torch.equal(our_logits(out, TOKENS, "nvfp4"), logits)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2"])
def test_transformers_loads_gguf(tmp_path, kind):
    # transformers gives GPT-2 this many positions, whatever the file says.
    dense = save_model(tmp_path / "dense", kind, max_position_embeddings=1024)
    file, flags = tmp_path / "model.gguf", ["--format", "q4_0", "--skip", "1.*attn"]
    halfbyte("quantize", dense, "-o", file, *flags)
    halfbyte("quantize", dense, "-o", tmp_path / "folder", *flags)
    halfbyte("convert", tmp_path / "folder", "-o", tmp_path / "converted.gguf")
    ours, again = (gguf.GGUFReader(path) for path in [file, tmp_path / "converted.gguf"])
    assert {t.name: t.data.tobytes() for t in ours.tensors} == {
        t.name: t.data.tobytes() for t in again.tensors
    }
    assert ours.fields["tokenizer.chat_template"].contents() == TEMPLATE
    theirs = load(tmp_path, gguf_file=file.name, dtype=torch.float32)
    expected = their_logits(decoded(tmp_path / "folder"), TOKENS)
    assert kl(expected, their_logits(theirs, TOKENS)).mean() < 0.002
    text = ENGLISH.read_text()[:900]
    tokenizers = [
        transformers.AutoTokenizer.from_pretrained(dense),
        transformers.AutoTokenizer.from_pretrained(tmp_path, gguf_file=file.name),
    ]
    assert len({tuple(tokenizer(text).input_ids) for tokenizer in tokenizers}) == 1


@pytest.mark.parametrize("format", ["nvfp4", "q8_0"])
def test_gguf_decodes_the_other_types(llama, tmp_path, format):
    halfbyte("quantize", llama, "-o", tmp_path / "dense", "--format", format, "--layout", "dense")
    notes = halfbyte("quantize", llama, "-o", tmp_path / "a.gguf", "--format", format).stderr
    assert ("96 does not divide by 64" in notes) == (format == "nvfp4")
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "a.gguf").tensors}
    up, scale = stored["blk.1.ffn_up.weight"], stored.get("blk.1.ffn_up.scale")
    values = gguf.dequantize(up.data, up.tensor_type) * (scale.data if scale else 1)
    assert up.tensor_type.name.lower() == format
    numpy.testing.assert_allclose(
        values, tensors(tmp_path / "dense")[f"{UP}.weight"].float(), 0.005
    )


def test_what_a_layout_cannot_hold_is_refused_with_the_reason(llama, tmp_path, out):
    halfbyte("quantize", llama, "-o", nvfp4 := tmp_path / "nvfp4")
    gpt2, file = save_model(tmp_path / "gpt2", "gpt2"), out.with_suffix(".gguf")
    for arguments, words in [
        (["convert", nvfp4, "-o", out, "--layout", "bitsandbytes"], ["nvfp4", "nf4"]),
        (["convert", nvfp4, "-o", file], ["down_proj", "64"]),
        (["convert", llama, "-o", out, "--layout", "dense"], ["not quantized"]),
        (["quantize", llama, "-o", file, "--format", "nf4"], ["q4_0"]),
        (["quantize", llama, "-o", out, "--layout", "gguf"], [".gguf"]),
        (["quantize", gpt2, "-o", out, "--layout", "modelopt"], ["Conv1D"]),
    ]:
        refused(*arguments, naming=words)
    assert list(out.parent.iterdir()) == []
