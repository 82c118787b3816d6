"""A warp's products of eight queries with a run of 32 cached tokens, in half precision.

Thread `4 * line + quarter` has query `line`. Of the scores it has the tokens from `8 * quarter` on,
and of each 32 channels of the sums, those from `8 * quarter` on. So the scores become weights
without moving. Codes enter as they are: their steps go into the queries and the weights.
"""

import numpy as np
import triton
import triton.language as tl

from halfbyte._triton.primitives import ptx
from halfbyte._triton.sealing import PAGE

RUN = tl.constexpr(32)
# The channels of a stripe, of which a thread has eight.
STRIPE = tl.constexpr(32)
HALF = tl.constexpr(tl.float16)


def _twice(number: float) -> tl.constexpr:
    return tl.constexpr(int(np.full(2, number, np.float16).view(np.int32)[0]))


ONE, ONE_HALF, MINUS_ONE_HALF, ONE_SIXTEENTH = map(_twice, [1, 1 / 2, -1 / 2, 1 / 16])
# From here on half precision counts in ones, so a code can be its low digits.
BASE = _twice(1024)
# These take the middle code to zero: in a low nibble, in a high one after scaling, and in a byte.
LOW_MIDDLE, HIGH_MIDDLE, BYTE_MIDDLE = map(_twice, [-1024 - 8, -64 - 8, -1024 - 128])


