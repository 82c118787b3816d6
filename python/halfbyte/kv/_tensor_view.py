"""A layer's tokens at one moment, in plain tensors: reading them, and attention on them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from halfbyte.kv._tensor_codec import PAGE_TOKENS, Codec

SINK_TOKENS = 16
# The tokens that are decoded at once.
CHUNK_TOKENS = 32 * PAGE_TOKENS


@dataclass(frozen=True)
class Track:
    """The keys or the values: sealed pages, then tokens in half precision. No tensor is ever
    written to, so copies share them. The first two dimensions are the batch and the heads."""

    codec: Codec | None
    words: Tensor
    bounds: Tensor
    exact: Tensor
    sinks: Tensor

    @property
    def sealed(self) -> int:
        return self.words.shape[2] * PAGE_TOKENS

    @property
    def bits(self) -> int:
        return 16 if self.codec is None else self.codec.bits

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.words, self.bounds, self.exact, self.sinks


@dataclass(frozen=True)
class TensorView:
    """The tracks hold the positions from `first` to `length`. `padding` is per sequence."""

    keys: Track
    values: Track
    first: int
    length: int
    padding: Tensor
    head_size: int
    window: int | None

    def positions(self) -> tuple[int, int]:
        return self.first, self.length

    def tokens(self, track: Track, start: int, end: int) -> Tensor:
        """[batch, head, token, padded channel] in f32. Padding reads as zeros."""
        low, high = start - self.first, end - self.first
        tokens = track.exact[:, :, max(0, low - track.sealed) : max(0, high - track.sealed)].float()
        places = torch.arange(start, end, device=tokens.device) - self.padding[:, None]
        places = places[:, None, :, None]
        if track.codec is not None and low < min(high, track.sealed):
            pages = slice(low // PAGE_TOKENS, -(-high // PAGE_TOKENS))
            decoded = track.codec.decode(track.words[:, :, pages], track.bounds[:, :, pages])
            wanted = decoded.flatten(2, 3)[:, :, low % PAGE_TOKENS :][:, :, : high - low]
            tokens = torch.cat([wanted, tokens], 2)
            sinks = track.sinks.gather(2, places.clamp(0, SINK_TOKENS - 1).expand_as(tokens))
            tokens = sinks.float().where(places < SINK_TOKENS, tokens)
        return tokens.where(places >= 0, 0.0)

    def read(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The latest tokens, as many as `shape` has."""
        start = self.length - shape[2]
        keys, values = (self.keys.exact.new_empty(shape, dtype=dtype) for _ in range(2))
        for low, high in self._chunks(start):
            for target, track in [(keys, self.keys), (values, self.values)]:
                tokens = self.tokens(track, low, high)
                target[:, :, low - start : high - start] = tokens[..., : self.head_size]
        return keys, values

    def attend(
        self,
        query: Tensor,
        seen: Tensor | None,
        scale: float,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """One token. `seen` is [batch, 1, latest tokens], the result [batch, 1, heads, size]."""
        batch, heads, _, size = query.shape
        start = self.first_seen(seen)
        queries = query.reshape(batch, self.keys.exact.shape[1], -1, size)
        mask = None if seen is None else seen[:, 0]
        sums, peaks, totals = self.attend_in_parts(queries, mask, start, scale, cap)
        peak = peaks.amax(0)
        shares = (peaks - peak).exp()
        total = (totals * shares).sum(0)
        if sinks is not None:
            total = total + (sinks.float().view(-1, queries.shape[2], 1) - peak).exp()
        # A query that sees nothing gets zeros.
        return ((sums * shares).sum(0) / total.clamp(min=1e-30)).view(batch, 1, heads, size)

    def first_seen(self, seen: Tensor | None) -> int:
        """The position at which attention starts."""
        if seen is not None:
            return self.length - seen.shape[2]
        return max(self.first, self.length - (self.window or self.length))

    def attend_in_parts(
        self, queries: Tensor, mask: Tensor | None, start: int, scale: float, cap: float | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted values, highest score and total weight of each part of the tokens."""
        parts = []
        for low, high in self._chunks(start):
            keys, values = (
                self.tokens(track, low, high)[..., : self.head_size]
                for track in (self.keys, self.values)
            )
            seen = torch.arange(low, high, device=keys.device) >= self.padding[:, None]
            if mask is not None:
                seen = seen & mask[:, low - start : high - start]
            seen = seen[:, None, None]
            scores = (queries.float() @ keys.mT).float() * scale
            scores = (scores if cap is None else cap * (scores / cap).tanh()).where(seen, -1e30)
            peak = scores.amax(-1, keepdim=True)
            weights = (scores - peak).exp() * seen
            parts.append(((weights @ values).float(), peak, weights.sum(-1, keepdim=True)))
        sums, peaks, totals = map(torch.stack, zip(*parts, strict=True))
        return sums, peaks, totals

    def _chunks(self, start: int) -> Iterator[tuple[int, int]]:
        for low in range(start // CHUNK_TOKENS * CHUNK_TOKENS, self.length, CHUNK_TOKENS):
            yield max(low, start), min(low + CHUNK_TOKENS, self.length)
