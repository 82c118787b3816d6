"""Prefill and decode speed beside llama.cpp's Q4_0, and peak memory. Needs GNU time."""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import gguf
from harness import LARGE, SMALL, WORK, Record, halfbyte, output, print_table, program, records
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

PHASES = ["prefill", "decode"]


def q4_0(model: str, tools: Path) -> Path:
    """A GGUF file that is good for timing only: it has no tokenizer, and heads are not permuted."""
    target, wide = WORK / f"{Path(model).name}-q4_0.gguf", WORK / "wide.gguf"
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
    output(tools / "llama-quantize", wide, target, "Q4_0")
    wide.unlink()
    return target


def llama_cpp(file: Path, tools: Path, threads: int) -> Record:
    """Each phase at the better of llama.cpp's two attention settings."""
    options = ["-p", 512, "-n", 64, "-fa", "0,1", "-r", 2, "-t", threads, "-o", "jsonl"]
    runs = records(tools / "llama-bench", "-m", file, *options)
    return {
        f"{phase}_tokens_per_s": max(run["avg_ts"] for run in runs if run[count])
        for phase, count in zip(PHASES, ["n_prompt", "n_gen"], strict=True)
    }


def speed_rows(model: str, tools: Path, threads: int, rounds: int) -> Iterator[list[str]]:
    folder, file = WORK / Path(model).name, q4_0(model, tools)
    ours, theirs = [], []
    # Taking turns spreads a busy spell of the machine over both sides.
    for _ in range(rounds):
        ours.append(halfbyte("bench", folder, "--threads", threads, "--repetitions", 2))
        theirs.append(llama_cpp(file, tools, threads))
    for phase in PHASES:
        own, peer = (
            statistics.median(run[f"{phase}_tokens_per_s"] for run in runs)
            for runs in [ours, theirs]
        )
        yield [
            folder.name,
            phase,
            f"{own:.1f} ({ours[0]['kernels']})",
            f"{peer:.1f}",
            f"{own / peer:.2f}",
        ]


def peak_megabytes(*arguments: object) -> float:
    report = WORK / "peak.txt"
    output("time", "-f", "%M", "-o", report, program(), *arguments)
    return int(report.read_text()) * 1024 / 1e6


def memory_row(model: str, threads: int) -> list[str]:
    folder, start = WORK / Path(model).name, time.perf_counter()
    quantizing = peak_megabytes("quantize", model, "-o", folder, "--force", "--threads", threads)
    seconds = time.perf_counter() - start
    running = peak_megabytes(
        "run", folder, "Why is the sky blue?", "--max-tokens", 64, "--threads", threads
    )
    stored = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e6
    return [
        folder.name,
        f"{seconds:.1f} s",
        *(f"{size:.0f} MB" for size in [quantizing, stored, running]),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path, help="the folder of llama-bench and llama-quantize")
    parser.add_argument("--models", nargs="+", default=[SMALL, LARGE])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    tools, threads = options.tools.resolve(), options.threads
    WORK.mkdir(parents=True, exist_ok=True)
    program()
    for model in options.models:
        q4_0(model, tools)
    print_table(
        ["Model", "`quantize` time", "`quantize` peak", "Checkpoint", "`run` peak"],
        (memory_row(model, threads) for model in options.models),
    )
    print_table(
        ["Model", "Tokens/s", "halfbyte NVFP4", "llama.cpp Q4_0", "Ratio"],
        (
            row
            for model in options.models
            for row in speed_rows(model, tools, threads, options.rounds)
        ),
    )


if __name__ == "__main__":
    main()
