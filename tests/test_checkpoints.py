"""Checkpoints that transformers loads, though they are not quite what it would save."""

import json

import pytest
import torch
from families import save_family
from safetensors.torch import load_file, save_file
from support import (
    edit_json,
    edit_tensors,
    halfbyte,
    kl,
    limited,
    load,
    our_logits,
    random_tokens,
    refused,
    results,
    save_model,
    their_logits,
)
from transformers import AutoModelForCausalLM
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

TOKENS = random_tokens(24)
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
INDEX = "model.safetensors.index.json"


def assert_read_as_transformers_reads_it(model, out, note=""):
    """It runs alike, and what is written from it is complete."""
    theirs = their_logits(AutoModelForCausalLM.from_pretrained(model), TOKENS)
    assert kl(theirs, our_logits(model, TOKENS)).max() < 1e-4
    written = halfbyte("quantize", model, "-o", out, "--format", "q8_0", "--layout", "dense")
    assert note in written.stderr
    assert kl(theirs, their_logits(load(out, dtype=torch.float32), TOKENS)).mean() < 0.02
    assert results("inspect", out)[0]["faults"] == []


def assert_inspect_finds(model, words):
    [fault, *_] = results("inspect", model, code=1)[0]["faults"]
    assert words in fault


def rename(model, old, new):
    edit_tensors(model, lambda tensors: tensors.update({new: tensors.pop(old)}))


@pytest.mark.parametrize(
    ("kind", "table"), [("llama", EMBEDDING), ("gpt2", "transformer.wte.weight")]
)
def test_a_tied_table_that_is_stored_as_the_head(kind, table, tmp_path, out):
    model = save_model(tmp_path / "model", kind, tie_word_embeddings=True)
    rename(model, table, HEAD)
    assert_read_as_transformers_reads_it(model, out, "only as the head")
    assert_inspect_finds(model, HEAD)


@pytest.mark.parametrize(
    ("name", "alias"),
    [(NORM, "norm.weight"), (EMBEDDING, "embed_tokens.weight"), (HEAD, "model.lm_head.weight")],
)
def test_a_tensor_with_another_prefix(name, alias, llama, out):
    rename(llama, name, alias)
    assert_read_as_transformers_reads_it(llama, out, alias)


@pytest.mark.parametrize(
    ("family", "ending"),
    [
        ("smollm3", "norm.weight"),
        ("gemma3", "q_norm.weight"),
        ("qwen3_5", "norm.weight"),
        ("gpt_oss", "proj_bias"),
    ],
)
def test_absent_gains_and_biases_have_their_initial_values(family, ending, tmp_path, out):
    def remove(tensors):
        for name in [name for name in tensors if name.endswith(ending) and "mtp." not in name]:
            del tensors[name]

    edit_tensors(model := save_family(family, tmp_path / "model"), remove)
    theirs = their_logits(AutoModelForCausalLM.from_pretrained(model), TOKENS)
    assert kl(theirs, our_logits(model, TOKENS)).max() < 1e-4
    assert "initial value" in halfbyte("quantize", model, "-o", out).stderr
    assert any(name.endswith(ending) for name in load_file(out / "model.safetensors"))
    assert_inspect_finds(model, "is missing")


@pytest.mark.parametrize(
    ("saved", "declared", "note"),
    [
        ({}, {"attention_bias": True}, "initial value"),
        ({"attention_bias": True}, {"attention_bias": False}, "left out"),
        ({}, {"num_hidden_layers": 1}, "left out"),
    ],
)
def test_a_config_with_more_or_less_than_was_saved(saved, declared, note, tmp_path, out):
    edit_json(save_model(model := tmp_path / "model", **saved) / "config.json", **declared)
    assert_read_as_transformers_reads_it(model, out, note)
    assert_inspect_finds(model, "model.layers.")


def test_a_quantized_model_whose_config_drops_a_layer(llama, out):
    halfbyte("quantize", llama, "-o", out, "--format", "q8_0")
    for folder in [llama, out]:
        edit_json(folder / "config.json", num_hidden_layers=1)
    assert torch.equal(our_logits(out, TOKENS, "q8_0"), our_logits(llama, TOKENS, "q8_0"))


def test_another_head_is_kept_in_a_folder(llama, out):
    value_head = {"v_head.summary.weight": torch.ones(1, 64)}
    edit_tensors(llama, lambda tensors: tensors.update(value_head))
    assert "v_head" in halfbyte("run", llama, "Hi", "--max-tokens", 1).stderr
    halfbyte("quantize", llama, "-o", out)
    assert value_head.keys() < load_file(out / "model.safetensors").keys()


