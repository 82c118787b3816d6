"""A format for each layer and table in Python, and the planner that the command line shares."""

import copy
import json

import peft
import pytest
import torch
import transformers
from families import FAMILIES, load_family, reference_of, save_family
from safetensors.torch import load_file
from support import (
    edit_json,
    edit_tensors,
    english_tokens,
    halfbyte,
    kl,
    load,
    our_logits,
    random_tokens,
    results,
    save_model,
    their_logits,
)
from training import assert_identical, normal, relative_error

from halfbyte import HalfbyteConfig, nn, quantize, quantize_model
from halfbyte.nn._weight import PackedWeight, packed_weights

TOKENS = random_tokens(24)
MIX = {"layers.1": "int6", "embed_tokens": "q8_0"}
DOWN = "model.layers.0.mlp.down_proj"


def flags(overrides):
    return [word for pair in overrides.items() for word in ["--override", "=".join(pair)]]


def stacks(model):
    modules = model.named_modules()
    return {
        f"{path}.{name}".removesuffix(".weight"): stack
        for path, module in modules
        for name, stack in packed_weights(module).items()
    }


def formats(model):
    return {path: stack.spec.encoding.format for path, stack in stacks(model).items()}


def stored(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return config, load_file(folder / "model.safetensors")


def both_ways(folder, format="nvfp4", **options):
    """The model quantized in place, and while loading."""
    quantize_model(model := load_family(folder), format, **options)
    return model, load_family(folder, quantization_config=HalfbyteConfig(format, **options))


@pytest.mark.parametrize("family", FAMILIES)
def test_python_and_the_command_line_agree_and_read_each_other(family, tmp_path):
    source, theirs, ours = save_family(family, tmp_path / "in"), tmp_path / "a", tmp_path / "b"
    # The command line copies published MXFP4 codes, which Python finds again from their values.
    overrides = MIX | ({"experts": "mxfp4"} if "mxfp4" in family else {})
    halfbyte("quantize", source, "-o", theirs, "--layout", "halfbyte", *flags(overrides))
    config = HalfbyteConfig(overrides=overrides)
    model = load_family(reference_of(source), quantization_config=config)
    loaded, logits = load_family(theirs), their_logits(model, TOKENS)
    assert formats(loaded) == formats(model)
    assert not any("vis" in path or "audio" in path for path in formats(model))
    assert_identical(their_logits(loaded, TOKENS), logits)
    model.save_pretrained(ours)
    assert_identical(their_logits(load_family(ours), TOKENS), logits)
    # Rounded activations can send a few tokens to other experts.
    assert kl(logits, our_logits(ours, TOKENS, "nvfp4")).median() < 0.01


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "gpt_oss"])
def test_a_mix_gives_the_logits_of_its_decoded_weights(kind, tmp_path, out):
    experts = {} if kind == "gpt2" else {"num_local_experts": 3, "num_experts_per_tok": 2}
    dense = save_model(tmp_path / "dense", kind, **experts)
    overrides = {"1.mlp": "mxfp4", "wte" if kind == "gpt2" else "lm_head": "int5"}
    if kind == "mixtral":
        overrides["1.*.experts"] = overrides.pop("1.mlp")
    halfbyte("quantize", dense, "-o", out, "--layout", "halfbyte", *flags(overrides))
    halfbyte("convert", out, "-o", tmp_path / "decoded", "--layout", "dense")
    config, _ = stored(out)
    edit_json(out / "config.json", quantization_config=config | {"compute": "float"})
    model = load(out)
    assert set(formats(model).values()) == {"nvfp4", "mxfp4", "int5"}
    expected = their_logits(load(tmp_path / "decoded"), TOKENS)
    assert kl(expected, their_logits(model, TOKENS)).median() < 1e-3
    model.save_pretrained(tmp_path / "again")
    assert_identical(*(our_logits(f, TOKENS, "nvfp4") for f in [out, tmp_path / "again"]))


