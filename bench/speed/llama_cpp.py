"""Runs llama.cpp."""

import json
from pathlib import Path

import gguf
from harness import WORK, halfbyte, output, records
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

from speed.setup import Setup


def q4_0(model: str, tools: Path) -> Path:
    """A GGUF file that is good for timing only: it has no tokenizer, and heads are not permuted."""
    target = WORK / f"{Path(model).name}-q4_0.gguf"
    wide = WORK / "wide.gguf"
    if target.exists():
        return target
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    writer = gguf.GGUFWriter(wide, "llama")
    writer.add_tokenizer_model("none")
    for add, key in [
        (writer.add_vocab_size, "vocab_size"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
    ]:
        add(config[key])
    renamed = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in load_file(hf_hub_download(model, "model.safetensors")).items():
        values = tensor.float() if tensor.ndim == 1 else tensor.half()
        writer.add_tensor(renamed[name.removesuffix(".weight")] + ".weight", values.numpy())
    for write in [
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
    ]:
        write()
    writer.close()
    output(tools / "llama-quantize", wide, unfinished := WORK / "narrow.gguf", "Q4_0")
    unfinished.rename(target)
    wide.unlink()
    return target


def requantized(model: str, tools: Path) -> Path:
    """llama-quantize's Q4_0 of our q8_0 file, for timing. It picks each tensor's type as usual."""
    target = WORK / f"{Path(model).name}-q4_0.gguf"
    source = WORK / "q8_0.gguf"
    if target.exists():
        return target
    halfbyte("quantize", model, "--format", "q8_0", "-o", source, "--force")
    unfinished = WORK / "unfinished.gguf"
    output(tools / "llama-quantize", "--allow-requantize", source, unfinished, "Q4_0")
    unfinished.rename(target)
    source.unlink()
    return target


def rate(setup: Setup, model: str, *options: object) -> float:
    return file_rate(setup, q4_0(model, setup.tools), *options)


def file_rate(setup: Setup, file: Path, *options: object) -> float:
    """Tokens a second, at the best of the settings that `options` lists."""
    command = [setup.tools / "llama-bench", "-m", file, "-t", setup.threads]
    return float(max(run["avg_ts"] for run in records(*command, "-r", 1, "-o", "jsonl", *options)))
