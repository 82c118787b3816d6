"""Step time, state size and peak memory beside torch, bitsandbytes and torchao."""

import ctypes
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import bitsandbytes
import torch
import torchao.optim
from harness import SMALL
from transformers import AutoModelForCausalLM

from halfbyte.optim import Avalanche4Bit, Muon
from speed.setup import Rows, Setup, median_seconds, ratio

Builder = Callable[[list[torch.Tensor]], torch.optim.Optimizer]

FAST: dict[str, Builder] = {
    "`AdamW(fused=True)`": partial(torch.optim.AdamW, fused=True),
    "`Avalanche4Bit`": Avalanche4Bit,
    "`Avalanche4Bit(lossless=True)`": partial(Avalanche4Bit, lossless=True),
}
SLOW: dict[str, Builder] = {
    "bitsandbytes `AdamW8bit`": bitsandbytes.optim.AdamW8bit,
    "torchao `AdamW4bit`": torchao.optim.AdamW4bit,
}


def with_gradients() -> Any:
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    batch = torch.randint(model.config.vocab_size, (1, 256))
    model(batch, labels=batch).loss.backward()
    return model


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


def stored_bytes(value: Any) -> int:
    if hasattr(value, "__tensor_flatten__"):
        return sum(getattr(value, name).nbytes for name in value.__tensor_flatten__()[0])
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def avalanche(setup: Setup) -> Rows:
    yield ["Optimizer", "Step", "Ratio", "State, bytes a parameter", "Peak growth"]
    for dtype, name, slow in [(torch.float32, "f32", SLOW), (torch.bfloat16, "bf16", {})]:
        tensors = list(with_gradients().to(dtype).parameters())
        count = sum(tensor.numel() for tensor in tensors)
        times: dict[str, float] = {}
        for builders, rounds in [(FAST, 7 * setup.rounds), (slow, 1)]:
            optimizers = {label: build(tensors) for label, build in builders.items()}
            times |= median_seconds(
                {label: optimizer.step for label, optimizer in optimizers.items()}, rounds
            )
            for label, optimizer in optimizers.items():
                state = sum(
                    stored_bytes(t)
                    for buffers in optimizer.state.values()
                    for t in buffers.values()
                )
                yield [
                    f"{label}, {name}",
                    f"{times[label] * 1e3:.0f} ms",
                    ratio(times["`AdamW(fused=True)`"] / times[label], label == "`Avalanche4Bit`"),
                    f"{state / count:.3f}",
                    f"{growth_during(optimizer.step) / (count * dtype.itemsize):.2%}",
                ]


def layouts(setup: Setup) -> Rows:
    yield ["16 tensors of", "Contiguous", "Strided", "Ratio"]
    cases: dict[str, tuple[tuple[int, ...], Callable[[torch.Tensor], torch.Tensor]]] = {
        "1536 × 576, transposed": ((1536, 576), lambda x: x.T.contiguous().T),
        "2048 × 2048, transposed": ((2048, 2048), lambda x: x.T.contiguous().T),
        "256 × 256 × 3 × 3, channels last": (
            (256, 256, 3, 3),
            lambda x: x.to(memory_format=torch.channels_last),
        ),
    }
    for label, (shape, rearrange) in cases.items():
        steps: dict[str, Callable[[], object]] = {}
        for name, arrange in {"plain": torch.clone, "strided": rearrange}.items():
            tensors = [arrange(torch.randn(shape)) for _ in range(16)]
            for tensor in tensors:
                tensor.grad = arrange(torch.randn(shape))
            steps[name] = Avalanche4Bit(tensors).step
        plain, strided = median_seconds(steps, 7 * setup.rounds).values()
        yield [label, f"{plain * 1e3:.1f} ms", f"{strided * 1e3:.1f} ms", f"{strided / plain:.2f}"]


def torch_iteration(gradients: list[torch.Tensor]) -> None:
    """Only the iteration, without the momentum or the update that a step would add."""
    for gradient in gradients:
        x = gradient / gradient.norm()
        x = x.T if x.shape[0] > x.shape[1] else x
        for _ in range(5):
            gram = x @ x.T
            polynomial = gram.addmm(gram, gram, beta=-4.7750, alpha=2.0315)
            x = x.addmm(polynomial, x, beta=3.4445)


def muon(setup: Setup) -> Rows:
    yield ["Optimizer", "Step", "Ratio"]
    hidden = Muon(with_gradients()).param_groups[0]["params"]
    peer = "The iteration in f32 torch"
    steps: dict[str, Callable[[], object]] = {
        peer: partial(torch_iteration, [tensor.grad for tensor in hidden]),
        "`Muon`": Muon(hidden).step,
        "`Muon(momentum_bits=4)`": Muon(hidden, momentum_bits=4).step,
    }
    times = median_seconds(steps, setup.rounds)
    for label, seconds in times.items():
        yield [label, f"{seconds:.1f} s", ratio(times[peer] / seconds, label == "`Muon`")]
