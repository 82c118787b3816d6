"""Checks every kernel on a GPU against the CPU's result. Then times halfbyte beside fused AdamW,
torch.optim.Muon, bf16 products, bitsandbytes and SDPA. It downloads nothing.

A share is the least traffic that the work needs, over its time and the measured bandwidth of a
copy. `TRITON_INTERPRET=1 python bench/gpu.py --device cpu --side 64` tries it without a GPU.
"""

import argparse
import copy
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import gpu_checks
import torch
from harness import print_table
from transformers import LlamaConfig

import halfbyte
from halfbyte.kv._attention import attention

# A name, a call, and the bytes that it must move if memory limits it.
Case = tuple[str, Callable[[], object], float | None]
COPIES = 16


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """The median of five runs, each of enough calls to keep the device's queue full."""
    wait = torch.get_device_module(device).synchronize
    times = []
    calls = 10 if device.type == "cuda" else 1
    for _ in range(6):
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        times.append((time.perf_counter() - start) / calls)
    return statistics.median(times[1:])


def optimizers(side: int, dtype: torch.dtype) -> Iterator[Case]:
    tensors = [torch.randn(shape, dtype=dtype) for shape in [(4 * side, side), (side,)] * 8]
    for tensor in tensors:
        tensor.grad = torch.randn_like(tensor)
    size = sum(tensor.nbytes for tensor in tensors)
    yield f"fused AdamW, {dtype}", torch.optim.AdamW(tensors, fused=True).step, 7 * size
    (ours := halfbyte.optim.Avalanche4Bit(tensors)).step()
    yield "Avalanche4Bit", ours.step, 5 * size + 3 * ours.state_nbytes()


def muons(side: int) -> Iterator[Case]:
    tensors = [torch.randn(shape) for shape in [(2 * side, side), (side, side)] * 2]
    for tensor in tensors:
        tensor.grad = torch.randn_like(tensor)
    yield "torch.optim.Muon", torch.optim.Muon(tensors).step, None
    for bits in [32, 4]:
        optimizer = halfbyte.optim.Muon([{"params": tensors, "use_muon": True}], momentum_bits=bits)
        yield f"Muon, {bits} bits", optimizer.step, None


def packed_layers(dense: torch.nn.Linear, formats: list[str]) -> Iterator[tuple[str, Any, int]]:
    """The dense layer in each format, with its bytes."""
    device = dense.weight.device
    if importlib.util.find_spec("bitsandbytes"):
        import bitsandbytes

        sides = dense.in_features, dense.out_features
        peer = bitsandbytes.nn.Linear4bit(*sides, False, torch.bfloat16, quant_type="nf4")
        peer.weight = bitsandbytes.nn.Params4bit(dense.weight.cpu(), False, quant_type="nf4")
        yield "bitsandbytes nf4", peer.to(device), dense.weight.numel() * 33 // 64
    else:
        print("bitsandbytes is not installed, so its row is missing", file=sys.stderr)
    for format in formats:
        weights = halfbyte.quantize(dense.weight, format, scale="max")
        yield format, halfbyte.nn.Linear(weights).to(device), weights.nbytes


def layers(side: int) -> Iterator[list[Case]]:
    """Copies take turns, so that weights come from memory and not from the GPU's cache."""
    dense = torch.nn.Linear(side, 4 * side, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    kinds = [("bf16", dense, dense.weight.nbytes), *packed_layers(dense, ["nvfp4", "nf4", "int4"])]
    copies = [[copy.deepcopy(layer) for _ in range(COPIES)] for _, layer, _ in kinds]
    for rows in [1, 16, 64]:
        x = torch.randn(rows, side, dtype=torch.bfloat16)
        cases: list[Case] = [
            (f"{name}, {rows} rows", partial(apply_each, same, x), COPIES * size)
            for (name, _, size), same in zip(kinds, copies, strict=True)
        ]
        yield cases
        if x.is_cuda:
            yield in_graphs(cases)
    x = torch.randn(side // 2, side, dtype=torch.bfloat16, requires_grad=True)
    adapter = torch.nn.Sequential(torch.nn.Linear(side, 16), torch.nn.Linear(16, 4 * side))
    steps = [(name, partial(train, layer, adapter.bfloat16(), x)) for name, layer, _ in kinds[1:]]
    yield [(f"QLoRA forward and backward, {name}", step, None) for name, step in steps]


def apply_each(layers: list[torch.nn.Module], x: torch.Tensor) -> list[torch.Tensor]:
    return [layer(x) for layer in layers]


def train(layer: torch.nn.Module, adapter: torch.nn.Module, x: torch.Tensor) -> None:
    with torch.enable_grad():
        (layer(x) + adapter(x)).sum().backward()


def captured(call: Callable[[], object]) -> Callable[[], object]:
    """The same launches without their Python, which takes longer than a small product."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def in_graphs(cases: Iterable[Case]) -> list[Case]:
    return [(f"{name}, in a CUDA graph", captured(call), size) for name, call, size in cases]


def attentions(side: int) -> Iterator[Case]:
    keys, values = torch.randn(2, 8, 8, 4 * side, 128, dtype=torch.bfloat16)
    query = torch.randn(8, 32, 1, 128, dtype=torch.bfloat16)
    sdpa = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
    yield f"SDPA, {4 * side} tokens", partial(sdpa, query, keys, values), 2 * keys.nbytes
    for bits in [4, 8]:
        cache = halfbyte.KVCache(LlamaConfig(num_hidden_layers=1), bits)
        cache.update(keys, values, 0)
        pair = cache.update(keys[:, :, :1], values[:, :, :1], 0)
        yield (
            f"{bits}-bit pages",
            partial(attention, torch.nn.Module(), query, *pair, None),
            cache.nbytes,
        )


def groups(side: int) -> Iterator[Iterable[Case]]:
    """The first of each is the peer."""
    yield from [optimizers(side, torch.float32), optimizers(side, torch.bfloat16), muons(side)]
    yield from layers(side)
    yield (cases := list(attentions(side)))
    if torch.get_default_device().type == "cuda":
        yield in_graphs(cases)


def rows(side: int, device: torch.device) -> Iterator[list[str]]:
    source, target = torch.zeros(2, 16 * side * side, device=device)
    bandwidth = 2 * source.nbytes / seconds(partial(target.copy_, source), device)
    yield [f"copy: {bandwidth / 1e9:.0f} GB/s", "", "", ""]
    remaining = groups(side)
    while True:
        # Within this mode every call into torch is slower, so nothing is timed there.
        with device:
            cases = list(next(remaining, []))
        if not cases:
            return
        peer = None
        for name, call, size in cases:
            taken = seconds(call, device)
            peer = peer or taken
            share = "" if size is None else f"{size / taken / bandwidth:.0%}"
            yield [name, f"{1e3 * taken:.3f}", f"{peer / taken:.2f}", share]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--side", type=int, default=4096, help="the model's hidden size")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    if options.device.index is not None:
        torch.cuda.set_device(options.device)
    with torch.no_grad():
        checks = (gpu_checks.run(name, options.device) for name in gpu_checks.CHECKS)
        verdicts = print_table(["Check", "Error against the CPU", "Verdict"], checks)
        header = ["Case", "Milliseconds", "Times the peer's speed", "Share of bandwidth"]
        print_table(header, rows(options.side, options.device))
    if "FAILED" in verdicts:
        sys.exit(
            "error: some kernels failed their checks; set HALFBYTE_BACKEND=torch to avoid them"
        )


if __name__ == "__main__":
    main()
