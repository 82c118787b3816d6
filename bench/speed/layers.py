"""Quantized layers called from Python, beside torch and bitsandbytes."""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import bitsandbytes
import torch
from harness import SMALL, print_table
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import halfbyte

SIDE, ROWS, NEW_TOKENS = 4096, [1, 64, 512], 32
FORMATS = ["nvfp4", "nf4", "int4", "q4_0", "nf3", "int2", "int3", "int5", "int6", "int7", "int8"]


def median_seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The calls take turns, so none finds its weights in the processor's cache."""
    times: dict[str, list[float]] = {label: [] for label in calls}
    for _ in range(rounds + 1):
        for label, call in calls.items():
            start = time.perf_counter()
            call()
            times[label].append(time.perf_counter() - start)
    return {label: statistics.median(own[1:]) for label, own in times.items()}


def layer_rows() -> Iterator[list[str]]:
    dense = torch.nn.Linear(SIDE, SIDE, bias=False)
    peer = bitsandbytes.nn.Linear4bit(SIDE, SIDE, bias=False, quant_type="nf4")
    peer.load_state_dict(dense.state_dict())
    layers = {"torch f32": dense, "bitsandbytes NF4": peer.to("cpu").eval()}
    layers |= {name: halfbyte.nn.Linear.from_float(dense, name) for name in [*FORMATS, "q8_0"]}
    layers['nvfp4, `compute="float"`'] = halfbyte.nn.Linear.from_float(dense, compute="float")
    layers["int4, blocks of 24"] = halfbyte.nn.Linear.from_float(dense, "int4", block_size=24)
    columns = []
    for rows in ROWS:
        x = torch.randn(rows, SIDE)
        calls = {label: partial(layer, x) for label, layer in layers.items()}
        if rows == 1:
            calls["torch bf16"] = partial(copy.deepcopy(dense).bfloat16(), x.bfloat16())
        columns.append(median_seconds(calls, max(7, 40 // rows)))
    for label in columns[0]:
        yield [label, *(f"{1e3 * one[label]:.2f}" if label in one else "" for one in columns)]


def generation_rows(name: str) -> Iterator[list[str]]:
    configs = {
        "f32": None,
        "bitsandbytes NF4": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        "nvfp4": halfbyte.HalfbyteConfig("nvfp4"),
        "nf4": halfbyte.HalfbyteConfig("nf4"),
    }
    calls, lengths = {}, {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    for label, config in configs.items():
        model = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, quantization_config=config, device_map="cpu"
        )
        calls[label] = partial(model.generate, torch.arange(8)[None], do_sample=False, **lengths)
    for label, seconds in median_seconds(calls, 3).items():
        yield [label, f"{NEW_TOKENS / seconds:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(options.threads)
    print_table(["Milliseconds", *(f"{rows} rows" for rows in ROWS)], layer_rows())
    print_table(["`generate`", "Tokens/s"], generation_rows(options.model))


if __name__ == "__main__":
    main()