def test_the_last_match_decides_and_options_reach_the_formats_they_suit(llama, out):
    overrides = {"mlp": "nf4", "*.down_proj": "q8_0", "layers.0.*.up_proj": "none"}
    options = {"overrides": overrides, "block_size": 32, "skip": ["k_proj"]}
    restored = HalfbyteConfig.from_dict(HalfbyteConfig("int4", **options).to_dict())
    for model in [*both_ways(llama, "int4", **options), load(llama, quantization_config=restored)]:
        first = {path.split(".")[-1]: s for path, s in stacks(model).items() if ".0." in path}
        assert {name: stack.spec.encoding.format for name, stack in first.items()} == {
            **dict.fromkeys(["q_proj", "v_proj", "o_proj"], "int4"),
            "gate_proj": "nf4",
            "down_proj": "q8_0",
        }
        model.save_pretrained(out)
        config, tensors = stored(out)
        assert (config["format"], config["format_version"]) == ("int4", 2)
        tag = json.loads(bytes(tensors["model.layers.0.mlp.gate_proj.weight_format"].tolist()))
        assert tag == {"format": "nf4", "block_size": 32, "range": "absmax", "scale_shift": False}
        assert "model.layers.0.self_attn.q_proj.weight_format" not in tensors
    copy.deepcopy(model).load_state_dict(tensors)


def test_one_format_is_written_as_the_first_release_reads_it(llama, out):
    for model in both_ways(llama, overrides={"layers.0": "none", "o_proj": "nvfp4"}):
        model.save_pretrained(out)
        config, tensors = stored(out)
        assert config.keys() == {"quant_method", "format_version", "format", "skip", "compute"}
        assert config["format_version"] == 1
        assert not any(key.endswith("_format") for key in tensors)


def test_layers_that_the_user_put_in_reload(llama, out):
    dense = load(llama)
    for model in both_ways(llama, "nf4"):
        # Its tensors have the names and shapes of NF4's.
        layer = nn.Linear.from_float(dense.get_submodule(DOWN), "int4", range="absmax")
        model.set_submodule(DOWN, layer)
        model.lm_head = nn.Linear.from_float(dense.lm_head, "nf4")
        model.save_pretrained(out)
        assert stored(out)[0]["format_version"] == 2
        assert_identical(their_logits(load(out), TOKENS), their_logits(model, TOKENS))
        with pytest.raises(RuntimeError, match="down_proj.*saved as.*int4"):
            load(llama, quantization_config=HalfbyteConfig("nf4")).load_state_dict(stored(out)[1])


@pytest.mark.parametrize("glob", ["embed_tokens", "lm_head"])
def test_tied_tables_stay_tied_and_packed(glob, tmp_path, out, monkeypatch):
    dense = save_family("gemma4 vision", tmp_path / "dense")
    models = both_ways(dense, overrides={glob: "nvfp4", "embed_tokens_per_layer": "int3"})
    models[0].save_pretrained(out)
    assert not any(key.startswith("lm_head") for key in stored(out)[1])
    with monkeypatch.context() as patch:
        patch.setattr(PackedWeight, "decode", lambda *_: pytest.fail("weights were decoded"))
        expected = their_logits(models[0], TOKENS)
        for model in [models[1], copy.deepcopy(load_family(out))]:
            model.tie_weights()
            assert model.lm_head.weight is model.get_input_embeddings().weight
            assert_identical(their_logits(model, TOKENS), expected)
    nn.dequantize_model(model)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert kl(expected, their_logits(model, TOKENS)).median() < 0.01
    model.save_pretrained(out)
    assert_identical(their_logits(load_family(out), TOKENS), their_logits(model, TOKENS))


@pytest.mark.parametrize("differs", [False, True])
def test_a_tied_head_that_is_stored_too_keeps_its_values(differs, tmp_path, out):
    dense = save_model(tmp_path / "dense", tie_word_embeddings=True)
    table = load(dense).lm_head.weight
    edit_tensors(dense, lambda all: all.update({"lm_head.weight": table.roll(int(differs), 0)}))
    config = HalfbyteConfig("int8", overrides={"embed_tokens": "int8"})
    (model := load(dense, quantization_config=config)).save_pretrained(out)
    assert ("lm_head.weight_packed" in stored(out)[1]) == differs
    for found in [model, load(out)]:
        assert relative_error(their_logits(found, TOKENS), their_logits(load(dense), TOKENS)) < 0.1


