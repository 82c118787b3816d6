"""`run --batch` and `bench --batch`."""

import gzip
import json

import pytest
import torch
from families import save_family
from support import (
    ENGLISH,
    edit_tensors,
    halfbyte,
    load,
    refused,
    results,
    small_tokenizer,
    their_logits,
)

WORDS = ENGLISH.read_text().split()
HELLO = {"prompt": "Hello"}


def lines_of(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def batch(model, rows, *options, code=0):
    return results("run", model, "--batch", "-", *options, input=lines_of(rows), code=code)


def texts(answers):
    return [answer.get("text") for answer in answers]


@pytest.mark.parametrize("name", ["smollm3", "granitemoe", "qwen3_5", "gemma4 small"])
def test_each_line_gets_the_answer_that_it_gets_alone(name, tmp_path):
    folder = save_family(name, tmp_path / "model")
    sizes = [(40, 30), (1, 2), (9, 70), (3, 1), (70, 25), (2, 40)]
    rows = [
        {"id": f"row {words}", "prompt": " ".join(WORDS[:words]), "max_tokens": tokens}
        for words, tokens in sizes
    ]
    rows[2] |= {"temperature": 0.9, "top_k": 0, "seed": 4}
    answers = batch(folder, rows, "--raw", "--batch-size", 4)
    assert [(answer["line"], answer["id"]) for answer in answers] == [
        (line, row["id"]) for line, row in enumerate(rows, 1)
    ]
    for row, answer in zip(rows, answers, strict=True):
        flags = [f"--{key.replace('_', '-')}={row[key]}" for key in row.keys() - {"id", "prompt"}]
        [alone] = results("run", folder, row["prompt"], "--raw", "--speculate", "off", *flags)
        assert all(answer[key] == alone[key] for key in ["text", "tokens", "finish"])


def test_prompts_and_messages_go_through_the_template(llama):
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    chats = [{"messages": [{"role": "user", "content": content}]} for content in ["Hello", parts]]
    options = ["--system", "Be brief.", "--max-tokens", 9]
    [alone] = results("run", llama, "Hello", *options)
    assert texts(batch(llama, [HELLO, *chats], *options)) == [alone["text"]] * 3


def test_a_recurrent_model_reads_a_chat_as_it_does_alone(tmp_path):
    folder = save_family("qwen3_5", tmp_path)
    prompts = [" ".join(WORDS[start : start + 30]) for start in range(0, 180, 30)]
    alone = [results("run", folder, prompt, "--max-tokens", 120)[0] for prompt in prompts]
    rows = [{"prompt": prompt} for prompt in prompts]
    assert texts(batch(folder, rows, "--max-tokens", 120)) == texts(alone)


def test_a_filter_does_not_undo_a_temperature_of_zero(llama):
    options = ["--batch", "-", "--max-tokens", 12, "--temperature", 0]
    result = halfbyte("run", llama, *options, input=lines_of([HELLO, HELLO | {"top_p": 1}]))
    first, second = map(json.loads, result.stdout.split("\n")[:-1])
    assert first["text"] == second["text"]
    assert "1 of 2 lines set a filter" in result.stderr


def test_copies_of_a_prompt_get_samples_of_their_own(llama):
    options = ["--temperature", 1, "--max-tokens", 12, "--seed", 5]
    found = texts(batch(llama, [HELLO] * 5, *options))
    assert len(set(found)) == 5
    assert texts(batch(llama, [HELLO] * 5, *options, "--batch-size", 2)) == found


def test_a_bad_line_gets_its_own_error(llama, tmp_path):
    bad = {
        b"{broken": "JSON",
        b"[1]": "JSON",
        b'{"prompt": "na\xefve"}': "UTF-8",
        b'{"text": "Hi"}': "`prompt` or `messages`",
        b'{"prompt": ""}': "empty",
        b'{"prompt": 3}': "`prompt` must be a string",
        b'{"messages": []}': "list of turns",
        b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}': "message 0",
        b'{"prompt": "Hi", "max_tokens": 0}': "max_tokens",
        b'{"prompt": "Hi", "temperature": -1}': "temperature",
        b'{"prompt": "Hi", "stop": ""}': "stop",
        json.dumps({"prompt": "~" * 600}).encode(): "context holds 512",
        b"x" * 32_000_001: "32 MB",
    }
    good = json.dumps(HELLO).encode()
    (path := tmp_path / "batch.jsonl").write_bytes(b"\n".join([good, *bad, good]))
    result = halfbyte("run", llama, "--batch", path, "--max-tokens", 5, code=1)
    first, *failed, last = map(json.loads, result.stdout.split("\n")[:-1])
    assert first["text"] == last["text"] != ""
    for answer, words in zip(failed, bad.values(), strict=True):
        assert words in answer["error"]
    assert f"{len(bad)} of {len(bad) + 2} lines have no answer, first line 2" in result.stderr


@pytest.mark.parametrize("step", [0, 1])
def test_an_overflow_in_one_sequence_spares_the_others(step, llama):
    def make_first_channel_fatal(tensors):
        for name, tensor in tensors.items():
            if name.endswith(("o_proj.weight", "down_proj.weight")):
                tensor[0] = 0
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.norm.weight"][0] = 3e38

    edit_tensors(llama, make_first_channel_fatal)
    rows = [{"prompt": word, "max_tokens": 4} for word in ["Hello", "License", "Work"]]
    options = ["--raw", "--format", "none"]
    before = batch(llama, rows, *options)
    prompt = torch.tensor(small_tokenizer().encode("License"))
    token = [prompt[-1], their_logits(load(llama), prompt)[-1].argmax()][step]
    edit_tensors(llama, lambda tensors: tensors["model.embed_tokens.weight"][token, 0].fill_(99))
    after = batch(llama, rows, *options, code=1)
    assert "overflowed" in after[1]["error"]
    assert texts(after)[::2] == texts(before)[::2]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gzip"])
def test_files_as_people_save_them(encoding, llama, tmp_path):
    row = {"prompt": "Héllo", "messages": None, "label": 1}
    text = lines_of([row, row]).replace("\n", "\r\n\r\n")
    data = gzip.compress(text.encode()) if encoding == "gzip" else text.encode(encoding)
    (path := tmp_path / "batch.jsonl").write_bytes(data)
    result = halfbyte("run", llama, "--batch", path, "--max-tokens", 5)
    answers = [json.loads(line) for line in result.stdout.split("\n")[:-1]]
    assert [answer["line"] for answer in answers] == [1, 3]
    assert texts(answers) == texts(results("run", llama, "Héllo", "--max-tokens", 5)) * 2
    assert result.stderr.count("ignoring `label`") == 1


def test_what_is_refused_whole(llama, tmp_path):
    refused("run", llama, "--batch", tmp_path / "none.jsonl", naming=["none.jsonl"])
    refused("run", llama, "--batch", "-", input="\n", naming=["no lines"])
    halfbyte("run", llama, "Hi", "--batch", "-", code=2)
    halfbyte("run", llama, "Hi", "--batch-size", 2, code=2)


def test_bench_holds_a_cache_for_each_sequence(llama):
    options = ["--prompt-tokens", 4, "--tokens", 3, "--depth", 100]
    [one], [three] = (results("bench", llama, *options, "--batch", count) for count in [1, 3])
    assert (three["batch"], three["kv_bytes"]) == (3, 3 * one["kv_bytes"])
