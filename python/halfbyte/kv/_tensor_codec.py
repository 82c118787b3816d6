"""Sealed pages in plain tensors, with the core's layout and rounding.

A head of a page is a matrix: keys are [channel, token] and values [token, channel]. A 32-bit word
holds consecutive rows of one column, and a value is `code × step + offset`.
"""

import functools
import math

import torch
from torch import Tensor

from halfbyte.kv._options import NativeScheme

PAGE_TOKENS, LANES = 64, 16


@functools.cache
def rotation(channels: int, device: torch.device) -> Tensor:
    """Hadamard within each 16 channels and Hartley across them. It is its own inverse."""
    count = channels // LANES
    turns = torch.arange(count, dtype=torch.float64, device="cpu")
    angles = turns.outer(turns) * (math.tau / count)
    matrix = turns.new_tensor([[1, 1], [1, -1]])
    hadamard = functools.reduce(torch.kron, [matrix] * 4)
    return torch.kron(angles.sin() + angles.cos(), hadamard / channels**0.5).float().to(device)


def turned(values: Tensor) -> Tensor:
    with torch.autocast("cpu" if values.is_meta else values.device.type, enabled=False):
        return values @ rotation(values.shape[-1], values.device)


class Codec:
    """Tokens are [batch, head, page, token, channel], with channels padded to a multiple of 16."""

    def __init__(self, is_keys: bool, scheme: NativeScheme, head_size: int, device: torch.device):
        self.bits, self.per, self.is_symmetric, scales, zero_points = scheme
        self.is_keys, self.head_size = is_keys, head_size
        self.channels = -(-head_size // LANES) * LANES
        self.top = (1 << self.bits) - 1 - self.is_symmetric
        self.rotates = not is_keys and self.per == "token" and not self.is_symmetric
        self.is_default = self.rotates or is_keys and scheme[1:4] == ("channel", False, None)
        self.fixed: tuple[Tensor, Tensor] | None = None
        if scales is not None:
            steps, zeros = (
                torch.tensor(
                    (given * self.channels)[: self.channels], dtype=torch.float32, device=device
                )
                for given in (scales, zero_points or [self.top / 2])
            )
            self.fixed = steps, -zeros * steps

    def seal(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The words, and each head's highs, lows and whether it is rotated."""
        bounds = self._bounds(tokens[..., : self.head_size])
        if self.rotates:
            other = turned(tokens)
            other_bounds = self._bounds(other)
            # Values with a common offset are narrower as they are.
            is_rotated = _noise(other_bounds) < _noise(bounds)
            tokens = other.where(is_rotated[..., None], tokens)
            bounds = torch.cat([other_bounds.where(is_rotated, bounds), is_rotated.half()], -1)
        steps, offsets = self._grid(bounds)
        levels = ((tokens - offsets) * torch.where(steps > 0, 1 / steps, 0.0)).clamp(0, self.top)
        codes = (levels + 0.5).int()
        fields = torch.unflatten(codes.mT if self.is_keys else codes, -2, (-1, 32 // self.bits))
        words = (fields << self._shifts(codes.device)).sum(-2, dtype=torch.int32)
        return words.contiguous(), bounds

    def decode(self, words: Tensor, bounds: Tensor) -> Tensor:
        codes = (words[..., None, :] >> self._shifts(words.device) & (1 << self.bits) - 1).flatten(
            -3, -2
        )
        steps, offsets = self._grid(bounds)
        tokens = (codes.mT if self.is_keys else codes).float() * steps + offsets
        return turned(tokens).where(bounds[..., -1:, None] != 0, tokens) if self.rotates else tokens

    def _shifts(self, device: torch.device) -> Tensor:
        return torch.arange(0, 32, self.bits, dtype=torch.int32, device=device)[:, None]

    def _bounds(self, tokens: Tensor) -> Tensor:
        if self.fixed is not None:
            return tokens[..., 0, :0].half()
        over = {"channel": [-2], "token": [-1], "tensor": [-2, -1]}[self.per]
        ends = [tokens.amax(over, keepdim=True), tokens.amin(over, keepdim=True)]
        padding = self.channels - tokens.shape[-1] if self.per == "channel" else 0
        ends = [ends[0].maximum(-ends[1])] if self.is_symmetric else ends
        return torch.cat(
            [torch.nn.functional.pad(end.flatten(-2), (0, padding)) for end in ends], -1
        ).half()

    def _grid(self, bounds: Tensor) -> tuple[Tensor, Tensor]:
        if self.fixed is not None:
            return self.fixed
        ends = bounds[..., : bounds.shape[-1] - self.rotates].float()
        ends = ends[..., None] if self.per == "token" else ends[..., None, :]
        highs, lows = (
            (ends, -ends) if self.is_symmetric else ends.chunk(2, -2 if self.per == "token" else -1)
        )
        return (highs - lows) * (1 / self.top), lows


def _noise(bounds: Tensor) -> Tensor:
    highs, lows = bounds.float().chunk(2, -1)
    return (highs - lows).square().sum(-1, keepdim=True)
