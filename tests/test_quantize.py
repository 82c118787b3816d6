"""What `quantize` writes, as other libraries read it."""

import json
import re

import gguf
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import (
    GPT2,
    SMOL,
    contents,
    edit_json,
    edit_tensors,
    english_tokens,
    halfbyte,
    kl,
    load,
    load_decoded,
    our_logits,
    random_tokens,
    results,
    save_model,
    their_logits,
)
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize

DOWN = "model.layers.0.mlp.down_proj"
LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def quantize(model, out, *options):
    halfbyte("quantize", model, "-o", out, *options)
    return load_file(out / "model.safetensors")


def decode(tensors, module):
    packed = tensors[f"{module}.weight_packed"].long()
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(1)
    scales = tensors[f"{module}.weight_scale"].float() / tensors[f"{module}.weight_global_scale"]
    return torch.cat([LEVELS, -LEVELS])[codes] * scales.repeat_interleave(16, 1)


def test_transformers_reads_a_real_model(quantized_smol):
    tokens = english_tokens(quantized_smol, 256)
    original = their_logits(load(SMOL, dtype=torch.float32), tokens)
    exported = their_logits(load_decoded(quantized_smol), tokens)
    ours = our_logits(quantized_smol, tokens, "nvfp4", precise=True)
    assert 0.03 < kl(original, exported).mean() < 0.25
    assert kl(exported, ours).mean() < 0.005
    assert kl(ours, our_logits(SMOL, tokens, "nvfp4", precise=True)).mean() < 0.005
    with_long_runs = our_logits(quantized_smol, tokens, "nvfp4")
    assert kl(exported, with_long_runs).mean() < kl(exported, ours).mean() + 0.004

    plain = load(quantized_smol)
    assert plain.dtype == torch.bfloat16
    assert kl(exported[:32], their_logits(plain, tokens[:32])).mean() < 0.02


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("tied", [False, True])
def test_transformers_reads_each_architecture(kind, tied, tmp_path, out):
    halfbyte("quantize", save_model(tmp_path / "model", kind, tie_word_embeddings=tied), "-o", out)
    tokens = random_tokens(80)
    exported = their_logits(load_decoded(out), tokens)
    assert kl(exported, our_logits(out, tokens, "nvfp4")).mean() < 2e-3
    assert kl(exported, their_logits(load(out), tokens)).mean() < 5e-3


@pytest.mark.parametrize(
    ("kind", "auto", "settings"),
    [
        ("bert", "AutoModelForMaskedLM", {}),
        ("bert", "AutoModelForSequenceClassification", {}),
        ("llama", "AutoModelForSequenceClassification", {}),
        ("electra", "AutoModelForMaskedLM", {}),
        ("gpt_neox", "AutoModelForCausalLM", {}),
        ("phi3", "AutoModelForCausalLM", {"pad_token_id": 0}),
        ("opt", "AutoModelForCausalLM", {"ffn_dim": 96, "word_embed_proj_dim": 32}),
        ("gemma2", "AutoModelForCausalLM", {"num_key_value_heads": 2, "head_dim": 16}),
    ],
)
def test_models_that_the_decoder_does_not_run(kind, auto, settings, tmp_path, out):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 96, "vocab_size": 400}
    auto, config = (
        getattr(transformers, auto),
        transformers.AutoConfig.for_model(kind, **sizes, **settings),
    )
    torch.manual_seed(0)
    original = auto.from_config(config).eval()
    original.save_pretrained(tmp_path / "model")
    [report] = results("quantize", tmp_path / "model", "-o", out)
    linears = [n for n, m in original.named_modules() if isinstance(m, torch.nn.Linear)]
    assert report["layers"] == sum(".0." in name or ".1." in name for name in linears)
    tokens = random_tokens(20)
    expected, actual = their_logits(original, tokens), their_logits(load(out, auto), tokens)
    assert (actual - expected).norm() < 0.2 * expected.norm()


