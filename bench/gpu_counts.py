"""Launches, bytes and instructions of the GPU paths on Llama-3-8B's shapes. It needs no GPU."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import binaries
import torch
from dry_run import Count, as_on_a_gpu, counting
from gpu_checks import FORMATS
from harness import print_table
from transformers import LlamaConfig, LlamaForCausalLM

import halfbyte
from halfbyte._encoding import read_options
from halfbyte._triton.fragments import PART
from halfbyte.kv._attention import attention
from halfbyte.nn import _layout, _operators
from halfbyte.nn._spec import Spec
from halfbyte.optim import Avalanche4Bit, Muon

Rows = Iterator[list[object]]
LLAMA = LlamaConfig(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_key_value_heads=8
)


def blank_layer(
    format: str, rows: int, columns: int, input_scale: float | None = None
) -> tuple[torch.Tensor, str]:
    """The bytes and the spec of a layer that was quantized from bf16."""
    recipe = json.dumps({"format": format} | read_options())
    spec = Spec(recipe, rows, columns, "BF16", False, "int8", input_scale)
    return torch.empty(_layout.layout(spec).nbytes, dtype=torch.uint8), spec.text


def steady(work: Callable[[], object], backend: str = "triton") -> Count:
    """The second call, since the first also builds tables and state."""
    with counting(backend):
        work()
    with counting(backend) as count:
        work()
    return count


def layer_counts(layer: tuple[torch.Tensor, str], input: torch.Tensor) -> tuple[Count, Count]:
    """Forward and backward, under autocast to bf16."""

    def forward() -> torch.Tensor:
        with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16):
            return _operators.linear(input.requires_grad_(), *layer)

    with counting():
        output = forward()
    gradient = torch.empty_like(output)
    backward = partial(torch.autograd.grad, output, input, gradient, retain_graph=True)
    return steady(forward), steady(backward)


def layers() -> Rows:
    yield [
        "Layer call",
        "Launches forward",
        "Bytes a weight",
        "Launches backward",
        "Bytes a weight",
    ]
    rows, columns = LLAMA.intermediate_size, LLAMA.hidden_size
    cases = {
        "1 token": (1, torch.bfloat16, None),
        "64 tokens": (64, torch.bfloat16, None),
        "64 tokens in f32, under autocast": (64, torch.float32, None),
        "The same as W4A4": (64, torch.float32, 1.0),
    }
    for label, (tokens, dtype, input_scale) in cases.items():
        input = torch.empty(tokens, columns, dtype=dtype)
        formats = ["nvfp4"] if input_scale else FORMATS
        counts = [layer_counts(blank_layer(f, rows, columns, input_scale), input) for f in formats]
        cells: list[object] = []
        for direction in zip(*counts, strict=True):
            cells.append(max(count.launches.total() for count in direction))
            cells.append(f"{max(count.nbytes for count in direction) / (rows * columns):.2f}")
        yield [label, *cells]


def instructions_per_weight(format: str, tokens: int, dtype: torch.dtype = torch.bfloat16) -> float:
    """In the main loop of the small-batch kernel, for sm_90."""
    found = []

    def measure(kernel: Any, *arguments: Any, **options: Any) -> None:
        binary = binaries.compiled(90, kernel, *arguments, **options)
        weights = options["WARPS"] * options["ROWS"] * options["PARTS"] * PART.value
        found.append(binaries.loop_instructions(binary) / weights)

    with as_on_a_gpu(measure):
        input = torch.empty(tokens, LLAMA.hidden_size, dtype=dtype)
        _operators.linear(input, *blank_layer(format, LLAMA.intermediate_size, LLAMA.hidden_size))
    return float(found[0])


def instructions() -> Rows:
    yield ["Instructions a weight", *FORMATS]
    for label, tokens in {"1 to 8 tokens": 1, "9 to 16 tokens": 16}.items():
        yield [label, *(f"{instructions_per_weight(format, tokens):.2f}" for format in FORMATS)]


def with_gradients(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    for tensor in tensors:
        tensor.grad = torch.empty_like(tensor)
    return tensors


def python_milliseconds(optimizer: torch.optim.Optimizer) -> float:
    """With all of Triton's work for a launch, and none of the driver's."""
    times = []
    with as_on_a_gpu(partial(binaries.compiled, 90)):
        for _ in range(31):
            start = time.perf_counter()
            optimizer.step()
            times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def optimizers() -> Rows:
    yield ["Step", "Launches", "Waits", "Python"]
    with torch.device("meta"):
        model = LlamaForCausalLM(LLAMA).bfloat16()
    with_gradients(list(model.to_empty(device="cpu").parameters()))
    avalanche = Avalanche4Bit(model)
    count = steady(avalanche.step)
    python = f"{python_milliseconds(avalanche):.1f} ms"
    yield ["`Avalanche4Bit`", count.launches.total(), count.waits, python]
    for bits in [32, 8, 4]:
        count = steady(Muon(model, momentum_bits=bits).step)
        yield [f"`Muon(momentum_bits={bits})`", count.launches.total(), count.waits, ""]
    for experts in [8, 128]:
        shapes = [(experts, 1536, 2048), (experts, 2048, 768)]
        stacks = with_gradients([torch.empty(shape, dtype=torch.bfloat16) for shape in shapes])
        count = steady(Muon([{"params": stacks, "use_muon": True}], momentum_bits=4).step)
        yield [f"The same on a layer of {experts} experts", count.launches.total(), count.waits, ""]


def cache_counts(config: Any, prompt: int, tokens: int) -> list[Count]:
    """Those of one layer, for each token after a prompt."""
    cache = halfbyte.KVCache(config, widen_keys=False)
    module = torch.nn.Module()
    shape = 1, config.num_key_value_heads, prompt, config.head_dim
    keys = torch.zeros(shape, dtype=torch.bfloat16)
    query = keys.new_zeros(1, config.num_attention_heads, 1, config.head_dim)
    counts = []
    for new in [keys] + [keys[:, :, :1]] * tokens:
        with counting() as count:
            attention(module, query, *cache.update(new, new, 0), None)
        counts.append(count)
    return counts[1:]


def cache() -> Rows:
    yield ["Cache, a layer and token", "Launches", "Waits"]
    counts = cache_counts(LLAMA, 4096, 130)
    most = max(count.launches.total() for count in counts), max(count.waits for count in counts)
    yield ["The most of 130 tokens after 4,096", *most]


def main() -> None:
    tables = {table.__name__: table for table in [layers, instructions, optimizers, cache]}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    for name in parser.parse_args().tables:
        rows = tables[name]()
        print_table(list(map(str, next(rows))), rows)


if __name__ == "__main__":
    main()
