"""One layer's cache in plain tensors, on any device. It does what `NativePages` does."""

import copy
from dataclasses import replace

import torch
from torch import Tensor

from halfbyte.kv._native_pages import NativePages
from halfbyte.kv._options import LayerOptions
from halfbyte.kv._tensor_codec import LANES, PAGE_TOKENS, Codec
from halfbyte.kv._tensor_view import CHUNK_TOKENS, SINK_TOKENS, TensorView, Track

RECENT_TOKENS, ROLLBACK_TOKENS = 32, 128


class TensorPages:
    VIEW = TensorView

    def __init__(self, shape: tuple[int, int, int], options: LayerOptions, device: torch.device):
        options.native().estimate(shape, 0)
        self.options = options
        self.device = device
        self._padding = [0] * shape[0]
        self._expects_crops = False
        self._reset(shape)

    def _reset(self, shape: tuple[int, int, int]) -> None:
        (batch, heads, size), options = shape, self.options
        sides = batch, heads, SINK_TOKENS, -(-size // LANES) * LANES
        sinks = torch.zeros(sides, dtype=torch.half, device=self.device)
        empty = sinks[:, :, :0]
        keys, values = (
            Track(
                Codec(is_keys, scheme, size, self.device) if scheme[0] < 16 else None,
                words=empty,
                bounds=empty,
                exact=empty,
                sinks=sinks,
            )
            for is_keys, scheme in [(True, options.keys), (False, options.values)]
        )
        self._view = self.VIEW(keys, values, 0, 0, sinks, size, options.window)
        self._may_widen = options.widen_keys and keys.codec is not None and keys.codec.is_default
        self._view = replace(self._view, padding=sinks.new_zeros(batch, dtype=torch.long))
        self._padding = [0] * batch

    def copy(self) -> "TensorPages":
        return copy.copy(self)

    def shape(self) -> tuple[int, int, int]:
        batch, heads, *_ = self._view.keys.exact.shape
        return batch, heads, self._view.head_size

    def length(self) -> int:
        return self._view.length

    def view(self) -> TensorView:
        return self._view

    def padding(self) -> list[int]:
        return self._padding

    def set_padding(self, padding: list[int]) -> None:
        if padding != self._padding:
            self._padding = padding
            self._view = replace(self._view, padding=torch.tensor(padding, device=self.device))

    def expect_crops(self, on: bool) -> None:
        self._expects_crops = on
        self._settle(on)

    def key_bits(self) -> int:
        return self._view.keys.bits

    def memory(self) -> tuple[int, int]:
        view, (batch, heads, size) = self._view, self.shape()
        held = sum(part.nbytes for track in (view.keys, view.values) for part in track.tensors())
        return held, 4 * batch * heads * size * min(view.length, view.window or view.length)

    def append(self, keys: Tensor, values: Tensor) -> TensorView:
        """Returns the view in which the new tokens' queries attend."""
        self._write(self.length(), keys, values)
        view = self._view
        self._settle(self._expects_crops)
        return view

    def overwrite(self, start: int, keys: Tensor, values: Tensor) -> None:
        before = self._view
        lowest = max(before.first, *(min(padding, before.length) for padding in self._padding))
        if not lowest <= start <= before.length:
            raise ValueError(
                f"cannot write at position {start}; start from {lowest} to {before.length}"
            )
        self._write(start, keys, values)
        self._settle(self._expects_crops)
        # Pages after the new tokens keep their codes.
        first = -(-(start + keys.shape[2] - self._view.first) // PAGE_TOKENS)
        lag = (self._view.first - before.first) // PAGE_TOKENS
        for old, new in [(before.keys, self._view.keys), (before.values, self._view.values)]:
            end = min(old.words.shape[2] - lag, new.words.shape[2])
            if 0 <= first < end:
                new.words[:, :, first:end] = old.words[:, :, first + lag : end + lag]
                new.bounds[:, :, first:end] = old.bounds[:, :, first + lag : end + lag]

    def crop(self, length: int) -> None:
        view = self._view
        length = min(length, self.length())
        if length == 0:
            return self._reset(self.shape())
        if max(0, length + 1 - (view.window or length + 1)) < view.first:
            raise ValueError(
                f"cannot crop to {length} tokens, since the window has freed those before "
                f"{view.first}; reset the cache and fill it again"
            )
        keys, values = (self._reopened(track, length, length) for track in (view.keys, view.values))
        self._view = replace(view, keys=keys, values=values, length=length)
        self._settle(False)

    def reorder(self, sources: list[int]) -> None:
        if not sources:
            raise ValueError("the cache's batch is 0, but must be at least 1")
        view = self._view
        order = torch.tensor(sources, device=self.device)
        keys, values = (
            Track(track.codec, *(part[order] for part in track.tensors()))
            for track in (view.keys, view.values)
        )
        self._padding = [self._padding[source] for source in sources]
        self._view = replace(view, keys=keys, values=values, padding=view.padding[order])

    def _reopened(self, track: Track, start: int, end: int) -> Track:
        """The tokens before `end`, with those from the page of `start` on in half precision."""
        pages = min((start - self._view.first) // PAGE_TOKENS, track.words.shape[2])
        if pages == track.words.shape[2]:
            return replace(track, exact=track.exact[:, :, : end - self._view.first - track.sealed])
        exact = self._view.tokens(track, self._view.first + pages * PAGE_TOKENS, end).half()
        words, bounds = track.words[:, :, :pages].clone(), track.bounds[:, :, :pages].clone()
        return replace(track, words=words, bounds=bounds, exact=exact)

    def _write(self, start: int, keys: Tensor, values: Tensor) -> None:
        view = self._view
        end = start + keys.shape[2]
        self._check_capacity(end)
        tracks = []
        for track, given in [(view.keys, keys), (view.values, values)]:
            track = self._reopened(track, start, view.length)
            padding = -view.head_size % LANES
            new = torch.nn.functional.pad(given.detach().half(), (0, padding))
            slot = start - view.first - track.sealed
            sinks = track.sinks
            if self._has_sinks(start, end):
                places = (
                    view.padding[:, None] + torch.arange(SINK_TOKENS, device=self.device) - start
                )[:, None, :, None]
                taken = new.gather(2, places.clamp(0, end - start - 1).expand_as(sinks))
                sinks = taken.where((places >= 0) & (places < end - start), sinks)
            exact = torch.cat(
                [track.exact[:, :, :slot], new, track.exact[:, :, slot + end - start :]], 2
            )
            tracks.append(replace(track, exact=exact, sinks=sinks))
        self._view = replace(view, keys=tracks[0], values=tracks[1], length=max(view.length, end))

    def _check_capacity(self, length: int) -> None:
        capacity = self.options.capacity
        if capacity is not None and length > capacity:
            raise ValueError(
                f"{length} tokens exceed the cache's capacity of {capacity}; raise it or crop first"
            )

    def _has_sinks(self, start: int, end: int) -> bool:
        """Whether some sequence may have sinks among these positions."""
        return start < min(end, max(self._padding) + SINK_TOKENS)

    @staticmethod
    def _due(length: int, expects_crops: bool) -> int:
        """The position up to which pages are sealed."""
        unsealed = RECENT_TOKENS + ROLLBACK_TOKENS * expects_crops
        return max(0, length - unsealed) // PAGE_TOKENS * PAGE_TOKENS

    def _first_kept(self, length: int, expects_crops: bool) -> int:
        """The position up to which pages have left the window."""
        first, window = self._view.first, self.options.window
        if window is None or expects_crops:
            return first
        return max(first, (length - RECENT_TOKENS + 1 - window) // PAGE_TOKENS * PAGE_TOKENS)

    def _judges_keys(self, length: int, expects_crops: bool) -> bool:
        return self._may_widen and self._due(length, expects_crops) > min(self._padding)

    def _settle(self, expects_crops: bool) -> None:
        """Seals the pages that are due, and frees those that have left the window."""
        length = self.length()
        due = self._due(length, expects_crops)
        if self._judges_keys(length, expects_crops):
            self._choose_key_bits()
        view = self._view
        first = self._first_kept(length, expects_crops)
        keys, values = (
            _without(self._sealed(track, due), first - view.first)
            for track in (view.keys, view.values)
        )
        self._view = replace(view, keys=keys, values=values, first=first)

    def _sealed(self, track: Track, due: int) -> Track:
        view = self._view
        start = view.first + track.sealed
        if track.codec is None or due <= start:
            return track
        parts = [(track.words, track.bounds)] if track.sealed else []
        for low in range(start, due, CHUNK_TOKENS):
            high = min(due, low + CHUNK_TOKENS)
            # Sinks and padding are never read from a page, so the next token stands in for them.
            places = torch.arange(low, high, device=self.device)
            sources = places.maximum(view.padding[:, None] + SINK_TOKENS)
            is_real = (sources // PAGE_TOKENS == places // PAGE_TOKENS)[:, None, :, None]
            chunk = track.exact[:, :, low - start : high - start]
            order = (sources - low).clamp(max=high - low - 1)[:, None, :, None].expand_as(chunk)
            tokens = chunk.gather(2, order).float().where(is_real, 0.0)
            parts.append(track.codec.seal(torch.unflatten(tokens, 2, (-1, PAGE_TOKENS))))
        words, bounds = (torch.cat(pieces, 2) for pieces in zip(*parts, strict=True))
        return replace(
            track, words=words, bounds=bounds, exact=track.exact[:, :, due - start :].clone()
        )

    def _choose_key_bits(self) -> None:
        """The core judges the first real page. This is a layer's only wait for the device."""
        view, self._may_widen = self._view, False
        start = max(view.first, min(self._padding) // PAGE_TOKENS * PAGE_TOKENS)
        sample = view.tokens(view.keys, start, start + PAGE_TOKENS + RECENT_TOKENS)[
            ..., : view.head_size
        ].cpu()
        judge = NativePages(self.shape(), replace(self.options, window=None, capacity=None))
        judge.set_padding([max(0, padding - start) for padding in self._padding])
        judge.append(sample.nan_to_num(), torch.zeros_like(sample))
        if (bits := judge.key_bits()) != self.key_bits():
            codec = Codec(True, (bits, *self.options.keys[1:]), view.head_size, self.device)
            keys = replace(
                self._reopened(view.keys, view.first, view.length),
                codec=codec if bits < 16 else None,
            )
            self._view = replace(view, keys=keys)


def _without(track: Track, tokens: int) -> Track:
    """Frees the first tokens, which are whole pages."""
    if tokens == 0:
        return track
    pages = min(tokens, track.sealed) // PAGE_TOKENS
    rest = max(0, tokens - track.sealed)
    words, bounds = track.words[:, :, pages:].clone(), track.bounds[:, :, pages:].clone()
    return replace(track, words=words, bounds=bounds, exact=track.exact[:, :, rest:].clone())
