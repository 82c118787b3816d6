"""Every family in the decoder, against transformers."""

import json
import subprocess

import pytest
import torch
from families import FAMILIES, is_mixture, load_family, reference_of, save_family
from support import (
    ENGLISH,
    VOCABULARY,
    chat,
    edit_json,
    edit_tensors,
    halfbyte,
    kl,
    programs,
    random_tokens,
    refused,
    results,
    their_logits,
)

TOKENS = random_tokens(340)


def run_steps(folder, steps, format="none", cache_bits=16):
    """The logits of each step. A tensor is fed, and a number truncates."""
    steps = json.dumps(steps, default=torch.Tensor.tolist)
    output = subprocess.check_output([programs()["logits"], folder, format, steps, str(cache_bits)])
    return torch.frombuffer(bytearray(output), dtype=torch.float32).view(-1, VOCABULARY)


def assert_close(name, expected, logits):
    divergences = kl(expected, logits)
    # The 16-bit cache may tip a near tie between two experts.
    ties = len(divergences) // 100 if is_mixture(name) else 0
    assert (divergences >= 1e-4).sum() <= ties, divergences.max()


@pytest.mark.parametrize("name", FAMILIES)
def test_prefill_decode_and_truncation(name, tmp_path):
    folder = save_family(name, tmp_path / "model")
    model = load_family(reference_of(folder))
    first, other = TOKENS[:300], TOKENS[300:]
    steps = [*first.split([140, 130, 1, 1, 28]), 271, other[:1], 150, other[:39], other[39:]]
    steps += [0, {"last": first}, {"last": other[:1]}]
    logits = run_steps(folder, steps).split([300, 1, 40, 2])

    assert_close(name, their_logits(model, first), logits[0])
    for kept, tokens, found in [(271, other[:1], logits[1]), (150, other, logits[2])]:
        assert_close(name, their_logits(model, torch.cat([first[:kept], tokens]))[kept:], found)
    assert_close(name, their_logits(model, TOKENS[:301])[-2:], logits[3])

    narrow = run_steps(folder, [first[:290], *first[290:].split(1)], cache_bits=4)
    assert 0 < kl(logits[0], narrow)[-100:].median() < 0.1


def test_longrope_recomputes_when_a_sequence_crosses_its_original_context(tmp_path):
    folder = save_family("phi3 longrope long", tmp_path)
    model = load_family(folder)
    logits = run_steps(folder, [TOKENS[:128], TOKENS[128:129], 100, TOKENS[100:101]])
    assert kl(their_logits(model, TOKENS[:128]), logits[:128]).max() < 1e-4
    assert kl(their_logits(model, TOKENS[:129])[-1], logits[128]) < 1e-4
    assert kl(their_logits(model, TOKENS[:101])[-1], logits[129]) < 1e-4


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_5_moe", "gemma4 small", "lfm2"])
def test_threads_change_nothing_and_one_token_is_enough(name, tmp_path, monkeypatch):
    folder = save_family(name, tmp_path)
    expected = their_logits(load_family(folder), TOKENS[:1])
    assert kl(expected, run_steps(folder, [TOKENS[:1]])).max() < 1e-4
    found = []
    for threads in ["1", "5"]:
        monkeypatch.setenv("HALFBYTE_THREADS", threads)
        found.append(run_steps(folder, [TOKENS[:150], TOKENS[150:151]], "nvfp4"))
    assert torch.equal(*found)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2"])
def test_a_chat_reuses_recurrent_state_although_answers_are_rendered_anew(name, tmp_path):
    folder = save_family(name, tmp_path)
    # As in thinking models, an answer opens in a way that later turns leave out.
    template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}<assistant><think>{% endif %}"
    )
    (folder / "chat_template.jinja").write_text(template)
    flags = ["--format", "none", "--kv", 16, "--max-tokens", 5, "--temperature", 0]
    question = " ".join(ENGLISH.read_text().split()[:40])
    (first, second), _ = chat(folder, [question, "And?"], *flags)
    assert first["prompt_tokens"] - 15 < second["reused_tokens"] < first["prompt_tokens"]


@pytest.mark.parametrize("name", ["smollm3", "gpt_oss mxfp4", "qwen3_5 vision fp8"])
def test_eval_and_bench_take_them(name, tmp_path):
    folder = save_family(name, tmp_path / "model")
    text = ["--text", ENGLISH, "--windows", 1, "--context", 128]
    narrow, wide = results("eval", folder, *text, "--format", "nvfp4,q8_0")
    assert narrow["kl"] > wide["kl"] > 0
    assert halfbyte("bench", folder, "--prompt-tokens", 8, "--tokens", 2).stdout


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("smollm3", {"hidden_act": "relu"}),
        ("granitemoe", {"rope_scaling": {"rope_type": "xpos", "factor": 2.0}}),
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma4 small", {"hidden_activation": "relu"}),
        ("qwen3_5", {"attn_output_gate": False}),
        ("qwen3_5", {"layer_types": ["mamba"] * 4}),
        ("mixtral", {"final_logit_softcapping": 30.0}),
        ("qwen3_moe", {"attention_chunk_size": 64}),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(name, setting, tmp_path):
    edit_json(save_family(name, tmp_path) / "config.json", **setting)
    refused("run", tmp_path, "Hi", naming=["config.json", *setting])


@pytest.mark.parametrize(
    ("name", "setting", "naming"),
    [
        ("granitemoe", {"num_local_experts": 9}, "router"),
        ("granitemoe", {"num_experts_per_tok": 999}, "num_experts_per_tok"),
        ("mixtral", {"intermediate_size": 32}, "experts.0.w1"),
        ("qwen3_5", {"linear_conv_kernel_dim": 3}, "conv1d"),
        ("qwen3_5", {"linear_num_key_heads": 7}, "linear_num_key_heads"),
        ("gemma4 small", {"hidden_size_per_layer_input": 96}, "per_layer"),
        ("gpt_oss mxfp4", {"intermediate_size": 32}, "gate_up_proj"),
        ("lfm2", {"conv_L_cache": 4}, "conv.conv"),
    ],
)
def test_a_config_that_disagrees_with_its_tensors_is_one_line(name, setting, naming, tmp_path, out):
    folder = save_family(name, tmp_path / "model")
    edit_json(folder / "config.json", **setting)
    refused("run", folder, "Hi", naming=[naming])
    refused("quantize", folder, "-o", out, naming=[naming])
    assert not out.exists()


def test_tensors_that_the_config_switches_off_are_left_out_with_a_note(tmp_path):
    edit_json(save_family("gemma4 small", tmp_path) / "config.json", hidden_size_per_layer_input=0)
    notes = halfbyte("run", tmp_path, "Hi", "--max-tokens", 1).stderr
    assert "embed_tokens_per_layer.weight and 20 more" in notes


@pytest.mark.parametrize("ending", ["A_log", "gate_up_proj", "mlp.gate.weight", "conv1d.weight"])
def test_a_nan_is_blamed_on_its_tensor(ending, tmp_path):
    def spoil(tensors):
        tensors[next(key for key in tensors if key.endswith(ending))].view(-1)[-1] = torch.nan

    edit_tensors(save_family("qwen3_5_moe", tmp_path), spoil)
    refused("run", tmp_path, "Hi", naming=[ending, "NaN"])
