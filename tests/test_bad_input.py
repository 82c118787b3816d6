"""Each fault gets one clear line and leaves nothing behind."""

import json
import os
import signal
import subprocess
import time

import pytest
import torch
from support import (
    ENGLISH,
    command,
    contents,
    edit_json,
    edit_tensors,
    halfbyte,
    limited,
    needs_unix,
    refused,
    results,
    save_model,
    untimed,
)

UP = "model.layers.1.mlp.up_proj"


@pytest.fixture
def refused_by_all(out):
    def check(model, *naming):
        refused("run", model, "Hi", naming=naming)
        refused("bench", model, "--format", "none", naming=naming)
        refused("quantize", model, "-o", out, naming=naming)
        assert not list(out.parent.iterdir())

    return check


def test_missing_models_and_files(llama, refused_by_all):
    refused_by_all(llama / "absent", "absent", "does not exist")
    refused_by_all(llama / "config.json", "is not a model")
    (llama / "model.gguf").touch()
    refused_by_all(llama / "model.gguf", "model.gguf", "truncated")
    (llama / "model.safetensors").unlink()
    refused_by_all(llama, "has no model.safetensors")
    (llama / "tokenizer.json").unlink()
    refused("run", llama, "Hi", naming=["has no tokenizer.json"])
    (llama / "config.json").write_text('{"model_type": ')
    refused_by_all(llama, "config.json", "line 1")
    (llama / "config.json").unlink()
    refused_by_all(llama, "has no config.json")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:100], "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "too long"),
        (lambda data: b"\xff" * 8 + data[8:], "not safetensors"),
        (lambda data: data.replace(b"[96,64]", b"[97,64]", 1), "inconsistent"),
        (lambda data: data.replace(b'"F32"', b'"F33"', 1), "inconsistent"),
        (lambda data: b"version https://git-lfs", "git lfs pull"),
    ],
)
def test_damaged_weights(damage, words, llama, refused_by_all):
    path = llama / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    refused_by_all(llama, path, words)