def test_t5_loads_when_it_is_decoded(tmp_path, out):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=400, d_model=64, d_kv=16, d_ff=96, num_layers=2, num_heads=4
    )
    original = transformers.T5ForConditionalGeneration(config).eval()
    original.save_pretrained(tmp_path / "model")
    halfbyte("quantize", tmp_path / "model", "-o", out)
    tokens = random_tokens(20)[None]
    expected, actual = (
        model(tokens, decoder_input_ids=tokens).logits
        for model in [original, load_decoded(out, auto=transformers.AutoModelForSeq2SeqLM)]
    )
    assert 0 < (actual - expected).norm() < 0.3 * expected.norm()


def test_experts_are_quantized_with_a_warning_about_transformers(tmp_path, out):
    model = save_model(tmp_path / "model", "mixtral", num_local_experts=2)
    result = halfbyte("quantize", model, "-o", out, "--layout", "compressed-tensors")
    assert "transformers 5.27 ignores the global scale of NVFP4 experts" in result.stderr
    assert re.search(r"a router gate\n  \S+gate.weight \(2 tensors\)", result.stdout)
    expert = "model.layers.0.block_sparse_moe.experts.1.w3"
    weight = load_file(model / "model.safetensors")[f"{expert}.weight"]
    assert (
        decode(load_file(out / "model.safetensors"), expert) - weight
    ).norm() < 0.1 * weight.norm()


def test_pythons_special_floats_survive_in_a_config(llama, out):
    extra = {"limits": [-torch.inf, torch.inf], "note": '\\"NaN" \\'}
    edit_json(llama / "config.json", **extra)
    halfbyte("quantize", llama, "-o", out)
    config = transformers.AutoConfig.from_pretrained(out)
    assert {key: getattr(config, key) for key in extra} == extra


def test_the_standard_recipe_matches_torchao(llama, out):
    tensors = quantize(llama, out, "--scale", "max")
    weight = load_file(llama / "model.safetensors")[f"{DOWN}.weight"]
    step = weight.abs().max() / 2688
    scales, codes = nvfp4_quantize(weight, 16, step)
    assert torch.equal(tensors[f"{DOWN}.weight_global_scale"], 1 / step[None])
    assert torch.equal(tensors[f"{DOWN}.weight_scale"].view(torch.uint8), scales.view(torch.uint8))
    assert torch.equal(tensors[f"{DOWN}.weight_packed"], codes)


def test_search_is_never_worse_than_the_standard_recipe(llama, tmp_path):
    weight = load_file(llama / "model.safetensors")[f"{DOWN}.weight"]
    search, standard = (
        (decode(quantize(llama, tmp_path / rule, "--scale", rule), DOWN) - weight)
        .view(-1, 16)
        .square()
        .sum(1)
        for rule in ["search", "max"]
    )
    assert (search <= standard * 1.0001).all()
    assert search.sum() < 0.8 * standard.sum()


def test_q8_0_matches_gguf(llama, out):
    weight = load_file(llama / "model.safetensors")[f"{DOWN}.weight"].numpy()
    expected = gguf.quantize(weight, gguf.GGMLQuantizationType.Q8_0)
    assert (
        quantize(llama, out, "--format", "q8_0")[f"{DOWN}.weight_packed"].numpy() == expected
    ).all()
    tokens = random_tokens(40)
    assert torch.equal(our_logits(out, tokens, "q8_0"), our_logits(llama, tokens, "q8_0"))
    assert kl(our_logits(llama, tokens), our_logits(out, tokens, "q8_0")).mean() < 2e-3


def test_fused_layers_share_the_scale_of_their_largest_value(llama, out):
    edit_tensors(llama, lambda t: t["model.layers.1.self_attn.v_proj.weight"].mul_(9))
    tensors, source = quantize(llama, out), load_file(llama / "model.safetensors")
    for group in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        names = [f"model.layers.1.{member}_proj.weight" for member in group]
        largest = max(source[name].abs().max() for name in names)
        assert {tensors[f"{name}_global_scale"].item() for name in names} == {
            (1 / (largest / 2688)).item()
        }


