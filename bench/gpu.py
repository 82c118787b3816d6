"""halfbyte on a GPU, beside fused AdamW, torch.optim.Muon, bf16 products and SDPA.

A share is the least traffic that the work needs, over its time and the measured bandwidth of a
copy. `--device cpu --side 64` tries the script without a GPU.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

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
    times, calls = [], 10 if device.type == "cuda" else 1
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


def layers(side: int, rows: int) -> Iterator[Case]:
    """Copies take turns, so that weights come from memory and not from the GPU's cache."""
    dense = torch.nn.Linear(2 * side, 4 * side, bias=False, dtype=torch.bfloat16)
    x = torch.randn(rows, 2 * side, dtype=torch.bfloat16)
    copies = [dense.weight.clone() for _ in range(COPIES)]
    yield f"bf16, {rows} rows", lambda: [x @ one.mT for one in copies], COPIES * copies[0].nbytes
    for format in ["nvfp4", "nf4", "int4", "q4_0"]:
        weights = halfbyte.quantize(dense.weight, format, scale="max")
        packed = [halfbyte.nn.Linear(weights).to(x.device) for _ in range(COPIES)]
        yield format, partial(lambda own: [one(x) for one in own], packed), COPIES * weights.nbytes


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


def rows(side: int, device: torch.device) -> Iterator[list[str]]:
    source, target = torch.zeros(2, 16 * side * side)
    bandwidth = 2 * source.nbytes / seconds(partial(target.copy_, source), device)
    yield [f"copy: {bandwidth / 1e9:.0f} GB/s", "", "", ""]
    groups = [optimizers(side, torch.float32), optimizers(side, torch.bfloat16), muons(side)]
    for cases in [*groups, *(layers(side, rows) for rows in [1, 4, 64]), attentions(side)]:
        peer = None
        for name, call, size in cases:
            own = seconds(call, device)
            peer = peer or own
            share = "" if size is None else f"{size / own / bandwidth:.0%}"
            yield [name, f"{1e3 * own:.3f}", f"{peer / own:.2f}", share]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--side", type=int, default=4096, help="the model's hidden size")
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    with torch.no_grad(), options.device:
        header = ["Case", "Milliseconds", "Times the peer's speed", "Share of bandwidth"]
        print_table(header, rows(options.side, options.device))


if __name__ == "__main__":
    main()
