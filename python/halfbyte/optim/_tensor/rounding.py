"""Stochastic rounding with the core's random numbers, and momentum in the core's codes."""

import functools

import torch
from torch import Tensor

from halfbyte.optim._state import State

MOMENTUM, WEIGHTS = 0, 1
NEGLIGIBLE = 1e-30
RESIDUAL_UNITS = 32767


def _signed(value: int) -> int:
    return (value + (1 << 63)) % (1 << 64) - (1 << 63)


def branch(source: Tensor | int, key: Tensor | int) -> Tensor:
    """Output `key` of a SplitMix64 generator. At least one argument is a tensor."""
    step = (key + 1) * _signed(0x9E3779B97F4A7C15)
    x = source + (_signed(step) if isinstance(step, int) else step)
    assert isinstance(x, Tensor)
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        x = (x ^ (x >> shift & (1 << 64 - shift) - 1)) * _signed(factor)
    return x


@functools.lru_cache(maxsize=1 << 16)
def origin(seed: int, parameter: int) -> int:
    """Where all of a parameter's random numbers come from."""
    return int(branch(branch(torch.tensor(0, device="cpu"), seed), parameter))


def noise(source: Tensor, values: range, span: int) -> Tensor:
    """Sixteen random bits for each value. They count up by a random stride within each span."""
    first = values.start // span * span
    draws = branch(source, torch.arange(first, values.stop, span, device=source.device))[:, None]
    places = torch.arange(span, dtype=torch.int32, device=source.device)
    numbers = (draws & 0xFFFF).int() + (draws >> 32 & 0xFFFF).int() * places
    return numbers.flatten()[values.start - first : values.stop - first] & 0xFFFF


def narrow(values: Tensor, dtype: torch.dtype, numbers: Tensor) -> Tensor:
    """Rounds to 16 bits, upward with the probability that keeps the expected value."""
    if dtype is torch.bfloat16:
        return (values.view(torch.int32) + numbers >> 16).short().view(dtype)
    limits = torch.finfo(dtype)
    magnitudes = values.abs().clamp(max=limits.max)
    # Subnormals are spaced as the lowest normals are, so they are rounded among those.
    lift = (magnitudes < limits.tiny).float() * limits.tiny
    bits = (magnitudes + lift).view(torch.int32) + (numbers >> 3) & -1 << 13
    return (bits.view(torch.float32) - lift).copysign(values).to(dtype)


def flush(values: Tensor) -> Tensor:
    return values.where(values.abs() > NEGLIGIBLE, 0.0)


def put(target: Tensor, values: Tensor, is_due: Tensor) -> None:
    """Writes only if the flag is set, which the host need not know."""
    target.copy_(values.to(target.dtype).where(is_due, target))


class Momentum:
    """A state's momentum, of which it holds the whole blocks from value `first` on."""

    def __init__(self, state: State, block: int, first: int, bits: int = 4) -> None:
        self.block, self.first, self.bits = block, first, bits
        self.codes = state["codes"]
        self.residual = state.get("residual")
        self.scales = state["scales" if "scales" in state else "relative_scales"]

    def read(self, values: range) -> Tensor:
        codes, scales, residual, lead = self._blocks(values)
        if self.bits == 8:
            levels = codes.view(torch.int8).float()
        else:
            levels = torch.stack([codes & 15, codes >> 4], -1).flatten().float() - 8
        if residual is not None:
            levels += residual.float() / RESIDUAL_UNITS
        return (levels.view(-1, self.block) * scales[:, None]).flatten()[lead : lead + len(values)]

    def write(self, values: range, new: Tensor, numbers: Tensor | None, is_due: Tensor) -> None:
        """Stores whole blocks. Without random `numbers` they are rounded to the nearest code."""
        codes, scales, residual, _ = self._blocks(values)
        blocks = new.view(-1, self.block)
        top = (1 << self.bits - 1) - 1
        largest = blocks.abs().amax(1)
        matters = largest > NEGLIGIBLE
        exact = (blocks * torch.where(matters, top / largest, 0.0)[:, None]).flatten()
        if numbers is None:
            levels = exact.round().int()
        else:
            levels = ((exact * 65536 + (8 * 65536 + 0.5)).int() + numbers >> 16) - 8
        if self.bits == 8:
            put(codes.view(torch.int8), levels, is_due)
        else:
            put(codes, levels[::2] + 8 | levels[1::2] + 8 << 4, is_due)
            largest = largest.where(matters, 1e-12)
        put(scales, largest / top, is_due)
        if residual is not None:
            put(residual, ((exact - levels) * RESIDUAL_UNITS).round(), is_due)

    def _blocks(self, values: range) -> tuple[Tensor, Tensor, Tensor | None, int]:
        """The buffers' parts that hold `values`, and the values that come before them there."""
        first, lead = divmod(values.start - self.first, self.block)
        end = -(-(values.stop - self.first) // self.block)
        size = self.block * self.bits // 8
        rest = self.residual
        residual = None if rest is None else rest[first * self.block : end * self.block]
        return self.codes[first * size : end * size], self.scales[first:end], residual, lead
