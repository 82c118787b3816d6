"""`halfbyte.export` and `quantize --adapter`, against peft's own merge."""

import json

import peft
import pytest
import torch
import transformers
from families import load_family, save_family
from support import (
    contents,
    edit_json,
    halfbyte,
    load,
    our_logits,
    random_tokens,
    refused,
    save_model,
    small_tokenizer,
)
from test_peft import EXPERTS, STACKS, adapt
from training import assert_identical, relative_error

from halfbyte import HalfbyteConfig, _command, export, nn, quantize_model

TOKENS = random_tokens(24)
ALL = {"target_modules": "all-linear"}
TIED = {"tie_word_embeddings": True}
INT8 = ["--format", "int8"]


def logits(model):
    return model(TOKENS[None]).logits[0]


def assert_holds(folder, expected, untuned):
    """Eight bits lose far less than the adapter changes."""
    error = relative_error(our_logits(folder, TOKENS, "stored"), expected)
    assert error < min(0.08, 0.25 * relative_error(untuned, expected))


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("llama", {}, ALL | {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"1\.mlp.*": 30}}),
        ("llama", {}, ALL | {"use_rslora": True, "modules_to_save": ["norm"]}),
        ("qwen2", {}, ALL | {"use_dora": True, "bias": "all"}),
        ("gpt2", {}, {"target_modules": ["c_proj", "c_attn"], "fan_in_fan_out": True}),
        ("llama", TIED, {"target_modules": ["embed_tokens"], "lora_alpha": 1}),
        ("llama", TIED, ALL | {"modules_to_save": ["lm_head"]}),
        ("mixtral", EXPERTS, STACKS | {"lora_alpha": 32}),
        ("gpt_oss", EXPERTS, STACKS | {"lora_alpha": 32}),
    ],
)
def test_the_command_line_merges_as_peft_computes(kind, settings, options, tmp_path, out):
    folder = save_model(tmp_path / "dense", kind, **settings)
    model = adapt(load(folder), peft.LoraConfig(**options))
    model.save_pretrained(tmp_path / "adapter")
    halfbyte("quantize", folder, "-o", out, "--adapter", tmp_path / "adapter", *INT8)
    assert_holds(out, logits(model), logits(load(folder)))
    assert relative_error(logits(load(out)), logits(model)) < 0.08
    assert "--adapter ADAPTER" in (out / "README.md").read_text()


def test_an_adapter_for_a_language_model_finds_it_inside_a_multimodal_checkpoint(tmp_path, out):
    folder = save_family("qwen3_5", tmp_path / "dense")
    model = adapt(load_family(folder), peft.LoraConfig(target_modules=["up_proj"], lora_alpha=32))
    model.save_pretrained(tmp_path / "adapter")
    halfbyte("quantize", folder, "-o", out, "--adapter", tmp_path / "adapter", *INT8)
    assert_holds(out, logits(model), logits(load_family(folder)))


def test_merged_tensors_are_pefts_to_the_last_bits(tmp_path, out):
    # A row of this width divides none of the pieces in which tensors are read.
    folder = save_model(tmp_path / "dense", hidden_size=352, intermediate_size=1056)
    model = adapt(load(folder), peft.LoraConfig(**ALL))
    model.save_pretrained(tmp_path / "adapter")
    halfbyte(
        "quantize", folder, "-o", out, "--adapter", tmp_path / "adapter", "--skip", "mlp", *INT8
    )
    expected = model.merge_and_unload().model.layers[1].mlp.state_dict()
    found = load(out).model.layers[1].mlp.state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)


def test_an_adapter_that_does_not_fit_is_refused_before_any_work(llama, tmp_path, out):
    adapter = tmp_path / "adapter"

    def expect(model, *naming):
        refused("quantize", model, "-o", out, "--adapter", adapter, naming=naming)
        assert not list(out.parent.iterdir())

    expect(llama, adapter / "adapter_config.json", "save_pretrained")
    adapt(load(llama), peft.LoraConfig(**ALL)).save_pretrained(adapter)
    expect(save_model(tmp_path / "a" / "llama", intermediate_size=128), "down_proj", "[64, 96]")
    expect(save_model(tmp_path / "b" / "llama", num_hidden_layers=1), "layers.1", "trained on")
    halfbyte("quantize", llama, "-o", tmp_path / "quantized")
    expect(tmp_path / "quantized", "original model")
    config = (adapter / "adapter_config.json").read_text()
    for key, value in {"peft_type": "OFT", "init_lora_weights": "pissa", "lora_bias": True}.items():
        edit_json(adapter / "adapter_config.json", **{key: value})
        expect(llama, key, "with peft")
        (adapter / "adapter_config.json").write_text(config)


