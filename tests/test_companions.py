"""An output folder gets every file of its source but the weights."""

import json
import os
import shutil

import pytest
from support import contents, halfbyte, needs_unix, save_model

OWN = {"config.json", "model.safetensors"}


def add(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def companions(folder):
    files = {name: data for name, data in contents(folder).items() if name not in OWN}
    # An output has a card of its own, and keeps the source's beside it.
    if b"Written by halfbyte" in files.get("README.md", b""):
        del files["README.md"]
    return {name.removeprefix("ORIGINAL_"): data for name, data in files.items()}


def test_every_other_file_is_copied_as_it_is_by_quantize_and_convert(llama, out):
    modules = [{"path": ""}, {"path": "1_Pooling"}, {"path": "head"}]
    add(
        llama,
        {
            "modules.json": json.dumps(modules).encode(),
            "1_Pooling/config.json": b"{}",
            "head/config.json": b"{}",
            "head/model.safetensors": bytes(500_000),
            "speech_tokenizer/config.json": b'{"architectures": ["Codec"]}',
            "speech_tokenizer/model.safetensors": bytes(500_000),
            "code/deep/er/modeling_own.py": b"# Never run.\r\n",
            "README.md": b"\xef\xbb\xbf# A card\r\n",
            "results.json": b"\xff is not text",
            "voices.pt": b"small tensors",
            ".gitattributes": b"*.safetensors filter=lfs",
            "empty": b"",
        },
    )
    assert halfbyte("quantize", llama, "-o", out).stderr == ""
    assert companions(out) == companions(llama)
    halfbyte("convert", out, "-o", out.with_name("dense"), "--layout", "dense")
    assert companions(out.with_name("dense")) == companions(llama)


@needs_unix
def test_what_is_left_behind_is_named(llama, out):
    expected = companions(llama)
    shutil.copytree(llama, llama / "checkpoint-500")
    left = {
        "pytorch_model.bin": b"",
        "pytorch_model.bin.index.json": b"{}",
        "stale.safetensors": b"",
        "smol.Q4_0.gguf": b"",
        "onnx/decoder.onnx_data": b"",
        "original/weights.pth": bytes(500_000),
        ".env": b"KEY=1",
    }
    add(llama, left | {".git/HEAD": b""})
    (llama / "broken").symlink_to("nowhere")
    (llama / "loop").symlink_to(".")
    os.mkfifo(llama / "pipe")
    notes = halfbyte("quantize", llama, "-o", out).stderr
    assert companions(out) == expected
    for name in [*left, "checkpoint-500/", ".git/", "broken", "loop/", "pipe"]:
        assert name in notes


def test_shards_are_replaced_without_a_note(tmp_path, out):
    sharded = save_model(tmp_path / "sharded", shard="100KB")
    assert halfbyte("quantize", sharded, "-o", out).stderr == ""
    assert [name for name in contents(out) if "safetensors" in name] == ["model.safetensors"]


@needs_unix
def test_links_are_copied_as_files(llama, tmp_path, out):
    add(tmp_path, {"elsewhere/notes.txt": b"text"})
    (llama / "folder").symlink_to(tmp_path / "elsewhere")
    (llama / "file").symlink_to(tmp_path / "elsewhere/notes.txt")
    halfbyte("quantize", llama, "-o", out)
    assert not any(path.is_symlink() for path in out.rglob("*"))
    assert (out / "file").read_bytes() == (out / "folder/notes.txt").read_bytes() == b"text"


@pytest.mark.parametrize("place", ["", "outputs/"])
def test_outputs_inside_the_source_are_not_copied_into_each_other(place, llama):
    expected = companions(llama)
    (llama / place).mkdir(exist_ok=True)
    for name in ["first", "second", "second"]:
        halfbyte("quantize", llama, "-o", llama / f"{place}{name}", "--force")
        assert companions(llama / f"{place}{name}") == expected


def test_a_missing_tokenizer_and_a_pointer_get_a_note(llama, out):
    (llama / "tokenizer.json").unlink()
    assert "has no tokenizer" in halfbyte("quantize", llama, "-o", out).stderr
    add(llama, {"tokenizer.model": b"version https://git-lfs.github.com/spec/v1\n"})
    notes = halfbyte("quantize", llama, "-o", out, "--force").stderr
    assert "tokenizer.model is a Git LFS pointer" in notes