@pytest.mark.parametrize(
    ("name", "wrong_name", "words"),
    [
        (NORM, "model.norm.gain", "`model.norm.gain` is left over"),
        (HEAD, "output.weight", f"`{HEAD}` is missing"),
    ],
)
def test_a_misnamed_tensor_is_not_replaced(name, wrong_name, words, llama):
    rename(llama, name, wrong_name)
    refused("run", llama, "Hi", naming=[words])


def split(model, shards, homes):
    (model / "model.safetensors").unlink()
    for name, tensors in shards.items():
        save_file(tensors, model / name, metadata={"format": "pt"})
    (model / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def tensors_of(model):
    return {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}


@pytest.mark.parametrize("patch", ["a.safetensors", "z.safetensors"])
def test_the_index_decides_between_copies(patch, llama):
    expected, tensors = our_logits(llama, TOKENS), tensors_of(llama)
    stale = tensors | {NORM: torch.zeros(64)}
    homes = dict.fromkeys(tensors, "m.safetensors") | {NORM: patch}
    split(llama, {"m.safetensors": stale, patch: {NORM: tensors[NORM]}}, homes)
    assert torch.equal(our_logits(llama, TOKENS), expected)
    assert "index decides" in halfbyte("run", llama, "Hi", "--max-tokens", 1).stderr


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda homes: homes.pop(HEAD), ""),
        (lambda homes: homes.update(ghost="a.safetensors"), "ghost: the index lists it"),
        (lambda homes: homes.update({HEAD: "b.safetensors"}), ""),
        (lambda homes: homes.update({NORM: "./b.safetensors"}), ""),
    ],
)
def test_an_index_that_is_out_of_date(change, note, llama, out):
    tensors = tensors_of(llama)
    homes = dict.fromkeys(tensors, "a.safetensors") | {NORM: "b.safetensors"}
    change(homes)
    split(llama, {"b.safetensors": {NORM: tensors.pop(NORM)}, "a.safetensors": tensors}, homes)
    assert_read_as_transformers_reads_it(llama, out, note)


def test_a_config_that_names_its_weights(llama, out):
    (llama / "model.safetensors").rename(llama / "tuned.safetensors")
    edit_json(llama / "config.json", transformers_weights="tuned.safetensors")
    assert_read_as_transformers_reads_it(llama, out)
    edit_json(llama / "config.json", transformers_weights="../tuned.safetensors")
    refused("run", llama, "Hi", naming=["outside"])


def test_many_shards_need_few_open_files(tmp_path, out):
    model = save_model(tmp_path / "model", shard="1KB", num_hidden_layers=8)
    halfbyte("quantize", model, "-o", out, "--max-shard-size", "1KB", **limited(NOFILE=24))
    assert min(len(list(folder.glob("*.safetensors"))) for folder in [model, out]) > 48
    halfbyte("run", out, "Hi", "--max-tokens", 1, **limited(NOFILE=24))


@pytest.mark.parametrize(
    "change",
    [
        {"quantization_config": {"quant_method": "from_a_fork"}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}},
        {"sliding_window": 512},
        {"pretraining_tp": 2, "pruned_heads": {}, "compression_config": None},
    ],
)
def test_settings_that_change_nothing(change, llama, out):
    edit_json(llama / "config.json", **change)
    assert_read_as_transformers_reads_it(llama, out)


@pytest.mark.parametrize(
    "block", [{}, {"quant_method": "compressed-tensors", "sparsity_config": {"format": "dense"}}]
)
def test_a_quantization_config_that_quantizes_nothing(block, llama):
    expected = our_logits(llama, TOKENS)
    edit_json(llama / "config.json", quantization_config=block)
    assert torch.equal(our_logits(llama, TOKENS), expected)


def test_no_method_that_transformers_knows_is_ignored(llama, out):
    ours = {"fp8", "mxfp4", "compressed-tensors", "bitsandbytes_4bit", "bitsandbytes_8bit"}
    for method in AUTO_QUANTIZATION_CONFIG_MAPPING.keys() - ours:
        edit_json(llama / "config.json", quantization_config={"quant_method": method})
        refused("quantize", llama, "-o", out, naming=["already quantized"])


def test_a_bitsandbytes_config_without_a_method(llama, out):
    halfbyte("quantize", llama, "-o", out, "--format", "nf4", "--layout", "bitsandbytes")
    expected = our_logits(out, TOKENS, "nf4")
    config = json.loads((out / "config.json").read_text())
    del config["quantization_config"]["quant_method"]
    (out / "config.json").write_text(json.dumps(config))
    assert torch.equal(our_logits(out, TOKENS, "nf4"), expected)


def test_sampling_filters_matter_only_when_sampling(llama):
    edit_json(llama / "generation_config.json", typical_p=0.5)
    assert "`typical_p`" in halfbyte("run", llama, "Hi", "--max-tokens", 1).stderr
    edit_json(llama / "generation_config.json", do_sample=True)
    refused("run", llama, "Hi", naming=["`typical_p`"])