@triton.jit
def _load_codes(words, eighth, column, COLUMNS: tl.constexpr, BITS: tl.constexpr):
    """The codes of eight rows in four columns of a page."""
    loaded = ()
    for word in tl.static_range(BITS // 4):
        loaded += (ptx.stream_words(words + (eighth * (BITS // 4) + word) * COLUMNS + column),)
    return loaded


@triton.jit
def _decode(codes, COLUMN: tl.constexpr, zero):
    """A column's codes, counted from the middle one. Pair i has the rows i and i + 4."""
    base = zero + BASE
    pairs = ()
    if len(codes) == 1:
        for shift in tl.static_range(0, 16, 8):
            word = codes[0][COLUMN] >> shift
            low = ptx.multiply_add(word & 0x000F000F | base, ONE, LOW_MIDDLE, HALF)
            high = ptx.multiply_add(
                word & 0x00F000F0 | base, ONE_SIXTEENTH, zero + HIGH_MIDDLE, HALF
            )
            pairs += (low, high)
    else:
        for half in tl.static_range(2):
            word = ptx.permute_bytes(codes[0][COLUMN], codes[1][COLUMN], 0x5140 + 0x2222 * half)
            for pair in tl.static_range(2):
                counted = ptx.permute_bytes(word, base, 0x5150 + 0x0202 * pair)
                pairs += (ptx.multiply_add(counted, ONE, BYTE_MIDDLE, HALF),)
    return pairs


@triton.jit
def _zip(first, second):
    """Four pairs, each with a value of two pairs and the same of two others."""
    return (
        ptx.permute_bytes(first[0], second[0], 0x5410),
        ptx.permute_bytes(first[0], second[0], 0x7632),
        ptx.permute_bytes(first[1], second[1], 0x5410),
        ptx.permute_bytes(first[1], second[1], 0x7632),
    )


@triton.jit
def _load_pairs(pointers, mask):
    """Four values in half precision, or zeros."""
    both = tl.load(pointers.to(tl.pointer_type(tl.int64)), mask, 0)
    return both.to(tl.int32), (both >> 32).to(tl.int32)


@triton.jit
def _four(value):
    return value, value, value, value


@triton.jit
def load_key_codes(words, half, line, quarter, SIZE: tl.constexpr, BITS: tl.constexpr):
    stripes = ()
    for first in tl.static_range(0, SIZE, STRIPE):
        # Past the head's end the queries are zero.
        eighth = tl.minimum(first // 8 + quarter, SIZE // 8 - 1)
        stripes += (_load_codes(words, eighth, half * RUN + 4 * line, PAGE, BITS),)
    return stripes


@triton.jit
def load_value_codes(
    words, half, line, quarter, left, SIZE: tl.constexpr, STRIPES: tl.constexpr, BITS: tl.constexpr
):
    stripes = ()
    for stripe in tl.static_range(STRIPES):
        channel = tl.minimum(left + stripe * STRIPE + 4 * line, SIZE - 4)
        stripes += (_load_codes(words, half * (RUN // 8) + quarter, channel, SIZE, BITS),)
    return stripes


@triton.jit
def packed_scores(queries, codes, bounds, quarter, zero, SIZE: tl.constexpr, BITS: tl.constexpr):
    TOP: tl.constexpr = (1 << BITS) - 1
    unused = _four(quarter * 0)
    nothing = _four(tl.zeros(quarter.shape, tl.float32))
    sums = _four(nothing)
    at_highs = nothing
    at_lows = nothing
    for stripe in tl.static_range(len(queries)):
        channel = tl.minimum(stripe * STRIPE + 8 * quarter, SIZE - 8)
        highs = ptx.load_words(bounds + channel)
        lows = ptx.load_words(bounds + SIZE + channel)
        at_highs = ptx.multiply_fragments(queries[stripe], unused, highs, at_highs, HALF)
        at_lows = ptx.multiply_fragments(queries[stripe], unused, lows, at_lows, HALF)
        scaled = ()
        for i in tl.static_range(4):
            # A whole range may be more than half precision holds.
            radius = ptx.multiply_add(lows[i], MINUS_ONE_HALF, 0, HALF)
            radius = ptx.multiply_add(highs[i], ONE_HALF, radius, HALF)
            scaled += (ptx.multiply_add(queries[stripe][i], radius, 0, HALF),)
        scaled = _zip((scaled[0], scaled[1]), (scaled[2], scaled[3]))
        added = ()
        for i in tl.static_range(4):
            keys = _decode(codes[stripe], i, zero)
            added += (ptx.multiply_fragments(scaled, unused, keys, sums[i], HALF),)
        sums = added
    middle = at_lows[0] + (at_highs[0] - at_lows[0]) * ((TOP + 1) / 2 / TOP)
    scores = ()
    for token in tl.static_range(8):
        scores += (sums[token % 4][token // 4] * (2 / TOP) + middle,)
    return scores


@triton.jit
def exact_scores(queries, keys, count, line, quarter, SIZE: tl.constexpr):
    """Only the first `count` tokens are read."""
    unused = _four(quarter * 0)
    sums = ()
    for i in tl.static_range(4):
        token = 4 * line + i
        total = _four(tl.zeros(quarter.shape, tl.float32))
        for stripe in tl.static_range(len(queries)):
            channel = stripe * STRIPE + 8 * quarter
            first = keys + token * SIZE + channel
            inside = (token < count) & (channel < SIZE)
            pairs = _load_pairs(first, inside) + _load_pairs(first + 4, inside)
            total = ptx.multiply_fragments(queries[stripe], unused, pairs, total, HALF)
        sums += (total,)
    scores = ()
    for slot in tl.static_range(8):
        scores += (sums[slot % 4][slot // 4],)
    return scores


@triton.jit
def _faded(sums, fade):
    return sums[0] * fade, sums[1] * fade, sums[2] * fade, sums[3] * fade


@triton.jit
def add_packed_values(sums, middles, fade, weights, codes, bounds, first, zero, BITS: tl.constexpr):
    """Plain pages go to the product's upper rows, and rotated ones to the lower. `middles` are the
    sums of the middle code's values for each kind, and `first` is this thread's first slot."""
    is_rotated = tl.load(bounds + 2 * PAGE) != 0
    stepped = ()
    middle = tl.zeros_like(fade)
    for token in tl.static_range(8):
        low = tl.load(bounds + PAGE + first + token).to(tl.float32)
        step = (tl.load(bounds + first + token).to(tl.float32) - low) * (1 / ((1 << BITS) - 1))
        stepped += (weights[token] * step,)
        middle += weights[token] * (low + step * (1 << BITS - 1))
    plain = ()
    rotated = ()
    for i in tl.static_range(4):
        pair = ptx.pair_of(stepped[i], stepped[i + 4], HALF)
        plain += (tl.where(is_rotated, 0, pair),)
        rotated += (tl.where(is_rotated, pair, 0),)
    added = ()
    for tile in tl.static_range(len(sums)):
        values = _decode(codes[tile // 4], tile % 4, zero)
        added += (ptx.multiply_fragments(plain, rotated, values, _faded(sums[tile], fade), HALF),)
    plain_middle = middles[0] * fade + tl.where(is_rotated, 0.0, middle)
    return added, (plain_middle, middles[1] * fade + tl.where(is_rotated, middle, 0.0))


@triton.jit
def add_exact_values(sums, fade, weights, seen, values, line, quarter, left, SIZE: tl.constexpr):
    plain = ()
    added = ()
    for i in tl.static_range(4):
        plain += (ptx.pair_of(weights[i], weights[i + 4], HALF),)
    for stripe in tl.static_range(len(sums) // 4):
        channel = left + stripe * STRIPE + 4 * line
        rows = ()
        first = values + 8 * quarter * SIZE + channel
        inside = channel < SIZE
        for i in tl.static_range(4):
            early = _load_pairs(first + i * SIZE, seen[i] & inside)
            rows += (_zip(early, _load_pairs(first + (i + 4) * SIZE, seen[i + 4] & inside)),)
        for i in tl.static_range(4):
            column = (rows[0][i], rows[1][i], rows[2][i], rows[3][i])
            old = sums[4 * stripe + i]
            added += (
                ptx.multiply_fragments(plain, _four(line * 0), column, _faded(old, fade), HALF),
            )
    return added
