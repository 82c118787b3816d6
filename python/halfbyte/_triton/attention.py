"""One token's attention on packed pages. A page is unpacked once for all heads that share it.

Each warp takes a span of tokens, and a second launch joins their results, as in Flash-Decoding (Dao
et al., https://crfm.stanford.edu/2023/10/12/flashdecoding.html).
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte._triton.launching import MAX_REGISTERS, Launcher, aligned, count_tiles, kernel
from halfbyte._triton.page_fragments import (
    HALF,
    RUN,
    STRIPE,
    add_exact_values,
    add_packed_values,
    exact_scores,
    load_key_codes,
    load_value_codes,
    packed_scores,
)
from halfbyte._triton.primitives import narrow, ptx
from halfbyte._triton.sealing import PAGE, SINKS, packed_pages
from halfbyte.kv import _tensor_codec
from halfbyte.kv._tensor_view import TensorView

# The query heads of a program, and the most channels of its sums.
QUERIES, CHANNELS = tl.constexpr(8), tl.constexpr(128)
# Enough to fill a large GPU.
WANTED_PROGRAMS = 1024
LEAST_RUNS = 2
JOINED_SPANS = tl.constexpr(64)
LOWEST_SCORE = tl.constexpr(-1e30)
# A span's result has the plain sums, those that are still rotated, its peak score and its total.
FIGURES = tl.constexpr(4)


@triton.jit
def _highest(values):
    """Among the four threads of a query."""
    values = tl.maximum(values, ptx.exchange(values, 1))
    return tl.maximum(values, ptx.exchange(values, 2))


@triton.jit
def _total(values):
    values += ptx.exchange(values, 1)
    return values + ptx.exchange(values, 2)


@triton.jit
def _load_queries(query, is_member, quarter, SIZE: tl.constexpr):
    """Four pairs for each stripe, and the power of two by which they were divided to fit."""
    values = ()
    largest = tl.full(quarter.shape, 1e-30, tl.float32)
    for first in tl.static_range(0, SIZE, STRIPE):
        channel = first + 8 * quarter
        for i in tl.static_range(8):
            value = tl.load(query + channel + i, is_member & (channel < SIZE), 0.0).to(tl.float32)
            largest = tl.maximum(largest, tl.abs(value))
            values += (value,)
    unit = (_highest(largest).to(tl.int32, bitcast=True) & 0xFF << 23).to(tl.float32, bitcast=True)
    # The largest becomes less than one.
    inverse = 0.5 / unit
    stripes = ()
    for start in tl.static_range(0, len(values), 8):
        pairs = ()
        for place in tl.static_range(start, start + 8, 2):
            pairs += (ptx.pair_of(values[place] * inverse, values[place + 1] * inverse, HALF),)
        stripes += (pairs,)
    return stripes, 2 * unit


@triton.jit
def _seen(mask, position, start, lowest, end):
    """For eight tokens. `mask` has the positions from `start` on, or is None."""
    flags = ()
    for token in tl.static_range(8):
        is_seen = (position + token >= tl.maximum(start, lowest)) & (position + token < end)
        if mask is not None:
            is_seen &= tl.load(mask + (position - start) + token, is_seen, 0) != 0
        flags += (is_seen,)
    return flags


@triton.jit
def _weigh(scores, scale, seen, peak, total, cap, CAPPED: tl.constexpr, GAIN: tl.constexpr):
    """A step of the online softmax: the weights, the factor on earlier sums, and the new peak and
    total. Each thread has a part of its query's total."""
    higher = peak
    scaled = ()
    for token in tl.static_range(8):
        score = scores[token] * scale
        if CAPPED:
            score = cap * (2 / (1 + tl.exp(-2 * score / cap)) - 1)
        scaled += (tl.where(seen[token], score, -float("inf")),)
        higher = tl.maximum(higher, scaled[token])
    higher = _highest(higher)
    fade = tl.exp(peak - higher)
    weights = ()
    total *= fade
    for token in tl.static_range(8):
        weights += (tl.exp(scaled[token] - higher) * GAIN,)
        total += weights[token]
    return weights, fade, higher, total


