"""Appends tokens to a cache's keys or values, and seals the pages that are due, in one launch.

It writes only new tensors, as `kv._tensor_pages` does, whose layout and rounding it follows.
"""

import functools
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte._triton.launching import Launcher, aligned, count_tiles, kernel
from halfbyte._triton.primitives import dot
from halfbyte.kv import _tensor_codec, _tensor_view
from halfbyte.kv._tensor_view import TensorView, Track

PAGE = tl.constexpr(_tensor_codec.PAGE_TOKENS)
SINKS = tl.constexpr(_tensor_view.SINK_TOKENS)
# The channels that are worked on at once. Head sizes divide by it.
LANES = tl.constexpr(_tensor_codec.LANES)
COPIED = tl.constexpr(512)


@triton.jit
def _load(source, slot, channel, wanted, SIZE: tl.constexpr):
    """Tokens in half precision. The slots count the old tokens first, and then the new."""
    old, new, old_count, token_stride = source
    is_old = slot < old_count
    kept = tl.load(old + slot * SIZE + channel, wanted & is_old, 0.0)
    given = tl.load(new + (slot - old_count) * token_stride + channel, wanted & ~is_old, 0.0)
    return tl.where(is_old, kept, given.to(tl.float32).to(tl.float16))


@triton.jit
def _pack(values, highs, lows, BITS: tl.constexpr):
    """Words of consecutive rows."""
    TOP: tl.constexpr = (1 << BITS) - 1
    PER_WORD: tl.constexpr = 32 // BITS
    steps = (highs - lows) * (1 / TOP)
    levels = (values - lows) * tl.where(steps > 0, tl.div_rn(1.0, steps), 0.0)
    codes = (tl.clamp(levels, 0.0, TOP) + 0.5).to(tl.int32)
    fields = tl.reshape(codes, (values.shape[0] // PER_WORD, PER_WORD, values.shape[1]))
    return tl.sum(fields << BITS * tl.arange(0, PER_WORD)[None, :, None], 1)


@triton.jit
def _seal_keys(source, slot, is_real, words, bounds, SIZE: tl.constexpr, BITS: tl.constexpr):
    word = tl.arange(0, LANES * BITS // 32)[:, None] * PAGE + tl.arange(0, PAGE)[None, :]
    for first in range(0, SIZE, LANES):
        channel = first + tl.arange(0, LANES)
        keys = _load(source, slot[None, :], channel[:, None], is_real[None, :], SIZE).to(tl.float32)
        highs, lows = tl.max(keys, 1), tl.min(keys, 1)
        tl.store(bounds + channel, highs.to(tl.float16))
        tl.store(bounds + SIZE + channel, lows.to(tl.float16))
        packed = _pack(keys, highs[:, None], lows[:, None], BITS)
        tl.store(words + first * BITS // 32 * PAGE + word, packed)


@triton.jit
def _values(source, slot, is_real, rotation, first, is_rotated, SIZE: tl.constexpr):
    """Sixteen channels of a page's values in f32, as they are or rotated."""
    lane = tl.arange(0, LANES)
    if is_rotated:
        values = tl.zeros((PAGE, LANES), tl.float32)
        for inner in tl.range(0, SIZE, LANES, num_stages=1):
            part = _load(source, slot[:, None], inner + lane[None, :], is_real[:, None], SIZE)
            block = tl.load(rotation + (inner + lane[:, None]) * SIZE + first + lane[None, :])
            values = dot(part.to(tl.float32), block, values)
    else:
        values = _load(source, slot[:, None], first + lane[None, :], is_real[:, None], SIZE)
        values = values.to(tl.float32)
    return values


@triton.jit
def _ranges(source, slot, is_real, rotation, is_rotated, SIZE: tl.constexpr):
    """Each token's highest and lowest value as they are stored, and the noise that they imply."""
    highs = tl.full((PAGE,), -float("inf"), tl.float32)
    lows = -highs
    for first in range(0, SIZE, LANES):
        values = _values(source, slot, is_real, rotation, first, is_rotated, SIZE)
        highs = tl.maximum(highs, tl.max(values, 1))
        lows = tl.minimum(lows, tl.min(values, 1))
    highs = highs.to(tl.float16).to(tl.float32)
    lows = lows.to(tl.float16).to(tl.float32)
    return highs, lows, tl.sum((highs - lows) * (highs - lows))


@triton.jit
def _seal_values(
    source, slot, is_real, rotation, words, bounds, SIZE: tl.constexpr, BITS: tl.constexpr
):
    highs, lows, noise = _ranges(source, slot, is_real, rotation, False, SIZE)
    other_highs, other_lows, other_noise = _ranges(source, slot, is_real, rotation, True, SIZE)
    is_rotated = other_noise < noise
    highs = tl.where(is_rotated, other_highs, highs)
    lows = tl.where(is_rotated, other_lows, lows)
    tl.store(bounds + tl.arange(0, PAGE), highs.to(tl.float16))
    tl.store(bounds + PAGE + tl.arange(0, PAGE), lows.to(tl.float16))
    tl.store(bounds + 2 * PAGE, tl.where(is_rotated, 1.0, 0.0).to(tl.float16))
    word = tl.arange(0, PAGE * BITS // 32)[:, None] * SIZE + tl.arange(0, LANES)[None, :]
    for first in range(0, SIZE, LANES):
        values = _values(source, slot, is_real, rotation, first, is_rotated, SIZE)
        tl.store(words + first + word, _pack(values, highs[:, None], lows[:, None], BITS))


@triton.jit
def _copy(source, target, COUNT: tl.constexpr):
    for start in range(0, COUNT, COPIED):
        index = start + tl.arange(0, COPIED)
        tl.store(target + index, tl.load(source + index, index < COUNT), index < COUNT)


@kernel("new", "paddings")
def append_tokens(
    new, old, old_words, old_bounds, old_sinks, paddings, rotation,
    grown, trimmed, words, bounds, sinks,
    batch_stride: tl.int64, head_stride: tl.int64, token_stride: tl.int64, heads: tl.int32,
    old_count: tl.int32, count: tl.int32, position: tl.int32, kept: tl.int32,
    old_pages: tl.int32, due_pages: tl.int32, dropped_pages: tl.int32, writes_sinks: tl.int32,
    programs: tl.int32,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, BITS: tl.constexpr, IS_KEYS: tl.constexpr,
):  # fmt: skip
    """Each of a head's `programs` takes a page's worth of the unsealed tokens, or one old page.

    `grown` gets all `count` unsealed tokens, whose first is at `position`, and `trimmed` the last
    `kept` of them.
    """
    # A grid's second axis would end at four million tokens.
    head = (tl.program_id(0) // programs).to(tl.int64)
    piece = tl.program_id(0) % programs
    padding = tl.load(paddings + head // heads)
    new += head // heads * batch_stride + head % heads * head_stride
    source = old + head * old_count * SIZE, new, old_count, token_stride.to(tl.int64)
    channel = tl.arange(0, WIDTH)[None, :]
    pieces = tl.cdiv(count, PAGE)

    for first in range(piece * PAGE, tl.minimum((piece + 1) * PAGE, count), SINKS):
        slot = (first + tl.arange(0, SINKS)[:, None]).to(tl.int64)
        inside = (slot < count) & (channel < SIZE)
        tokens = _load(source, slot, channel, inside, SIZE)
        tl.store(grown + (head * count + slot) * SIZE + channel, tokens, inside)
        later = slot - (count - kept)
        tl.store(trimmed + (head * kept + later) * SIZE + channel, tokens, inside & (later >= 0))

    if (piece == 0) & (writes_sinks != 0):
        sink = tl.arange(0, SINKS)[:, None]
        place = (head * SINKS + sink) * SIZE + channel
        slot = padding + sink - position
        is_new = (slot >= old_count) & (slot < count) & (channel < SIZE)
        before = tl.load(old_sinks + place, channel < SIZE)
        tokens = tl.where(is_new, _load(source, slot, channel, is_new, SIZE), before)
        tl.store(sinks + place, tokens, channel < SIZE)

    if BITS < 16:
        WORDS: tl.constexpr = PAGE * SIZE * BITS // 32
        BOUNDS: tl.constexpr = 2 * SIZE if IS_KEYS else 2 * PAGE + 1
        first_page = head * (old_pages + due_pages - dropped_pages)
        if piece >= pieces:
            page = first_page + piece - pieces
            old_page = head * old_pages + dropped_pages + piece - pieces
            _copy(old_words + old_page * WORDS, words + page * WORDS, WORDS)
            _copy(old_bounds + old_page * BOUNDS, bounds + page * BOUNDS, BOUNDS)
        elif (piece < due_pages) & (old_pages + piece >= dropped_pages):
            page = first_page + old_pages + piece - dropped_pages
            # Sinks and padding are never read from a page, so the next token stands in for them.
            slots = tl.maximum(piece * PAGE + tl.arange(0, PAGE), padding + SINKS - position)
            is_real = slots < (piece + 1) * PAGE
            words += page * WORDS
            bounds += page * BOUNDS
            if IS_KEYS:
                _seal_keys(source, slots, is_real, words, bounds, SIZE, BITS)
            else:
                _seal_values(source, slots, is_real, rotation, words, bounds, SIZE, BITS)


def packed_pages(track: Track) -> tuple[Tensor, Tensor]:
    """The words and the bounds. A track without pages has placeholders of another type."""
    words = track.words if track.sealed else track.exact.new_empty(0, dtype=torch.int32)
    return aligned(words), aligned(track.bounds)


def append(
    view: TensorView, track: Track, new: Tensor, due: int, first: int, writes_sinks: bool
) -> tuple[Track, Track]:
    """The track with the new tokens. Then the same, sealed up to `due` and freed up to `first`."""
    batch, heads, old_count, size = track.exact.shape
    count = old_count + new.shape[2]
    position = view.first + track.sealed
    old_pages = track.words.shape[2]
    dropped_pages = (first - view.first) // PAGE.value
    codec = track.codec
    due_pages = 0 if codec is None else max(0, due - position) // PAGE.value
    sinks = torch.empty_like(track.sinks) if writes_sinks else track.sinks
    exact = track.exact.new_empty((batch, heads, count, size))
    grown = Track(codec, track.words, track.bounds, exact, sinks)
    settled, kept, copies = grown, 0, 0
    if due_pages or dropped_pages:
        kept = count - PAGE.value * (dropped_pages if codec is None else due_pages)
        settled = replace(grown, exact=track.exact.new_empty(batch, heads, kept, size))
    old_words, old_bounds = words, bounds = packed_pages(track)
    if codec is not None and settled is not grown:
        pages = batch, heads, old_pages + due_pages - dropped_pages
        rows, columns = (size, PAGE.value) if codec.is_keys else (PAGE.value, size)
        words = words.new_empty(*pages, rows * codec.bits // 32, columns)
        bounds = bounds.new_empty(*pages, 2 * rows + codec.rotates)
        settled = replace(settled, words=words, bounds=bounds)
        copies = max(0, old_pages - dropped_pages)
    new = new if new.stride(3) == 1 else new.contiguous()
    programs = count_tiles(count, PAGE.value) + copies
    is_keys = codec is not None and codec.is_keys
    _launcher(new.device, new.dtype, size, track.bits, is_keys)(
        (batch * heads * programs,),
        *(new, aligned(track.exact), old_words, old_bounds, track.sinks, view.padding),
        _tensor_codec.rotation(size, new.device),
        *(grown.exact, settled.exact, words, bounds, sinks),
        *(*new.stride()[:3], heads),
        *(old_count, count, position, kept),
        *(old_pages, due_pages, dropped_pages, int(writes_sinks), programs),
    )
    return grown, settled


@functools.cache
def _launcher(
    device: torch.device, _: torch.dtype, size: int, bits: int, is_keys: bool
) -> Launcher:
    width = 1 << (size - 1).bit_length()
    return Launcher(append_tokens, device, SIZE=size, WIDTH=width, BITS=bits, IS_KEYS=is_keys)
