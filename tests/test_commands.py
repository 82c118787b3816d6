"""`run`, `eval` and `bench` as a user meets them."""

import json
import signal
import subprocess

import pytest
import torch
from support import (
    ENGLISH,
    GPT2,
    SMOL,
    VOCABULARY,
    chat,
    command,
    edit_json,
    halfbyte,
    kl,
    load,
    needs_unix,
    our_logits,
    results,
    small_tokenizer,
    their_logits,
    typed,
)
from transformers import AutoTokenizer


def their_answer(model, prompt, count, **options):
    tokenizer = AutoTokenizer.from_pretrained(model)
    if isinstance(prompt, str):
        inputs = tokenizer(prompt, return_tensors="pt")
    else:
        inputs = tokenizer.apply_chat_template(
            prompt, add_generation_prompt=True, return_tensors="pt"
        )
    output = load(model, dtype=torch.float32).generate(**inputs, max_new_tokens=count, **options)
    return tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def test_the_readme_command_answers():
    assert "scatter" in halfbyte("run", SMOL, "Why is the sky blue?", "--max-tokens", 80).stdout


def test_a_chat_answer_matches_transformers_and_stops():
    messages = [
        {"role": "system", "content": "Answer in one sentence."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    options = ["--system", messages[0]["content"], "--format", "none"]
    [answer] = results("run", SMOL, messages[1]["content"], *options)
    assert answer["text"] == their_answer(SMOL, messages, 40)
    assert answer["finish"] == "stop"


def test_a_model_without_a_template_continues_a_piped_prompt():
    result = halfbyte(
        "run", GPT2, "--format", "none", "--max-tokens", 12, input="\ufeffOnce upon\r\n"
    )
    assert result.stdout == their_answer(GPT2, "Once upon", 12) + "\n"
    assert "no chat template" in result.stderr


def test_the_stream_is_whole_characters():
    # Each crab is three tokens, so the limit falls inside the fourth.
    result = halfbyte("run", GPT2, "🦀" * 12, "--format", "none", "--max-tokens", 10)
    assert result.stdout == "🦀🦀🦀\ufffd\n"


def test_stray_bytes_and_the_repetition_penalty_match_transformers(llama):
    edit_json(llama / "generation_config.json", repetition_penalty=3.0, eos_token_id=[])
    expected = their_answer(llama, "License", 150, eos_token_id=None)
    arguments = ["run", llama, "License", "--raw", "--format", "none", "--max-tokens", 150]
    arguments += ["--kv", 16]
    assert subprocess.check_output(command(*arguments)).decode() == expected + "\n"


def test_sampling_follows_the_config_and_the_seed(llama):
    def text(*options):
        return results("run", llama, "Hello", "--max-tokens", 20, *options)[0]["text"]

    greedy = text()
    assert text("--top-p", 0.9, "--seed", 1) != greedy
    edit_json(llama / "generation_config.json", do_sample=True, temperature=1.5)
    assert text("--seed", 1) == text("--seed", 1) != text("--seed", 2)
    assert text("--seed", 1) == text("--seed", 1, "--temperature", 1.5)
    assert text("--temperature", 0) == text("--top-p", 1e-6) == greedy


def test_generation_ends_with_the_context(llama):
    edit_json(llama / "config.json", max_position_embeddings=30)
    result = halfbyte("run", llama, "Hello", "--json")
    answer = json.loads(result.stdout)
    assert (answer["finish"], answer["prompt_tokens"] + answer["tokens"]) == ("context", 31)
    assert "context is full" in result.stderr


def test_a_chat_remembers_and_reuses_the_cache():
    questions = ["My name is Ada. Say hello.", "What is my name?"]
    (first, second), _ = chat(SMOL, questions, "--format", "none", "--max-tokens", 16)
    assert first["reused_tokens"] == 0
    assert second["reused_tokens"] >= first["prompt_tokens"] + first["tokens"] - 1
    turns = zip(
        ["user", "assistant", "user"], [questions[0], first["text"], questions[1]], strict=True
    )
    assert second["text"] == their_answer(SMOL, [{"role": r, "content": c} for r, c in turns], 16)


def test_a_chat_survives_a_message_that_is_too_long(llama):
    answers, errors = chat(llama, ["Hi", "~" * 600, "", "Bye"], "--max-tokens", 3)
    assert len(answers) == 2
    assert "context holds 512" in errors


@needs_unix
@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 0), (signal.SIGTERM, 130)])
def test_only_ctrl_c_stops_an_answer_and_keeps_the_chat(stop, code, quantized_smol):
    # The model counts on for thousands of tokens.
    arguments = command("run", quantized_smol, "--raw", "--max-tokens", 8000)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        typed(["1, 2, 3, 4, 5, 6,"]) as terminal,
        subprocess.Popen(arguments, stdin=terminal, **pipes) as process,
    ):
        assert process.stdout.read(1)
        process.send_signal(stop)
        _, errors = process.communicate()
    assert process.returncode == code
    assert errors.endswith(b"error: interrupted\n" if code else b"the answer was stopped\n> \n")