def test_extreme_tensors_stay_finite(llama, out):
    def change(tensors):
        tensors["model.layers.1.mlp.down_proj.weight"].zero_()
        tensors[f"{DOWN}.weight"].mul_(torch.logspace(-8, 0, 64)[:, None])[5:9, 16:32] = 0

    edit_tensors(llama, change)
    tensors = quantize(llama, out)
    assert all(tensor.float().isfinite().all() for tensor in tensors.values())
    assert not decode(tensors, "model.layers.1.mlp.down_proj").any()
    assert their_logits(load(out), random_tokens(8)).isfinite().all()


def test_an_odd_width_is_skipped_and_announced(tmp_path, out):
    model = save_model(tmp_path / "model", intermediate_size=3420)
    result = halfbyte("quantize", model, "-o", out)
    assert f"{DOWN}.weight and 1 more like it: its width 3420" in result.stderr
    assert re.search(r"Skipped 2: its width 3420.*\n  \S+down_proj.weight", result.stdout)
    tokens = random_tokens(30)
    assert (
        kl(their_logits(load_decoded(out), tokens), our_logits(out, tokens, "nvfp4")).mean() < 2e-3
    )


def test_skipping_one_layer_skips_those_fused_with_it(llama, out):
    [report] = results(
        "quantize", llama, "-o", out, "--skip", "layers.0.*.k_proj", "--skip", "*down*"
    )
    reasons = {entry["name"]: entry["reason"] for entry in report["skipped"]}
    assert "--skip *down*" in reasons[f"{DOWN}.weight"]
    assert "fuse" in reasons["model.layers.0.self_attn.q_proj.weight"]
    assert report["layers"] == 14 - 3 - 2
    tokens = random_tokens(30)
    assert (
        kl(their_logits(load_decoded(out), tokens), our_logits(out, tokens, "nvfp4")).mean() < 2e-3
    )


def test_the_report_accounts_for_every_tensor(llama, out):
    [report] = results("quantize", llama, "-o", out)
    before, after = (load_file(folder / "model.safetensors") for folder in [llama, out])
    kept = {entry["name"] for entry in report["skipped"]}
    assert kept == before.keys() & after.keys()
    assert all(torch.equal(before[name], after[name]) for name in kept)
    assert report["bytes_before"] == sum(tensor.nbytes for tensor in before.values())
    assert report["bytes_after"] == sum(tensor.nbytes for tensor in after.values())
    assert report["bytes_quantized"] == sum(before[name].nbytes for name in before.keys() - kept)
    assert contents(out).keys() == {*contents(llama), "README.md"}


def test_shards_hold_the_same_model(llama, tmp_path, out):
    sharded = save_model(tmp_path / "sharded", shard="50KB")
    halfbyte("quantize", sharded, "-o", out, "--max-shard-size", "30KB")
    whole = quantize(llama / "model.safetensors", tmp_path / "whole")
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == whole.keys()
    assert len(set(index["weight_map"].values())) > 2
    tokens = random_tokens(20)
    assert torch.equal(*(their_logits(load(f), tokens) for f in [out, tmp_path / "whole"]))
    assert torch.equal(*(our_logits(f, tokens, "nvfp4") for f in [out, tmp_path / "whole"]))


def test_bytes_depend_on_neither_threads_nor_kernels(llama, tmp_path):
    halfbyte(
        "quantize", llama, "-o", tmp_path / "a", "--threads", 1, env={"HALFBYTE_KERNELS": "scalar"}
    )
    halfbyte("quantize", llama, "-o", tmp_path / "b", "--threads", 7)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


def test_gpt2_gets_the_halfbyte_layout(out):
    assert "Conv1D" in halfbyte("quantize", GPT2, "-o", out).stderr
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    assert config == {"quant_method": "halfbyte", "format_version": 1, "format": "nvfp4"}
    tokens = english_tokens(GPT2, 128)
    ours = our_logits(out, tokens, "nvfp4")
    assert torch.equal(ours, our_logits(GPT2, tokens, "nvfp4"))
    assert kl(our_logits(GPT2, tokens), ours).mean() < 0.2