@pytest.mark.parametrize(
    ("is_packed", "config"),
    [
        (True, lambda: peft.LoraConfig(**ALL)),
        (False, lambda: peft.LoraConfig(**ALL)),
        (True, lambda: peft.LoHaConfig(target_modules=["up_proj", "v_proj"], alpha=32)),
    ],
)
def test_export_merges_into_the_original_and_leaves_the_model(is_packed, config, llama, out):
    options = {"quantization_config": HalfbyteConfig("int3")} if is_packed else {}
    model, on_original = adapt(load(llama, **options), config()), adapt(load(llama), config())
    for tuned in [model, on_original]:
        tuned.model.model.norm.weight.requires_grad_().mul_(1.5)
    before = logits(model)
    report = export(model, out, format="int8")
    assert (report["format"], [path.name for path in out.parent.iterdir()]) == ("int8", ["out"])
    assert_holds(out, logits(on_original), logits(load(llama)))
    assert_identical(logits(model), before)


def test_export_takes_an_adapter_that_transformers_added_and_another_tokenizer(llama, out):
    model = load(llama, quantization_config=HalfbyteConfig())
    on_original = load(llama)
    for tuned in [model, on_original]:
        torch.manual_seed(0)
        tuned.add_adapter(peft.LoraConfig(init_lora_weights=False, **ALL))
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    tokenizer.chat_template = "{{ messages[0].content }}!"
    before = contents(llama)
    for tuned in [model, on_original]:
        export(tuned, out, tokenizer=tokenizer, format="int8", force=True)
        assert_holds(out, logits(on_original), logits(load(llama)))
        assert transformers.AutoTokenizer.from_pretrained(out).chat_template.endswith("!")
    assert contents(llama) == before


def test_export_writes_what_the_command_line_does(llama, out):
    ours, theirs = out.with_name("ours.gguf"), out.with_name("theirs.gguf")
    options = {"skip": ["layers.0.mlp"], "overrides": {"*.v_proj": "q8_0"}}
    export(load(llama), ours, tokenizer=small_tokenizer(), format="q4_0", **options)
    flags = ["--format", "q4_0", "--skip", "layers.0.mlp", "--override", "*.v_proj=q8_0"]
    halfbyte("quantize", llama, "-o", theirs, *flags)
    assert_identical(*(our_logits(file, TOKENS, "stored") for file in [ours, theirs]))

    export(model := load(llama, quantization_config=HalfbyteConfig()), out, layout="modelopt")
    assert json.loads((out / "hf_quant_config.json").read_text())
    again = load(out, quantization_config=HalfbyteConfig())
    assert relative_error(logits(again), logits(model)) < 0.02


def test_export_refuses_what_would_lose_the_fine_tune(llama, out):
    quantize_model(base := load(llama))
    model = adapt(base, peft.LoraConfig(**ALL))
    with pytest.raises(ValueError, match="original="):
        export(model, out)
    with pytest.raises(ValueError, match="block_size"):
        export(model, out, original=llama, block_size=32)
    with pytest.raises(ValueError, match="unexpected argument 'fromat'"):
        export(model, out, original=llama, fromat="nf4")
    with pytest.warns(UserWarning, match="halfbyte.export"):
        model.merge_adapter()
    with pytest.raises(ValueError, match="merged already"):
        export(model, out, original=llama)
    with pytest.warns(UserWarning, match="halfbyte.export"):
        model.unmerge_adapter()
    with pytest.raises(ValueError, match="changed in place"):
        export(model, out, original=llama)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize(
    ("kind", "format"), [("llama", "nvfp4"), ("llama", "nf4"), ("gpt2", "int4")]
)
def test_a_small_change_on_a_grid_gets_a_warning(kind, format, tmp_path, out, recwarn):
    def warns(folder):
        said = halfbyte("quantize", folder, "-o", out, "--force").stderr
        recwarn.clear()
        quantize_model(load(folder))
        in_python = any("halfbyte.export" in str(warning.message) for warning in recwarn)
        assert ("--adapter" in said) == in_python
        return in_python

    folder = save_model(tmp_path / "dense", kind, torch.bfloat16)
    assert not warns(folder)
    nn.dequantize_model(model := load(folder, quantization_config=HalfbyteConfig(format)))
    model.save_pretrained(folder)
    assert not warns(folder)
    for parameter in model.parameters():
        parameter.add_(0.002 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    assert warns(folder)


def test_progress_is_no_warning():
    remarks = "calibrating: 64%, 3 seconds left\nnote: a: b\nwriting: 1%, 2 minutes left\n"
    assert _command._notes(remarks) == ["a: b"]