def test_faulty_shards(tmp_path, refused_by_all):
    model = save_model(tmp_path / "model", shard="100KB")
    index = model / "model.safetensors.index.json"
    homes = json.loads(index.read_text())["weight_map"]
    shard = homes[f"{UP}.weight"]
    for outside in [f"../model/{shard}", str(model / shard), f"..\\{shard}"]:
        edit_json(index, weight_map=homes | {f"{UP}.weight": outside})
        refused_by_all(model, index, "outside the folder")
    edit_json(index, weight_map=homes)
    refused_by_all(model / shard, "only one shard")
    (model / shard).unlink()
    refused_by_all(model, shard)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"intermediate_size": 128}, "[96, 64], not [128, 64]"),
        ({"num_hidden_layers": 3}, "layers.2.self_attn.q_proj.weight` is missing"),
        ({"vocab_size": 16_000_000}, "embed_tokens"),
        ({"vocab_size": 10**15}, "`vocab_size`"),
        ({"num_hidden_layers": 10**9}, "`num_hidden_layers`"),
        ({"hidden_size": -64}, "`hidden_size`"),
        ({"head_dim": "16"}, "`head_dim`"),
        ({"num_attention_heads": 0}, "`num_attention_heads`"),
        ({"num_key_value_heads": 3}, "`num_key_value_heads`"),
    ],
)
def test_a_config_that_disagrees(change, words, llama, refused_by_all):
    edit_json(llama / "config.json", **change)
    refused_by_all(llama, "config.json", words)


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config.json", {"model_type": "mamba"}, "mamba"),
        ("config.json", {"hidden_act": "relu"}, "`hidden_act`"),
        ("config.json", {"rope_scaling": {"type": "yarn", "factor": -4}}, "factor"),
        ("config.json", {"rope_parameters": {"rope_type": "xpos"}}, "xpos"),
        ("config.json", {"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ("config.json", {"sliding_window": 8}, "`sliding_window`"),
        ("config.json", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("config.json", {"rms_norm_eps": -1}, "`rms_norm_eps`"),
        ("config.json", {"quantization_config": {"quant_method": "awq"}}, "awq"),
        ("generation_config.json", {"num_beams": 4}, "`num_beams`"),
        ("generation_config.json", {"top_p": 7}, "`top_p`"),
    ],
)
def test_settings_are_refused_by_name(file, change, words, llama):
    edit_json(llama / file, **change)
    refused("run", llama, "Hi", naming=[file, words])


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize("module", [UP, "model.layers.1.mlp.down_proj", "model.norm", "lm_head"])
def test_weights_that_are_not_finite(module, value, llama, refused_by_all):
    edit_tensors(llama, lambda tensors: tensors[f"{module}.weight"].view(-1)[-3:-2].fill_(value))
    refused_by_all(llama, f"`{module}.weight`", "NaN or infinite")


def test_a_missing_tensor(llama, refused_by_all):
    edit_tensors(llama, lambda tensors: tensors.pop(f"{UP}.weight"))
    refused_by_all(llama, f"`{UP}.weight` is missing")


def test_activations_that_overflow(llama):
    edit_tensors(llama, lambda tensors: tensors["model.norm.weight"].fill_(3e38))
    refused("run", llama, "Hi", naming=["overflowed"])


def test_a_quantized_source(llama, out, tmp_path):
    halfbyte("quantize", llama, "-o", out)
    refused("quantize", out, "-o", tmp_path / "again", naming=["already quantized"])
    refused("run", out, "Hi", "--format", "none", naming=["already quantized", "--format"])
    refused("run", out, "Hi", "--scale", "max", naming=["already quantized", "--scale"])
    refused("eval", llama, "--text", ENGLISH, "--against", out, naming=["--against", "quantized"])
    edit_json(out / "config.json", remove=["quantization_config"])
    refused("quantize", out, "-o", tmp_path / "again", naming=["already quantized"])


@pytest.mark.parametrize(("part", "value"), [("scale", torch.nan), ("global_scale", 0.0)])
def test_damaged_scales(part, value, llama, out):
    halfbyte("quantize", llama, "-o", out)
    edit_tensors(out, lambda tensors: tensors[f"{UP}.weight_{part}"].fill_(value))
    refused("run", out, "Hi", naming=[UP, "scale"])


def test_inputs_of_the_wrong_length(llama, tmp_path):
    refused("run", llama, "~" * 600, naming=["tokens", "context holds 512"])
    refused("run", llama, naming=["prompt is empty"])
    refused("bench", llama, "--depth", 500, naming=["--depth", "512"])
    refused("eval", llama, "--text", ENGLISH, "--context", 513, naming=["--context", "512"])
    (tmp_path / "short.txt").write_text("Too short.")
    refused("eval", llama, "--text", tmp_path / "short.txt", naming=["short.txt", "one window"])
    refused("eval", llama, "--text", tmp_path / "absent.txt", naming=["absent.txt"])


def test_options_without_effect(llama, out):
    refused("quantize", llama, "-o", out, "--skip", "down", naming=["--skip down", "no tensor"])
    refused("quantize", llama, "-o", out, "--skip", "*", naming=["no Linear weight"])
    refused("quantize", llama, "-o", out, "--format", "none", naming=["--format none"])
    refused("run", llama, "Hi", "--format", "q8_0", "--scale", "max", naming=["--scale"])
    refused("run", llama, "Hi", "--revision", "v2", naming=["--revision"])
    refused("run", llama, "Hi", env={"HALFBYTE_KERNELS": "mmx"}, naming=["mmx", "scalar"])


@needs_unix
def test_existing_output_is_safe(llama, out):
    out.mkdir()
    (out / "notes").write_text("mine")
    refused("quantize", llama, "-o", out, naming=[out, "--force"])
    refused("quantize", llama, "-o", ".", "--force", cwd=out, naming=["current folder"])
    for holder in [llama, llama.parent]:
        refused("quantize", llama, "-o", holder, "--force", naming=["source"])
    for detour in [out.parent / "absent" / ".." / "out", out / "absent" / ".."]:
        refused("quantize", llama, "-o", detour, naming=["does not exist"])
    refused("quantize", llama, "-o", out / "notes" / "x", naming=["inside a file"])
    refused("quantize", llama, "-o", llama / "tokenizer.json", "--force", naming=["source"])
    (llama / "linked").symlink_to(out / "notes")
    refused("quantize", llama, "-o", out, "--force", naming=["source"])
    (llama / "linked").unlink()
    refused("quantize", llama, "-o", out, "--force", "--skip", "*", naming=["--skip"])
    assert contents(out) == {"notes": b"mine"}
    halfbyte("quantize", llama, "-o", out, "--force")
    assert contents(out).keys() == {*contents(llama), "README.md"}
    assert list(out.parent.iterdir()) == [out]


@pytest.mark.parametrize("limit", [100, 100_000])
def test_a_full_disk(limit, llama, out):
    refused("quantize", llama, "-o", out, **limited(FSIZE=limit), naming=[out, "free space"])
    assert not list(out.parent.iterdir())


@needs_unix
@pytest.mark.parametrize("stop", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_an_interruption(stop, llama, out):
    # Copying a named pipe blocks, which holds the program in the middle of its output.
    os.mkfifo(llama / "vocab.txt")
    with subprocess.Popen(command("quantize", llama, "-o", out), stderr=subprocess.PIPE) as process:
        while process.poll() is None and not list(out.parent.glob(".*/*/tokenizer.json")):
            time.sleep(0.01)
        process.send_signal(signal.Signals[stop])
        assert process.stderr.read() == b"error: interrupted\n"
    assert process.returncode == 130
    assert not list(out.parent.iterdir())


def test_a_closed_pipe_is_silent(llama, out):
    reader, writer = os.pipe()
    os.close(reader)
    for arguments in [
        ["run", "Hi"],
        ["quantize", "-o", out],
        ["eval", "--text", ENGLISH],
        ["bench"],
    ]:
        line = command(arguments[0], llama, *arguments[1:])
        result = subprocess.run(line, stdout=writer, stderr=subprocess.PIPE)
        assert (result.returncode, result.stderr) == (0, b"")
    os.close(writer)


def test_byte_order_marks_and_crlf(llama, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(ENGLISH.read_text())

    def outcome(out):
        halfbyte("quantize", llama, "-o", out)
        [answer] = results("run", llama, "Hi", "--max-tokens", 9)
        return contents(out), untimed(answer), results("eval", llama, "--text", text)

    clean = outcome(tmp_path / "clean")
    for path in [text, llama / "chat_template.jinja", *llama.glob("*.json")]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert outcome(tmp_path / "marked") == clean
