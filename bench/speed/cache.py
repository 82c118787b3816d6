"""The key-value cache's quality, and its speed and memory at 4,096 tokens beside its peers."""

import argparse
import copy
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from harness import SMALL, WORK, Record, halfbyte, print_table, quantized, records
from inference import peak_megabytes, q4_0
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from halfbyte import KVCache

DEPTH, NEW_TOKENS = 4096, 32
WINDOWS, CONTEXT = 4, 1024
# Flash attention, and the cache's type. A quantized cache takes it many minutes to fill.
LLAMA_CPP_SETTINGS = [(0, "f16"), (1, "f16")]


def load(model: str, text: Path) -> tuple[Any, torch.Tensor]:
    ids = AutoTokenizer.from_pretrained(model)(text.read_text()[:40000], add_special_tokens=False)
    tokens = torch.tensor(ids.input_ids[: DEPTH + 1])
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), tokens


def quality_rows(name: str, text: Path) -> Iterator[list[str]]:
    model, tokens = load(name, text)
    windows = tokens[: WINDOWS * CONTEXT].view(WINDOWS, 1, CONTEXT)
    references = [model(window).logits.log_softmax(-1) for window in windows]
    model.set_attn_implementation("halfbyte")
    for bits in [(4, 4), (8, 4), (8, 8)]:
        divergence = 0.0
        for window, reference in zip(windows, references, strict=True):
            logits = model(window, past_key_values=KVCache(model.config, bits)).logits
            terms = reference.exp() * (reference - logits.log_softmax(-1))
            divergence += terms.sum(-1).mean().item() / WINDOWS
        widths = f"{bits[0]},{bits[1]}"
        options = ["--format", "none", "--context", CONTEXT, "--windows", WINDOWS, "--kv", widths]
        result = halfbyte("eval", name, "--text", text, *options)
        yield [widths, f"{result['kl']:.5f}", f"{divergence:.5f}", f"{result['top1']:.1%}"]


def memory_rows(folder: Path) -> Iterator[list[str]]:
    for bits in [4, 8, 16]:
        command = ["bench", folder, "--kv", bits, "--prompt-tokens", 256, "--repetitions", 1]
        deep = [*command, "--depth", DEPTH - 1, "--tokens", 1]
        # Both runs have the working memory of a full batch, and one keeps nothing in its cache.
        growth = peak_megabytes(*deep) - peak_megabytes(*command, "--tokens", 1)
        result = halfbyte(*deep)
        used, ratio = result["kv_bytes"] / 1e6, result["kv_fp16_bytes"] / result["kv_bytes"]
        yield [str(bits), f"{used:.1f} MB", f"{ratio:.2f}", f"{growth:.1f} MB"]


def llama_cpp(file: Path, tools: Path, threads: int, flash: int, kind: str) -> Record:
    command = [tools / "llama-bench", "-m", file, "-t", threads, "-r", 1, "-o", "jsonl"]
    command += ["-fa", flash, "-ctk", kind, "-ctv", kind, "--no-warmup"]
    [prefill] = records(*command, "-p", DEPTH, "-n", 0)
    [decode] = records(*command, "-p", 0, "-n", 64, "-d", DEPTH)
    return {"prefill_tokens_per_s": prefill["avg_ts"], "decode_tokens_per_s": decode["avg_ts"]}


def speed_rows(name: str, tools: Path, threads: int, rounds: int) -> Iterator[list[str]]:
    folder, file = quantized(name), q4_0(name, tools)
    lengths = ["--prompt-tokens", DEPTH, "--depth", DEPTH, "--threads", threads]
    runs: dict[str, list[Record]] = {}
    # Taking turns spreads a busy spell of the machine over all sides.
    for _ in range(rounds):
        for bits in [4, 8, 16]:
            result = halfbyte("bench", folder, "--kv", bits, "--repetitions", 1, *lengths)
            runs.setdefault(f"halfbyte `--kv {bits}`", []).append(result)
        for flash, kind in LLAMA_CPP_SETTINGS:
            result = llama_cpp(file, tools, threads, flash, kind)
            runs.setdefault(f"llama.cpp `-fa {flash}`, {kind}", []).append(result)
    for label, results in runs.items():
        rates = (
            [one[f"{phase}_tokens_per_s"] for one in results] for phase in ["prefill", "decode"]
        )
        yield [label, *(f"{statistics.median(rate):.1f}" for rate in rates)]


def transformers_rows(name: str, text: Path, rounds: int) -> Iterator[list[str]]:
    model, tokens = load(name, text)
    setups = {
        "`DynamicCache`, SDPA": ("sdpa", DynamicCache(config=model.config)),
        "`KVCache`, halfbyte attention": ("halfbyte", KVCache(model.config)),
        "`KVCache`, SDPA": ("sdpa", KVCache(model.config)),
    }
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    times: dict[str, list[tuple[float, float]]] = {label: [] for label in setups}
    for _ in range(rounds):
        for label, (attention, empty) in setups.items():
            model.set_attn_implementation(attention)
            cache, start = copy.deepcopy(empty), time.perf_counter()
            model(tokens[None, :DEPTH], past_key_values=cache, logits_to_keep=1)
            middle = time.perf_counter()
            model.generate(tokens[None], past_key_values=cache, do_sample=False, **lengths)
            times[label].append((middle - start, time.perf_counter() - middle))
    for label, pairs in times.items():
        prefill, decode = map(statistics.median, zip(*pairs, strict=True))
        yield [label, f"{DEPTH / prefill:.1f}", f"{NEW_TOKENS / decode:.1f}"]


def main() -> None:
    parts = ["quality", "memory", "speed", "transformers"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path, help="the folder of llama-bench and llama-quantize")
    parser.add_argument("text", type=Path, help="WikiText-2's test set")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    model, text, rounds = options.model, options.text.resolve(), options.rounds
    WORK.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    torch.set_num_threads(options.threads)
    speeds = ["Tokens/s", "Prefill", "Decode"]
    if "quality" in options.parts:
        header = ["Bits (K,V)", "KL, command line", "KL, transformers", "Top-1"]
        print_table(header, quality_rows(model, text))
    if "memory" in options.parts:
        header = ["Bits", "Reported", "Times smaller than fp16", "Growth of the process"]
        print_table(header, memory_rows(quantized(model)))
    if "speed" in options.parts:
        print_table(speeds, speed_rows(model, options.tools.resolve(), options.threads, rounds))
    if "transformers" in options.parts:
        print_table(speeds, transformers_rows(model, text, rounds))


if __name__ == "__main__":
    main()