def test_eval_matches_its_definition(llama):
    options = ["--text", ENGLISH, "--context", 150, "--windows", 3]
    none, nvfp4, q8 = results(
        "eval", llama, *options, "--format", "none,nvfp4,q8_0", "--scale", "search"
    )
    windows = torch.tensor(small_tokenizer()(ENGLISH.read_text()).input_ids[:450]).view(3, 150)
    reference = torch.stack([their_logits(load(llama), window) for window in windows])
    ours = torch.stack([our_logits(llama, window, "nvfp4", precise=True) for window in windows])
    for result, logits in [(none, reference), (nvfp4, ours)]:
        loss = torch.nn.functional.cross_entropy(
            logits[:, :-1].reshape(-1, VOCABULARY), windows[:, 1:].flatten()
        )
        agreement = (logits.argmax(-1) == reference.argmax(-1)).float().mean()
        assert result["tokens"] == 450
        assert result["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)
        assert result["kl"] == pytest.approx(kl(reference, logits).mean().item(), rel=1e-2)
        assert result["top1"] == pytest.approx(agreement.item(), abs=0.01)
    assert [(r["format"], r["bits_per_weight"]) for r in [none, nvfp4, q8]] == [
        ("none", 32),
        ("nvfp4", 4.5),
        ("q8_0", 8.5),
    ]


def test_eval_of_a_quantized_folder(llama, out):
    halfbyte("quantize", llama, "-o", out)
    options = ["--text", ENGLISH, "--context", 100]
    [alone], [against] = (
        results("eval", out, *options, *extra) for extra in [[], ["--against", llama]]
    )
    assert alone == against | {"kl": None, "top1": None}
    assert against["kl"] == pytest.approx(results("eval", llama, *options)[0]["kl"], rel=0.02)
    result = halfbyte("eval", llama, *options, "--windows", 999)
    assert "of the 999 windows" in result.stderr
    assert result.stdout.splitlines()[1].split()[:2] == ["nvfp4", "4.50"]


def test_skip_spares_the_embeddings_and_the_head(llama):
    options = ["eval", llama, "--text", ENGLISH, "--windows", 1, "--format", "q8_0"]
    skips = [[], ["--skip", "lm_head"], ["--skip", "lm_head", "--skip", "embed_tokens"]]
    neither, head, both = (results(*options, *skip)[0]["kl"] for skip in skips)
    assert neither > head > both


def test_bench_reports_the_real_cache(llama):
    options = ["--prompt-tokens", 40, "--tokens", 28, "--depth", 100, "--threads", 3, "--kv", 16]
    [result] = results("bench", llama, *options, env={"HALFBYTE_KERNELS": "scalar"})
    layers, keys_and_values, tokens, channels, bytes_each = 2, 2, 128, 32, 2
    assert result["kv_bytes"] == layers * keys_and_values * tokens * channels * bytes_each
    assert (result["kernels"], result["threads"]) == ("scalar", 3)
    assert result["prefill_tokens_per_s"] > 0
    assert result["decode_tokens_per_s"] > 0


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "run",
        "quantize m",
        "eval m",
        "run m --format fp3",
        "run m --temperature -1",
        "run m --temperature nan",
        "run m --top-p 0",
        "run m --raw --system s",
        "run m --temperature 0 --top-p 0.5",
        "bench m --threads 0",
        "eval m --text t --context 1",
    ],
)
def test_bad_usage_exits_with_2(arguments):
    assert halfbyte(*arguments.split(), code=2).stderr
