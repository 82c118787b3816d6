"""Step time, state size and peak memory beside torch's fused AdamW. Needs Linux."""

import argparse
import ctypes
import re
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from harness import SMALL, print_table
from transformers import AutoModelForCausalLM

from halfbyte.optim import Avalanche4Bit

Builder = Callable[[list[torch.Tensor]], torch.optim.Optimizer]

OPTIMIZERS: dict[str, Builder] = {
    "`AdamW(fused=True)`": lambda tensors: torch.optim.AdamW(tensors, fused=True),
    "`Avalanche4Bit`": Avalanche4Bit,
    "`Avalanche4Bit(lossless=True)`": lambda tensors: Avalanche4Bit(tensors, lossless=True),
}


def resident_bytes(field: str) -> int:
    [kilobytes] = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def growth_during(work: Callable[[], object]) -> int:
    # Freed memory that the allocator still holds would hide the growth.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    work()
    return resident_bytes("VmHWM") - before


def median_times(steps: list[Callable[[], object]], rounds: int) -> list[float]:
    """Taking turns spreads a busy spell of the machine over all of them."""
    times: list[list[float]] = [[] for _ in steps]
    for _ in range(rounds):
        for step, own in zip(steps, times, strict=True):
            start = time.perf_counter()
            step()
            own.append(time.perf_counter() - start)
    return [statistics.median(own) for own in times]


def rows(name: str, dtype: torch.dtype, rounds: int) -> Iterator[list[str]]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batch = torch.randint(model.config.vocab_size, (1, 64))
    model(batch, labels=batch).loss.backward()
    tensors = list(model.to(dtype).parameters())
    optimizers = [build(tensors) for build in OPTIMIZERS.values()]
    for optimizer in optimizers:
        optimizer.step()
    times = median_times([optimizer.step for optimizer in optimizers], rounds)
    count = sum(tensor.numel() for tensor in tensors)
    for label, optimizer, seconds in zip(OPTIMIZERS, optimizers, times, strict=True):
        state = sum(t.nbytes for s in optimizer.state_dict()["state"].values() for t in s.values())
        growth = growth_during(optimizer.step) / (count * dtype.itemsize)
        speed = [f"{seconds * 1e3:.0f} ms", f"{times[0] / seconds:.2f}"]
        yield [
            str(dtype).removeprefix("torch."),
            label,
            *speed,
            f"{state / count:.3f}",
            f"{growth:.2%}",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print_table(
        ["Weights", "Optimizer", "Step", "Speed-up", "State, bytes a parameter", "Peak growth"],
        (
            row
            for dtype in [torch.float32, torch.bfloat16]
            for row in rows(options.model, dtype, options.rounds)
        ),
    )


if __name__ == "__main__":
    main()