def test_a_table_with_four_places_is_stored_once(tmp_path, out):
    config = transformers.T5Config(vocab_size=400, d_model=64, d_ff=96, num_layers=1, num_heads=2)
    auto, inputs = transformers.AutoModelForSeq2SeqLM, {"decoder_input_ids": TOKENS[None]}
    auto.from_config(config).save_pretrained(tmp_path / "dense")
    config = HalfbyteConfig(overrides={"shared": "nf4"})
    (model := load(tmp_path / "dense", auto, quantization_config=config)).save_pretrained(out)
    assert [key for key in stored(out)[1] if key.endswith("_format")] == ["shared.weight_format"]
    assert_identical(*(m(TOKENS[None], **inputs).logits for m in [model, load(out, auto)]))


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "nf4", "int3", "q4_0", "q8_0"])
def test_a_packed_table_gives_its_decoded_rows(backend, format, monkeypatch):
    monkeypatch.setenv("HALFBYTE_BACKEND", backend)
    weights = normal((37, 45 if format in ["nf4", "int3"] else 64), 0).bfloat16()
    model = torch.nn.Sequential(torch.nn.Embedding.from_pretrained(weights))
    quantize_model(model, overrides={"0": format})
    expected = quantize(weights, format).dequantize()
    for indices in [torch.tensor([[36, 0], [17, 17]]), torch.tensor(3).int(), TOKENS[:0]]:
        torch.testing.assert_close(model(indices), expected[indices])
    torch.testing.assert_close(model[0].weight[-1, 2:] + 0, expected[-1, 2:])
    for index in [-1, 37]:
        with pytest.raises(IndexError, match=f"{index} is outside a table of 37"):
            model(torch.tensor([index]))


def global_scales(model, *paths):
    matrices = [stacks(model)[path].matrices[0] for path in paths]
    return {(m.quantized().parts()["tensor_scale"].item(), m.spec.input_scale) for m in matrices}


@pytest.mark.parametrize("family", ["smollm3", "qwen3_5_moe"])
def test_fused_layers_share_their_scales_and_convert_for_serving(family, tmp_path, out):
    dense = save_family(family, tmp_path / "dense")
    calibrated, batches = load_family(dense), english_tokens(dense, 64)[None]
    with pytest.warns(UserWarning, match="damp|plainly"):
        quantize_model(calibrated, calibration=batches, activations=True)
    groups = [[f"model.layers.3.self_attn.{name}_proj" for name in "qkv"]]
    if family == "qwen3_5_moe":
        groups += [[f"model.layers.0.linear_attn.in_proj_{name}" for name in ["qkv", "z"]]]
        groups += [[f"model.layers.0.mlp.shared_expert.{name}_proj" for name in ["gate", "up"]]]
    for model in [*both_ways(dense), calibrated]:
        assert [len(global_scales(model, *group)) for group in groups] == [1] * len(groups)
        model.save_pretrained(saved := tmp_path / "saved")
        halfbyte("convert", saved, "-o", out, "--layout", "compressed-tensors", "--force")
        [found] = results("inspect", out)
        assert not any("scale" in fault and "fus" in fault for fault in found["faults"])
        assert found["activations"] == (model is calibrated)


