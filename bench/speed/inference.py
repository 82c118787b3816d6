"""The command line beside llama.cpp's Q4_0."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import LARGE, SMALL, WORK, cost, halfbyte, output, program, quantized
from safetensors.torch import load_file

from speed import llama_cpp
from speed.setup import Rows, Setup, median_seconds, medians, ratio, short

PROMPT_TOKENS, NEW_TOKENS, DEPTH = 512, 64, 4096
QUESTION = "Why is the sky blue?"


def machine(setup: Setup) -> Rows:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    limits = setup.limits()
    yield ["Processor", "Kernels", "Threads", "Reads at most", "f32 arithmetic at most"]
    yield [
        names[0] if names else platform.machine(),
        limits["kernels"],
        str(setup.threads),
        f"{limits['bytes_per_s'] / 1e9:.0f} GB/s",
        f"{limits['flops'] / 1e9:.0f} GFLOP/s",
    ]


def work_per_token(folder: Path) -> tuple[float, float]:
    """The operations of prefill, and the bytes that decoding reads. The head is tied and narrow."""
    sizes = {
        name: tensor.numel() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    weights = 2 * sum(size for name, size in sizes.items() if name.endswith("_packed"))
    return 2 * weights, 4.5 * (weights + sizes["model.embed_tokens.weight"]) / 8


def prefill_rate(setup: Setup, model: str, tokens: int = PROMPT_TOKENS) -> float:
    result = setup.bench(quantized(model), "--prompt-tokens", tokens, "--tokens", 1)
    return float(result["prefill_tokens_per_s"])


def decode_rate(setup: Setup, model: str, *options: object, tokens: int = NEW_TOKENS) -> float:
    result = setup.bench(quantized(model), "--prompt-tokens", 1, "--tokens", tokens, *options)
    return float(result["decode_tokens_per_s"])


def speed(setup: Setup) -> Rows:
    yield ["Tokens/s", "halfbyte NVFP4", "llama.cpp Q4_0", "Ratio", "halfbyte's rate"]
    for model in [SMALL, LARGE]:
        operations, size = work_per_token(quantized(model))
        peer = partial(llama_cpp.rate, setup, model, "-fa", "0,1")
        measures: dict[str, Callable[[], float]] = {
            "prefill": partial(prefill_rate, setup, model),
            "their prefill": partial(peer, "-p", PROMPT_TOKENS, "-n", 0),
            "decode": partial(decode_rate, setup, model),
            # The bandwidth varies with the other users of a machine's memory.
            "bandwidth": lambda: float(setup.limits()["bytes_per_s"]),
            "their decode": partial(peer, "-p", 0, "-n", NEW_TOKENS),
        }
        rates = medians(measures, setup.rounds)
        for phase, rate, unit, limit, name in [
            ("prefill", operations * rates["prefill"], "GOP/s", setup.limits()["flops"], "f32's"),
            ("decode", size * rates["decode"], "GB/s", rates["bandwidth"], "memory's"),
        ]:
            ours = rates[phase]
            theirs = rates[f"their {phase}"]
            share = f"{rate / 1e9:.0f} {unit}, {rate / limit:.0%} of {name} {limit / 1e9:.0f}"
            yield [
                f"{short(model)} {phase}",
                f"{ours:.1f}",
                f"{theirs:.1f}",
                ratio(ours / theirs),
                share,
            ]


def depth(setup: Setup) -> Rows:
    theirs = ["llama.cpp `-fa 0`, f16", "`-fa 1`, f16", "q8_0", "q4_0"]
    yield ["Tokens/s", "`--kv 4`", "`--kv 16`", *theirs, "Ratio"]
    # Filling a quantized cache, or the large model's, takes llama.cpp minutes.
    for model, rounds, kinds in [(SMALL, setup.rounds, ["q8_0", "q4_0"]), (LARGE, 1, [])]:
        ours = partial(decode_rate, setup, model, "--depth", DEPTH, "--kv")
        peer = partial(llama_cpp.rate, setup, model, "-p", 0, "-n", NEW_TOKENS, "-d", DEPTH, "-fa")
        measures = {f"kv {bits}": partial(ours, bits) for bits in [4, 16]}
        measures |= {f"fa {flash}": partial(peer, flash) for flash in [0, 1]}
        rates = list(medians(measures, rounds).values())
        rates += [peer(1, "-ctk", kind, "-ctv", kind) for kind in kinds]
        cells = [f"{rate:.1f}" for rate in rates] + [""] * (2 - len(kinds))
        label = f"{short(model)} decode after {DEPTH:,} tokens"
        yield [label, *cells, ratio(rates[0] / max(rates[2:]))]


def start(setup: Setup) -> Rows:
    yield ["SmolLM2-1.7B-Instruct", "First token", "Peak memory"]
    halfbyte("quantize", LARGE, "--format", "q4_0", "-o", file := WORK / "chat.gguf", "--force")
    peer: list[object] = [setup.tools / "llama-completion", "-m", file, "-t", setup.threads]
    peer += ["-p", QUESTION, "-n", 1, "-c", 512, "--single-turn", "--no-warmup"]
    threads = ["--threads", setup.threads]
    commands: dict[str, list[object]] = {
        "halfbyte": [program(), "run", quantized(LARGE), QUESTION, "--max-tokens", 1, *threads],
        "llama.cpp": peer,
        "llama.cpp `--no-repack`": [*peer, "--no-repack"],
    }
    calls = {label: partial(output, *command) for label, command in commands.items()}
    for label, seconds in median_seconds(calls, 3 * setup.rounds).items():
        yield [label, f"{seconds:.2f} s", f"{cost(*commands[label])[1]:.0f} MB"]


def quantizing(setup: Setup) -> Rows:
    yield ["`quantize`", "Time", "Peak memory", "Checkpoint"]
    for model in [SMALL, LARGE]:
        folder = quantized(model)
        seconds, peak = cost(
            program(), "quantize", model, "-o", folder, "--force", "--threads", setup.threads
        )
        stored = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e6
        yield [folder.name, f"{seconds:.1f} s", f"{peak:.0f} MB", f"{stored:.0f} MB"]


def crowding(setup: Setup) -> Rows:
    yield ["Threads", "Busy processes beside them", "halfbyte", "llama.cpp"]
    cores = len(os.sched_getaffinity(0))
    for threads, busy in [(cores, 0), (4 * cores, 0), (cores, cores // 2), (cores, cores)]:
        crowded = Setup(setup.tools, threads, setup.rounds)
        measures = {
            "ours": partial(decode_rate, crowded, SMALL, tokens=16),
            "theirs": partial(llama_cpp.rate, crowded, SMALL, "-p", 0, "-n", 16, "-fa", 0),
        }
        others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
        try:
            rates = medians(measures, setup.rounds)
        finally:
            for other in others:
                other.kill()
                other.wait()
        yield [str(threads), str(busy), *(f"{rate:.1f}" for rate in rates.values())]
