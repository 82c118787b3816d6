"""Quantized weights in transformers and peft, and their exchange with the command line."""

import copy
import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import peft
import pytest
import torch
import transformers
from support import (
    ENGLISH,
    ROOT,
    edit_tensors,
    halfbyte,
    load,
    our_logits,
    random_tokens,
    refused,
    results,
    save_model,
)
from training import assert_identical, relative_error

from halfbyte import HalfbyteConfig, nn, quantize_model
from halfbyte.nn._weight import PackedWeight

SIZES = {"vocab_size": 400, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2}


def build(kind, folder):
    """A saved model's class, and its inputs."""
    inputs = {"input_ids": random_tokens(24)[None]}
    if kind not in ["t5", "bert"]:
        save_model(folder, kind, **(EXPERTS if kind in ["mixtral", "gpt_oss"] else {}))
        return transformers.AutoModelForCausalLM, inputs
    torch.manual_seed(0)
    if kind == "t5":
        auto, inputs["decoder_input_ids"] = transformers.AutoModelForSeq2SeqLM, inputs["input_ids"]
        config = transformers.T5Config(
            vocab_size=400, d_model=64, d_ff=96, num_layers=2, num_heads=2
        )
    else:
        auto = transformers.AutoModelForMaskedLM
        config = transformers.BertConfig(intermediate_size=96, **SIZES)
    auto.from_config(config).save_pretrained(folder)
    return auto, inputs


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        ("llama", "nvfp4"),
        ("gpt2", "nf4"),
        ("t5", "nvfp4"),
        ("bert", "q4_0"),
        ("mixtral", "nvfp4"),
        ("gpt_oss", "int5"),
    ],
)
def test_models_quantize_save_and_reload_with_identical_logits(kind, format, tmp_path, monkeypatch):
    auto, inputs = build(kind, tmp_path / "dense")
    model = load(tmp_path / "dense", auto)
    report = quantize_model(model, format)
    assert report.nbytes_after < 0.75 * report.nbytes_before
    assert (kind in ["mixtral", "gpt_oss"]) == any("experts" in name for name in report.quantized)
    assert not any(name.endswith(("gate.weight", "router.weight")) for name in report.quantized)
    with monkeypatch.context() as patch:
        patch.setattr(PackedWeight, "decode", lambda *_: pytest.fail("weights were decoded"))
        logits = model(**inputs).logits
    loaded = load(tmp_path / "dense", auto, quantization_config=HalfbyteConfig(format))
    for name, packed in [("in-place", model), ("while-loading", loaded)]:
        packed.save_pretrained(tmp_path / name)
        assert_identical(packed(**inputs).logits, logits)
        assert_identical(load(tmp_path / name, auto)(**inputs).logits, logits)
    plain = load(
        tmp_path / "dense", auto, quantization_config=HalfbyteConfig(format, compute="float")
    )
    unrounded = plain(**inputs).logits
    assert relative_error(plain.dequantize()(**inputs).logits, unrounded) < 1e-4
    # Rounded activations can send a token to another expert.
    assert relative_error(logits, unrounded) < (0.2 if kind in ["mixtral", "gpt_oss"] else 0.05)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"format": "nf4"}),
        ("llama", {"format": "q4_0"}),
        ("gpt2", {"format": "int3", "block_size": "tensor", "range": "absmax"}),
        ("llama", {"format": "int6", "block_size": 24, "clip": ("iqr", 1.5), "scale_shift": True}),
    ],
)
def test_the_command_line_and_python_read_each_other(kind, options, tmp_path):
    dense, tokens, flags = save_model(tmp_path / "dense", kind), random_tokens(24), []
    for key, value in options.items():
        text = ":".join(map(str, value)) if key == "clip" else value
        flags += [f"--{key.replace('_', '-')}"] + [text] * (value is not True)
    [report] = results("quantize", dense, "-o", tmp_path / "theirs", *flags, "--layout", "halfbyte")
    assert (report["outliers"] > 0) == ("clip" in options)
    model = load(dense, quantization_config=HalfbyteConfig(**options))
    model.save_pretrained(tmp_path / "ours")
    logits = model(tokens[None]).logits[0]
    assert_identical(load(tmp_path / "theirs")(tokens[None]).logits[0], logits)
    ours, theirs = (
        our_logits(tmp_path / name, tokens, options["format"]) for name in ["ours", "theirs"]
    )
    assert_identical(ours, theirs)
    assert relative_error(ours, logits) < 0.04


@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_experts_that_the_command_line_wrote_one_by_one_are_stacked(format, tmp_path):
    auto, inputs = build("mixtral", dense := tmp_path / "dense")
    halfbyte("quantize", dense, "-o", tmp_path / "out", "--format", format, "--layout", "halfbyte")
    ours = load(tmp_path / "out", auto).model.layers[1].mlp.experts
    theirs = load(dense, auto, quantization_config=HalfbyteConfig(format))
    for name in ["gate_up_proj", "down_proj"]:
        expected = getattr(theirs.model.layers[1].mlp.experts, name)
        assert relative_error(getattr(ours, name) + 0, expected + 0) < 1e-6
    ours = load(tmp_path / "out", auto)
    ours.save_pretrained(tmp_path / "again")
    assert_identical(load(tmp_path / "again", auto)(**inputs).logits, ours(**inputs).logits)