def test_fused_layers_share_their_scales_under_adapters(llama):
    model = peft.get_peft_model(load(llama), peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    report = quantize_model(model)
    attention = "base_model.model.model.layers.0.self_attn"
    names = ["q_proj.base_layer", "k_proj", "v_proj.base_layer"]
    assert len(global_scales(model, *(f"{attention}.{name}" for name in names))) == 1
    assert report.skipped[f"{attention}.q_proj.lora_A.default.weight"] == "an adapter"


def test_a_mix_is_calibrated_and_only_nvfp4_layers_get_input_scales(llama, out):
    overrides = {"k_proj": "int3", "mlp": "mxfp4", "embed_tokens": "nvfp4", "lm_head": "nvfp4"}
    tokens, dense = english_tokens(llama, 2000).view(4, 500), load(llama)
    plain, calibrated, w4a4 = (copy.deepcopy(dense) for _ in range(3))
    quantize_model(plain, overrides=overrides)
    quantize_model(calibrated, overrides=overrides, calibration=tokens)
    expected = their_logits(dense, tokens[0])
    damage = [kl(expected, their_logits(m, tokens[0])).mean() for m in [plain, calibrated]]
    assert damage[1] < 0.9 * damage[0]
    quantize_model(w4a4, overrides=overrides, calibration=tokens[:1], activations=True)
    w4a4.save_pretrained(out)
    scaled = {key.split(".")[-2] for key in stored(out)[1] if key.endswith("input_scale")}
    assert scaled == {"q_proj", "v_proj", "o_proj"}
    assert_identical(their_logits(load(out), TOKENS), their_logits(w4a4, TOKENS))


def test_towers_are_quantized_only_when_named(tmp_path):
    dense = save_family("mistral3 mistral", tmp_path / "dense")
    report = quantize_model(load_family(dense), overrides={"vision_tower.*.q_proj": "int8"})
    attention = "model.vision_tower.transformer.layers.0.attention"
    assert f"{attention}.q_proj.weight" in report.quantized
    assert "tower" in report.skipped[f"{attention}.k_proj.weight"]


def test_draft_layers_that_the_command_line_quantized_are_passed_over(tmp_path, out):
    dense = save_family("qwen3_5_moe vision", tmp_path / "dense")
    halfbyte("quantize", dense, "-o", out, "--layout", "halfbyte", "--override", "mtp=int8")
    assert their_logits(load_family(out), TOKENS).isfinite().all()


def test_an_override_that_cannot_hold_is_reported(llama):
    overrides = {"down_proj": "mxfp4"}
    ragged = save_model(llama.with_name("ragged"), intermediate_size=48)
    with pytest.warns(UserWarning, match="2 weights.*down_proj.*48 does not divide by 32"):
        load(ragged, quantization_config=HalfbyteConfig(overrides=overrides))
    table = torch.nn.Embedding(4, 32, max_norm=1.0)
    model = torch.nn.ModuleDict({"table": table, "layer": torch.nn.Linear(32, 4)})
    assert "max_norm" in quantize_model(model, overrides={"*": "int8"}).skipped["table.weight"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": ["mlp=int6"]}, "overrides is.*must map globs to formats"),
        ({"overrides": {"mlp": None}}, "overrides is.*none"),
        ({"overrides": {"mlp": "int9"}}, r'overrides\["mlp"\] is "int9".*int8.*none'),
        ({"overrides": {"mlb": "int6"}}, "overrides mlb matches no"),
        ({"overrides": {"norm": "int6"}}, "overrides norm matches no Linear layer or table"),
        ({"overrides": {"[": "int6"}}, r"overrides \[ is not a glob"),
        ({"overrides": {"*": "none"}}, "no weight of the model can become nvfp4"),
        ({"overrides": {"mlp": "q8_0"}, "block_size": 32}, "block_size has no effect"),
        ({"skip": [3]}, "skip is.*must list globs"),
    ],
)
def test_bad_overrides_are_refused_by_name(pristine_llama, options, message):
    with pytest.raises(ValueError, match=message):
        quantize_model(load(pristine_llama), **options)
    with pytest.raises(ValueError, match=message):
        load(pristine_llama, quantization_config=HalfbyteConfig(**options))


@pytest.mark.parametrize("tag", [b"{", b"[]", b'{"format":"fp2"}', b'{"format":"int6"}', b""])
def test_a_damaged_tag_is_refused_by_name(llama, out, tag):
    load(llama, quantization_config=HalfbyteConfig(overrides={DOWN: "int6"})).save_pretrained(out)
    damaged = {f"{DOWN}.weight_format": torch.tensor(list(tag), dtype=torch.uint8)}
    edit_tensors(out, lambda all: all.update(damaged))
    with pytest.raises(ValueError, match=f"{DOWN}.weight_format.*export the model again"):
        load(out)
