"""Encoding and quantized layers called from Python, beside torch, bitsandbytes and torchao."""

import copy
from collections.abc import Callable
from functools import partial

import bitsandbytes
import torch
from harness import SMALL
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import halfbyte
from speed.setup import Rows, Setup, median_seconds, ratio

SIDE = 4096
ROWS = [1, 64, 512]
NEW_TOKENS = 32
FORMATS = ["nvfp4", "nf4", "int4", "q4_0", "nf3", "int2", "int3", "int5", "int6", "int7", "int8"]


def encoding(setup: Setup) -> Rows:
    yield ["Encoder", "M weights/s"]
    weight = torch.randn(SIDE, SIDE).bfloat16()
    calls: dict[str, Callable[[], object]] = {
        "torchao NVFP4": lambda: nvfp4_quantize(weight, 16, weight.abs().max().float() / 2688),
        "bitsandbytes NF4": partial(
            bitsandbytes.functional.quantize_4bit, weight, quant_type="nf4"
        ),
    }
    for format in ["nvfp4", "nf4"]:
        for scale in ["max", "search"]:
            label = f"`{format}`, `--scale {scale}`"
            calls[label] = partial(halfbyte.quantize, weight, format, scale=scale)
    for label, seconds in median_seconds(calls, 2 * setup.rounds).items():
        yield [label, f"{weight.numel() / seconds / 1e6:.0f}"]


@torch.no_grad()
def layers(setup: Setup) -> Rows:
    yield ["Milliseconds", "1 row", *(f"{rows} rows" for rows in ROWS[1:])]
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
        columns.append(median_seconds(calls, setup.rounds * max(3, 13 // rows)))
    for label in columns[0]:
        yield [label, *(f"{1e3 * times[label]:.2f}" if label in times else "" for times in columns)]


def generation(setup: Setup) -> Rows:
    yield ["135M in transformers", "Tokens/s", "Ratio to bitsandbytes"]
    configs = {
        "bitsandbytes NF4": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        "f32": None,
        "`generate` with nvfp4": halfbyte.HalfbyteConfig("nvfp4"),
        "`generate` with nf4": halfbyte.HalfbyteConfig("nf4"),
    }
    calls = {}
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    for label, config in configs.items():
        model = AutoModelForCausalLM.from_pretrained(
            SMALL, dtype=torch.float32, quantization_config=config, device_map="cpu"
        )
        calls[label] = partial(model.generate, torch.arange(8)[None], do_sample=False, **lengths)
    times = median_seconds(calls, setup.rounds)
    for label, seconds in times.items():
        gain = ratio(times["bitsandbytes NF4"] / seconds, "nvfp4" in label)
        yield [label, f"{NEW_TOKENS / seconds:.1f}", gain]
