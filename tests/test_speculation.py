"""Drafts change how fast a text comes, and never the text."""

import subprocess

import pytest
from families import FAMILIES, save_family
from support import (
    ENGLISH,
    GPT2,
    SMOL,
    chat,
    edit_json,
    halfbyte,
    programs,
    refused,
    results,
    save_model,
)

SENTENCE = "The quick brown fox jumps over the lazy dog, and then it runs into the forest."
COPY = f"{SENTENCE}\n{SENTENCE}\n{SENTENCE}\nThe quick"


def run(model, prompt, *options):
    [answer] = results("run", model, prompt, "--raw", *options)
    return answer


def outcome(answer):
    return {key: answer[key] for key in ["text", "tokens", "finish"]}


def endless(folder):
    for name in ["config.json", "generation_config.json"]:
        if (folder / name).exists():
            edit_json(folder / name, eos_token_id=399)
    return folder


@pytest.mark.parametrize("name", [name for name in FAMILIES if "longrope" not in name])
def test_drafts_get_the_bits_of_plain_decoding(name, tmp_path):
    folder = save_family(name, tmp_path / "model")
    assert int(subprocess.check_output([programs()["drafts"], folder, "4", "240"])) >= 220


@pytest.mark.parametrize("sampling", [[], ["--temperature", 0.6, "--seed", 3]])
def test_lookup_copies_in_few_steps(sampling, quantized_smol):
    options = [COPY, "--max-tokens", 50, *sampling]
    plain = run(quantized_smol, *options, "--speculate", "off")
    drafted = run(quantized_smol, *options)
    assert outcome(drafted) == outcome(plain)
    assert plain["drafted"] == plain["accepted"] == 0
    assert 5 < drafted["accepted"] <= drafted["drafted"]
    assert drafted["tokens_per_s"] > 0


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "gemma4 small", "phi3 longrope long"])
@pytest.mark.parametrize("sampling", [[], ["--temperature", 0.3, "--seed", 1]])
def test_a_draft_model_changes_no_text(name, sampling, tmp_path):
    folder = endless(save_family(name, tmp_path / "model"))
    options = ["License", "--max-tokens", 150, *sampling]
    drafted = run(folder, *options, "--speculate", folder)
    assert outcome(drafted) == outcome(run(folder, *options, "--speculate", "off"))
    assert drafted["drafted" if sampling else "accepted"] > 0


def test_a_chat_with_a_draft_model_is_the_plain_one(llama):
    def talk(*options):
        answers, _ = chat(llama, ["Hi", "And?", "Why?"], "--max-tokens", 60, *options)
        return [(outcome(answer), answer["reused_tokens"]) for answer in answers]

    assert talk("--speculate", llama) == talk("--speculate", "off")


@pytest.mark.parametrize(
    "sizes", [{"vocab_size": 416}, {"vocab_size": 300}, {"max_position_embeddings": 20}]
)
def test_a_draft_model_may_have_other_padding_or_a_shorter_context(sizes, llama, tmp_path):
    draft = save_model(tmp_path / "draft", **sizes)
    options = ["License", "--max-tokens", 60]
    drafted = run(endless(llama), *options, "--speculate", draft)
    assert outcome(drafted) == outcome(run(llama, *options, "--speculate", "off"))
    assert drafted["drafted"] > 0


def test_drafts_stop_at_the_context(llama):
    edit_json(endless(llama) / "config.json", max_position_embeddings=30)
    answer = run(llama, "License", "--speculate", llama)
    assert (answer["finish"], answer["prompt_tokens"] + answer["tokens"]) == ("context", 31)


def test_a_draft_model_must_exist_and_have_the_vocabulary(llama):
    refused("run", llama, "Hi", "--speculate", GPT2, naming=[GPT2, "vocabulary", "--speculate"])
    refused("run", llama, "Hi", "--speculate", llama / "none", naming=["--speculate", "lookup"])


@pytest.mark.parametrize("model", [SMOL, GPT2])
def test_the_narrow_head_finds_the_likeliest_tokens(model, tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(ENGLISH.read_text().split()[:100]))
    output = subprocess.check_output([programs()["shortlist"], model, text, "1"], text=True)
    assert output.count('"misses":0') == 2, output


def test_stop_strings_and_filters(quantized_smol):
    stopped = run(quantized_smol, COPY, "--stop", "zy do", "--stop", "forest")
    assert (stopped["text"], stopped["finish"]) == (" brown fox jumps over the la", "stop")
    cut = run(quantized_smol, COPY, "--stop", "fox trots", "--max-tokens", 2)
    assert (cut["text"], cut["finish"]) == (" brown fox", "max_tokens")
    options = ["Once", "--max-tokens", 8]
    greedy = run(quantized_smol, *options)["text"]
    for narrowest in [["--top-k", 1], ["--min-p", 1]]:
        assert run(quantized_smol, *options, *narrowest, "--temperature", 3)["text"] == greedy
        halfbyte("run", quantized_smol, "Hi", *narrowest, "--temperature", 0, code=2)
    assert run(quantized_smol, *options, "--top-k", 40, "--seed", 0)["text"] != greedy
