"""The decoder's logits against transformers'."""

import pytest
import torch
from support import (
    GPT2,
    SMOL,
    edit_json,
    edit_tensors,
    english_tokens,
    kl,
    load,
    our_logits,
    random_tokens,
    save_model,
    their_logits,
)

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1}
MODELS = {
    "llama": {},
    "llama tied f16": {"tie_word_embeddings": True, "dtype": torch.float16},
    "llama sharded bf16": {"shard": "40KB", "dtype": torch.bfloat16},
    "llama biases": {"attention_bias": True, "mlp_bias": True},
    "llama odd sizes": {"hidden_size": 60, "intermediate_size": 75, "head_dim": 22},
    "llama 3": {"rope_parameters": {**LLAMA3, "rope_theta": 500.0}},
    "llama linear": {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4}},
    "mistral": {"sliding_window": 33},
    "mistral unlimited": {"sliding_window": None, "num_key_value_heads": 1},
    "qwen2": {},
    "qwen2 sliding": SLIDING,
    "qwen3": {"head_dim": 32},
    "qwen3 sliding": {**SLIDING, "head_dim": 24, "attention_bias": True},
    "gpt2": {},
    "gpt2 scaled by depth": {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80},
}


def assert_agrees(folder, tokens=None, batches=(270, 1, 1, 28)):
    tokens = random_tokens(300) if tokens is None else tokens
    expected = their_logits(load(folder, dtype=torch.float32), tokens)
    assert kl(expected, our_logits(folder, tokens, batches=batches)).max() < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_random_models(name, tmp_path):
    assert_agrees(save_model(tmp_path, name.split()[0], **MODELS[name]))


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_real_models(model):
    assert_agrees(model, english_tokens(model, 300))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"rope_theta": 500.0, "rope_scaling": LLAMA3}),
        ("llama", {"rope_theta": 77, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("qwen2", {"rope_theta": 1e6, "rope_scaling": None, **SLIDING}),
        ("qwen2", {**SLIDING, "use_sliding_window": False}),
    ],
)
def test_configs_from_before_transformers_5(kind, settings, tmp_path):
    config = save_model(tmp_path, kind) / "config.json"
    new_keys = ["rope_parameters", "layer_types", "dtype", "head_dim"]
    edit_json(config, remove=new_keys, torch_dtype="float32", **settings)
    assert_agrees(tmp_path)


def test_a_stored_head_that_differs_wins_over_the_tie(llama):
    edit_json(llama / "config.json", tie_word_embeddings=True)
    assert_agrees(llama)


def test_buffers_of_old_checkpoints_are_accepted(llama):
    tokens = random_tokens(20)
    before = our_logits(llama, tokens)
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(llama, lambda tensors: tensors.update({name: torch.ones(8)}))
    assert torch.equal(our_logits(llama, tokens), before)


@pytest.mark.parametrize("format", ["nvfp4", "q8_0", "none"])
def test_threads_and_batching_change_nothing(format, llama, monkeypatch):
    tokens = random_tokens(300)
    monkeypatch.setenv("HALFBYTE_THREADS", "1")
    whole = our_logits(llama, tokens, format)
    precise = our_logits(llama, tokens, format, precise=True)
    monkeypatch.setenv("HALFBYTE_THREADS", "5")
    assert torch.equal(our_logits(llama, tokens, format), whole)
    # Long runs choose their strong columns for each batch.
    assert torch.equal(our_logits(llama, tokens, format, [1, 63, 2, 234], precise=True), precise)
