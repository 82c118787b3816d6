"""The cost of each operation at ten times its usual size."""

from collections.abc import Callable
from functools import partial

import torch
from harness import SMALL

import halfbyte
from halfbyte.optim import Avalanche4Bit, Muon
from speed.inference import PROMPT_TOKENS, decode_rate, prefill_rate
from speed.setup import Rows, Setup, median_seconds, medians

# What multiplies both sides of a matrix, in 16ths.
SIDES = {1: 16, 10: 51}


def matrix(rows: int, columns: int, times: int) -> torch.Tensor:
    tensor = torch.rand(rows * SIDES[times] // 16, columns * SIDES[times] // 16) - 0.5
    tensor.grad = tensor.clone()
    return tensor


def encode(times: int) -> Callable[[], object]:
    return partial(halfbyte.quantize, matrix(4096, 4096, times))


def multiply(rows: int, times: int) -> Callable[[], object]:
    layer = halfbyte.nn.Linear(halfbyte.quantize(matrix(4096, 4096, times), scale="max"))
    return partial(layer, torch.randn(rows, layer.in_features))


def avalanche(times: int) -> Callable[[], object]:
    return Avalanche4Bit([matrix(4096, 4096, 1) for _ in range(8 * times)]).step


def muon(times: int) -> Callable[[], object]:
    return Muon([{"params": [matrix(1536, 512, times)], "use_muon": True}]).step


def scale(setup: Setup) -> Rows:
    yield ["Work", "Usual size", "Milliseconds", "At ten times the size", "Factor"]

    def row(work: str, size: str, times: dict[str, float]) -> list[str]:
        small, large = times.values()
        return [work, size, f"{small * 1e3:.1f}", f"{large * 1e3:.1f}", f"{large / small:.1f}"]

    builders: list[tuple[str, str, Callable[[int], Callable[[], object]]]] = [
        ("Encoding", "4096 × 4096", encode),
        ("A layer, 1 row", "4096 × 4096", partial(multiply, 1)),
        ("A layer, 64 rows", "4096 × 4096", partial(multiply, 64)),
        ("Avalanche4Bit's step", "134M parameters", avalanche),
        ("Muon's step", "1536 × 512", muon),
    ]
    for work, size, build in builders:
        yield row(work, size, median_seconds({str(n): build(n) for n in SIDES}, 2 * setup.rounds))

    def prefill(tokens: int) -> float:
        return tokens / prefill_rate(setup, SMALL, tokens)

    def decode(tokens: int) -> float:
        return 1 / decode_rate(setup, SMALL, "--depth", tokens)

    for work, measure in [("135M prefill", prefill), ("135M decode, one token", decode)]:
        measures = {str(n): partial(measure, n * PROMPT_TOKENS) for n in SIDES}
        yield row(work, f"{PROMPT_TOKENS} tokens of prompt", medians(measures, setup.rounds))