@kernel("paddings", "mask")
def attend_in_spans(
    query, key_words, key_bounds, keys, key_sinks, value_words, value_bounds, values, value_sinks,
    paddings, mask, results, scale, cap,
    mask_stride: tl.int64, heads: tl.int32, group: tl.int32, span_runs: tl.int32, pages: tl.int32,
    first: tl.int32, start: tl.int32, length: tl.int32,
    SIZE: tl.constexpr, KEY_BITS: tl.constexpr, VALUE_BITS: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    """A program is one warp. `page_fragments` says what each of its threads holds."""
    # A weight times a step is rounded to half precision. This is as far as it can be raised.
    GAIN: tl.constexpr = 64.0 if VALUE_BITS == 8 else 4.0
    SLICES: tl.constexpr = (CHANNELS - 1 + SIZE) // CHANNELS
    STRIPES: tl.constexpr = (STRIPE * SLICES - 1 + SIZE) // (STRIPE * SLICES)
    head = tl.program_id(0).to(tl.int64)
    span = tl.program_id(1)
    left = tl.program_id(2) % SLICES * (STRIPES * STRIPE)
    line = tl.arange(0, 32) // 4
    quarter = tl.arange(0, 32) % 4
    member = tl.program_id(2) // SLICES * QUERIES + line
    number = head * group + member
    queries, unit = _load_queries(query + number * SIZE, member < group, quarter, SIZE)
    # The assembler would load a constant again for each use, so it must not know this zero.
    zero = (number >> 48).to(tl.int32)

    padding = tl.load(paddings + head // heads).to(tl.int32)
    sealed = first + pages * PAGE
    if mask is not None:
        mask += head // heads * mask_stride
    # These point to where position 0 would be.
    first_key = first if KEY_BITS == 16 else sealed
    first_value = first if VALUE_BITS == 16 else sealed
    keys += (head * (length - first_key) - first_key) * SIZE
    values += (head * (length - first_value) - first_value) * SIZE

    total = tl.zeros(line.shape, tl.float32)
    peak = total + LOWEST_SCORE
    middles = (total, total)
    sums = ()
    for _ in tl.static_range(4 * STRIPES):
        sums += ((total, total, total, total),)
    low = (start - first) // RUN + span * span_runs
    high = tl.minimum(low + span_runs, tl.cdiv(length - first, RUN))
    sealed_runs = pages * (PAGE // RUN)

    for run in tl.range(low, tl.minimum(high, sealed_runs), num_stages=1):
        page = head * pages + (run >> 1)
        half = run & 1
        position = first + run * RUN
        if KEY_BITS < 16:
            key_page = key_words + page * (SIZE * PAGE * KEY_BITS // 32)
            key_codes = load_key_codes(key_page, half, line, quarter, SIZE, KEY_BITS)
        if VALUE_BITS < 16:
            value_page = value_words + page * (SIZE * PAGE * VALUE_BITS // 32)
            codes = load_value_codes(
                value_page, half, line, quarter, left, SIZE, STRIPES, VALUE_BITS
            )
        seen = _seen(mask, position + 8 * quarter, start, padding + SINKS, length)
        if KEY_BITS < 16:
            ranges = key_bounds + page * (2 * SIZE)
            scores = packed_scores(queries, key_codes, ranges, quarter, zero, SIZE, KEY_BITS)
        else:
            scores = exact_scores(
                queries, keys + position.to(tl.int64) * SIZE, RUN, line, quarter, SIZE
            )
        weights, fade, peak, total = _weigh(
            scores, unit * scale, seen, peak, total, cap, CAPPED, GAIN
        )
        if VALUE_BITS < 16:
            bounds = value_bounds + page * (2 * PAGE + 1)
            slot = half * RUN + 8 * quarter
            sums, middles = add_packed_values(
                sums, middles, fade, weights, codes, bounds, slot, zero, VALUE_BITS
            )
        else:
            tokens = values + position.to(tl.int64) * SIZE
            sums = add_exact_values(sums, fade, weights, seen, tokens, line, quarter, left, SIZE)

    # The tokens in half precision. The first span also has the sinks, as a run before its first.
    first_run = tl.maximum(low, sealed_runs)
    last_run = tl.maximum(high, first_run)
    for run in tl.range(first_run - (span == 0).to(tl.int32), last_run, num_stages=1):
        are_sinks = run < first_run
        token = tl.where(are_sinks, padding, first + run * RUN)
        end = tl.where(are_sinks, tl.minimum(sealed, padding + SINKS), length)
        counts = _seen(mask, token + 8 * quarter, start, padding, end)
        place = token.to(tl.int64) * SIZE
        sink = head * SINKS * SIZE
        run_keys = tl.where(are_sinks, key_sinks + sink, keys + place)
        run_values = tl.where(are_sinks, value_sinks + sink, values + place)
        products = exact_scores(queries, run_keys, end - token, line, quarter, SIZE)
        shares, fading, peak, total = _weigh(
            products, unit * scale, counts, peak, total, cap, CAPPED, GAIN
        )
        sums = add_exact_values(sums, fading, shares, counts, run_values, line, quarter, left, SIZE)
        middles = middles[0] * fading, middles[1] * fading

    results += (number * tl.num_programs(1) + span) * (2 * SIZE + FIGURES)
    for kind in tl.static_range(2):
        middle = _total(middles[kind])
        for stripe in tl.static_range(STRIPES):
            channel = left + stripe * STRIPE + 8 * quarter
            for i in tl.static_range(0, 8, 4):
                four = ()
                for tile in tl.static_range(4 * stripe, 4 * stripe + 4):
                    four += (sums[tile][2 * kind + i // 4] + middle,)
                inside = (member < group) & (channel < SIZE)
                ptx.store_floats(results + kind * SIZE + channel + i, four, inside)
    total = _total(total)
    peak -= tl.log(tl.full(line.shape, GAIN, tl.float32))
    is_first = (member < group) & (left + quarter == 0)
    ptx.store_floats(results + 2 * SIZE, (peak, total, total, total), is_first)


@kernel("sink_scores")
def join_spans(
    results, rotation, sink_scores, output, spans: tl.int32, query_heads: tl.int32,
    SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program for each stripe of a query. `sink_scores` may be None."""
    query = tl.program_id(0).to(tl.int64)
    results += query * spans * (2 * SIZE + FIGURES)
    channel = tl.program_id(1) * STRIPE + tl.arange(0, STRIPE)
    inner = tl.arange(0, WIDTH)
    inside = (inner < SIZE)[:, None] & (channel < SIZE)[None, :]
    block = tl.load(rotation + inner[:, None] * SIZE + channel[None, :], inside, 0.0)
    # Each row of these keeps its own peak until the end.
    peaks = tl.full((JOINED_SPANS, 1), LOWEST_SCORE, tl.float32)
    totals = tl.zeros((JOINED_SPANS, 1), tl.float32)
    plain = tl.zeros((JOINED_SPANS, STRIPE), tl.float32)
    rotated = tl.zeros((JOINED_SPANS, WIDTH), tl.float32)
    for first in range(0, spans, JOINED_SPANS):
        span = first + tl.arange(0, JOINED_SPANS)[:, None]
        row = results + span * (2 * SIZE + FIGURES)
        exists = span < spans
        found = tl.load(row + 2 * SIZE, exists, LOWEST_SCORE)
        higher = tl.maximum(peaks, found)
        fade = tl.exp(peaks - higher)
        share = tl.exp(found - higher)
        peaks = higher
        totals = totals * fade + tl.load(row + 2 * SIZE + 1, exists, 0.0) * share
        more = tl.load(row + channel[None, :], exists & (channel < SIZE)[None, :], 0.0)
        plain = plain * fade + more * share
        turned = tl.load(row + SIZE + inner[None, :], exists & (inner < SIZE)[None, :], 0.0)
        rotated = rotated * fade + turned * share
    peak = tl.max(peaks)
    shares = tl.exp(peaks - peak)
    total = tl.sum(totals * shares)
    result = tl.sum(plain * shares, 0) + tl.sum(tl.sum(rotated * shares, 0)[:, None] * block, 0)
    if sink_scores is not None:
        total += tl.exp(tl.load(sink_scores + query % query_heads).to(tl.float32) - peak)
    # A query that sees nothing gets zeros.
    result = narrow(result / tl.maximum(total, 1e-30), output.dtype.element_ty)
    tl.store(output + query * SIZE + channel, result, channel < SIZE)


def attend(
    view: TensorView,
    query: Tensor,
    mask: Tensor | None,
    start: int,
    scale: float,
    cap: float | None,
    sink_scores: Tensor | None,
) -> Tensor:
    """The positions from `start` on, of which `mask` has a row for each sequence."""
    batch, query_heads, _, size = query.shape
    keys, values, device = view.keys, view.values, query.device
    heads = keys.exact.shape[1]
    group = query_heads // heads
    parts = count_tiles(group, QUERIES.value) * count_tiles(size, CHANNELS.value)
    runs = count_tiles(view.length, RUN.value) - start // RUN.value
    span_runs = max(
        LEAST_RUNS, count_tiles(runs, max(1, WANTED_PROGRAMS // (batch * heads * parts)))
    )
    spans = count_tiles(runs, span_runs)
    floats = batch * query_heads * spans * (2 * size + FIGURES.value)
    results = query.new_empty(floats, dtype=torch.float32)
    output = query.new_empty(batch, 1, query_heads, size)
    if mask is not None and mask.stride(1) != 1:
        mask = mask.contiguous()
    types = query.dtype, mask is None, None if sink_scores is None else sink_scores.dtype
    in_spans, join = _launchers(device, size, keys.bits, values.bits, cap is not None, types)
    in_spans(
        (batch * heads, spans, parts),
        aligned(query),
        *(*packed_pages(keys), aligned(keys.exact), keys.sinks),
        *(*packed_pages(values), aligned(values.exact), values.sinks),
        *(view.padding, mask, results, float(scale), float(cap or 1)),
        *(0 if mask is None else mask.stride(0), heads, group, span_runs),
        max(keys.words.shape[2], values.words.shape[2]),
        *(view.first, start, view.length),
    )
    rotation = _tensor_codec.rotation(size, device)
    sink_scores = None if sink_scores is None else sink_scores.contiguous()
    grid = batch * query_heads, count_tiles(size, STRIPE.value)
    join(grid, results, rotation, sink_scores, output, spans, query_heads)
    return output


@functools.cache
def _launchers(
    device: torch.device, size: int, key_bits: int, value_bits: int, is_capped: bool, _types: object
) -> tuple[Launcher, Launcher]:
    bits = {"KEY_BITS": key_bits, "VALUE_BITS": value_bits}
    width = 1 << (size - 1).bit_length()
    spans = {"CAPPED": is_capped, "num_warps": 1, "maxnreg": MAX_REGISTERS}
    join = {"WIDTH": width, "num_warps": max(4, width // STRIPE.value), "maxnreg": MAX_REGISTERS}
    return (
        Launcher(attend_in_spans, device, SIZE=size, **bits, **spans),
        Launcher(join_spans, device, SIZE=size, **join),
    )