def test_the_footprint_counts_packed_weights_and_autocast_narrows(llama):
    report = quantize_model(model := load(llama))
    for packed in [copy.deepcopy(model), load(llama, quantization_config=HalfbyteConfig())]:
        assert packed.get_memory_footprint(return_buffers=False) == report.nbytes_after
    with torch.autocast("cpu"):
        assert model.model.layers[0].mlp.up_proj(torch.ones(64)).dtype == torch.bfloat16


def test_a_damaged_range_is_refused_on_both_fronts(llama, out):
    halfbyte("quantize", llama, "-o", out, "--format", "int4")
    edit_tensors(out, lambda all: all["model.layers.1.mlp.up_proj.weight_min"].fill_(torch.nan))
    refused("run", out, "Hi", naming=["layers.1.mlp.up_proj", "NaN"])
    with pytest.raises(ValueError, match="layers.1.mlp.up_proj.*NaN"):
        load(out)


def test_eval_compares_and_plots_formats(llama, out):
    formats, plot = ["int2", "nf3", "nvfp4", "int6", "none"], out.with_suffix(".svg")
    options = ["--format", ",".join(formats), "--block-size", 32, "--windows", 1, "--plot", plot]
    rows = results("eval", llama, "--text", ENGLISH, *options)
    assert [row["bits_per_weight"] for row in rows] == [3, 3.5, 4.5, 7, 32]
    assert [row["kl"] for row in rows] == sorted({row["kl"] for row in rows}, reverse=True)
    assert set(formats[:4]) < {element.text for element in ElementTree.parse(plot).iter()}
    refused("eval", llama, "--text", ENGLISH, *options, naming=[plot, "--force"])
    refused("run", llama, "Hi", "--clip", "zscore:3", naming=["--clip", "nvfp4", "int4"])


@pytest.mark.parametrize("safe_merge", [False, True])
def test_adapters_train_save_load_and_merge(llama, out, safe_merge):
    def base():
        return load(llama, quantization_config=HalfbyteConfig("int8"))

    tokens, settings = random_tokens(24)[None], peft.LoraConfig(target_modules="all-linear")
    torch.manual_seed(0)
    model = peft.get_peft_model(base(), settings)
    before, optimizer = model(tokens).logits, torch.optim.SGD(model.parameters(), 1.0)
    with torch.enable_grad():
        model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    after = model(tokens).logits
    assert relative_error(before, after) > 0.3
    model.save_pretrained(out)
    again = peft.PeftModel.from_pretrained(base(), out)
    assert_identical(again(tokens).logits, after)

    with pytest.warns(UserWarning, match="quantized again"):
        merged = again.merge_and_unload(safe_merge=safe_merge)
    assert isinstance(merged.model.layers[0].mlp.up_proj, nn.Linear)
    nn.dequantize_model(model)
    for result in [merged, model.merge_and_unload()]:
        assert relative_error(result(tokens).logits, after) < 0.06


@pytest.mark.parametrize("adapter_first", [False, True])
def test_adapters_on_conv1d_layers_merge_the_right_way_round(tmp_path, adapter_first):
    model, tokens = load(save_model(tmp_path, "gpt2", torch.bfloat16)), random_tokens(24)[None]
    settings = peft.LoraConfig(
        target_modules=["c_proj"], init_lora_weights=False, fan_in_fan_out=True
    )
    if adapter_first:
        quantize_model(model := peft.get_peft_model(model.float(), settings), "int8")
    else:
        quantize_model(model, "int8")
        for parameter in model.parameters():
            parameter.data = parameter.data.float()
        nn.dequantize_model(model := peft.get_peft_model(model, settings))
    expected = model(tokens).logits
    assert relative_error(model.merge_and_unload()(tokens).logits, expected) < 0.05


def test_wide_layers_input_scales_and_unused_layers_survive_a_reload(tmp_path):
    auto, inputs = build("t5", tmp_path / "dense")
    model = load(
        tmp_path / "dense", auto, dtype=torch.float16, quantization_config=HalfbyteConfig()
    )
    block = model.encoder.block[0].layer[1].DenseReluDense
    block.wi = nn.Linear(block.wi.quantized(), input_scale=1e-3)
    model.save_pretrained(tmp_path / "saved")
    assert_identical(load(tmp_path / "saved", auto)(**inputs).logits, model(**inputs).logits)
    encoder, tokens = (
        transformers.T5EncoderModel.from_pretrained(tmp_path / "saved"),
        inputs["input_ids"],
    )
    assert_identical(encoder(tokens)[0], model.encoder(tokens)[0])


def test_every_model_inside_is_marked_and_a_mere_part_warns(llama):
    pair = torch.nn.ModuleList([load(llama), load(llama)])
    quantize_model(pair)
    assert [model.config.quantization_config.format for model in pair] == ["nvfp4"] * 2
    with pytest.warns(UserWarning, match="whole model"):
        quantize_model(load(llama).model.layers)


def test_the_lora_example_lowers_held_out_loss(llama, out):
    options = ["--model", llama, "-o", out, "--steps", "30", "--lr", "0.01", "--context", "64"]
    command = [sys.executable, ROOT / "examples" / "qlora.py", ENGLISH, *options]
    output = subprocess.check_output(command, text=True)
    before, after = map(float, re.findall(r"held-out loss ([\d.]+)", output))
    assert after < before - 0.3
    assert json.loads((out / "adapter_config.json").read_text())["peft_type"] == "LORA"
