"""One token's attention on packed pages. A page is unpacked once for all heads that share it.

Programs take spans of pages, and a second launch joins their results, as in Flash-Decoding (Dao et
al., https://crfm.stanford.edu/2023/10/12/flashdecoding.html). Codes enter the products as they
are: their steps go into the queries and the weights.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte._triton.launching import MAX_REGISTERS, aligned, count_tiles, kernel, launch
from halfbyte._triton.primitives import dot, narrow, split_halves
from halfbyte._triton.sealing import LANES, PAGE, SINKS, packed_pages
from halfbyte.kv import _tensor_codec
from halfbyte.kv._tensor_view import TensorView

# The query heads of a program.
QUERIES = tl.constexpr(8)
# Enough to fill a large GPU several times.
WANTED_PROGRAMS = 1024
JOINED_SPANS = tl.constexpr(32)
LOWEST_SCORE = tl.constexpr(-1e30)


@triton.jit
def _pair(words, SHIFT: tl.constexpr, BITS: tl.constexpr):
    """Two neighbouring codes, as the digits of halves that are 1024 more."""
    if BITS == 4:
        return (words >> SHIFT & 0xFF) * 0x1001 & 0x000F000F | 0x64006400
    else:
        return words >> SHIFT & 0xFF | (words >> SHIFT & 0xFF00) << 8 | 0x64006400


@triton.jit
def _unpack(words, BITS: tl.constexpr):
    """Each row's codes in half precision, counted from the middle one."""
    if BITS == 4:
        even = tl.join(_pair(words, 0, BITS), _pair(words, 16, BITS))
        pairs = tl.join(even, tl.join(_pair(words, 8, BITS), _pair(words, 24, BITS)))
    else:
        pairs = tl.join(_pair(words, 0, BITS), _pair(words, 16, BITS))
    codes = split_halves(pairs, tl.float16) - (1024.0 + (1 << BITS - 1))
    return tl.reshape(codes, (words.shape[0], words.shape[1] * 32 // BITS))


@triton.jit
def _grid(highs, lows, BITS: tl.constexpr):
    """The steps, and the values of the middle code."""
    steps = (highs.to(tl.float32) - lows.to(tl.float32)) * (1 / ((1 << BITS) - 1))
    return steps[:, None], (lows.to(tl.float32) + steps * (1 << BITS - 1))[:, None]


@triton.jit
def _packed_scores(words, bounds, page, queries, SIZE: tl.constexpr, BITS: tl.constexpr):
    WIDTH: tl.constexpr = queries.shape[0]
    channel = tl.arange(0, WIDTH)
    bounds += page * 2 * SIZE + channel
    highs, lows = tl.load(bounds, channel < SIZE, 0.0), tl.load(bounds + SIZE, channel < SIZE, 0.0)
    steps, middles = _grid(highs, lows, BITS)
    word = tl.arange(0, WIDTH * BITS // 32)[None, :]
    words += page * (SIZE * PAGE * BITS // 32) + word * PAGE + tl.arange(0, PAGE)[:, None]
    codes = _unpack(tl.load(words, word < SIZE * BITS // 32, 0), BITS)
    scores = dot(codes, (queries * steps).to(tl.float16), tl.zeros((PAGE, QUERIES), tl.float32))
    return scores + tl.sum(queries * middles, 0)[None, :]


@triton.jit
def _exact_tokens(tokens, seen, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    channel = tl.arange(0, WIDTH)[None, :]
    place = tl.arange(0, seen.shape[0])[:, None] * SIZE + channel
    return tl.load(tokens + place, seen[:, None] & (channel < SIZE), 0.0)


@triton.jit
def _exact_scores(keys, seen, queries, SIZE: tl.constexpr):
    tokens = _exact_tokens(keys, seen, SIZE, queries.shape[0])
    return dot(tokens, queries.to(tl.float16), tl.zeros((seen.shape[0], QUERIES), tl.float32))


@triton.jit
def _exact_sums(values, seen, weights, sums, SIZE: tl.constexpr):
    tokens = _exact_tokens(values, seen, SIZE, sums.shape[0])
    return dot(tl.trans(tokens), weights.to(tl.float16), sums)


@triton.jit
def _weigh(scores, seen, peaks, cap, CAPPED: tl.constexpr):
    """A step of the online softmax: the weights, the new peaks, and the factors on earlier sums."""
    if CAPPED:
        scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
    scores = tl.where(seen[:, None], scores, LOWEST_SCORE)
    higher = tl.maximum(peaks, tl.max(scores, 0)[None, :])
    return tl.where(seen[:, None], tl.exp(scores - higher), 0.0), higher, tl.exp(peaks - higher)


@triton.jit
def _seen(mask, position, start, lowest, end):
    """`mask` has the positions from `start` on, or is None."""
    seen = (position >= tl.maximum(start, lowest)) & (position < end)
    if mask is not None:
        seen &= tl.load(mask + position - start, seen, 0) != 0
    return seen


@kernel("mask")
def attend_in_spans(
    query, key_words, key_bounds, keys, key_sinks, value_words, value_bounds, values, value_sinks,
    paddings, mask, sums, peaks_and_totals, scale, cap,
    mask_stride: tl.int64, heads: tl.int32, group: tl.int32, span_pages: tl.int32, pages: tl.int32,
    first: tl.int32, start: tl.int32, length: tl.int32,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, KEY_BITS: tl.constexpr, VALUE_BITS: tl.constexpr,
    CAPPED: tl.constexpr,
):  # fmt: skip
    """Leaves two sums of values for each query: the plain ones, and those that are still rotated.
    Tensors are [token or channel, query]."""
    head, span = tl.program_id(0).to(tl.int64), tl.program_id(1)
    member = tl.program_id(2) * QUERIES + tl.arange(0, QUERIES)[None, :]
    channel, slot = tl.arange(0, WIDTH)[:, None], tl.arange(0, PAGE)
    inside = (channel < SIZE) & (member < group)
    queries = tl.load(query + (head * group + member) * SIZE + channel, inside, 0.0).to(tl.float32)
    # Scaled to at most 1, a query fits half precision.
    largest = tl.maximum(tl.max(tl.abs(queries), 0), 1e-30)[None, :]
    queries /= largest
    scales = largest * scale

    padding, sealed = tl.load(paddings + head // heads), first + pages * PAGE
    if mask is not None:
        mask += head // heads * mask_stride
    # These point to where position 0 would be.
    first_key = first if KEY_BITS == 16 else sealed
    first_value = first if VALUE_BITS == 16 else sealed
    keys += (head * (length - first_key) - first_key) * SIZE
    values += (head * (length - first_value) - first_value) * SIZE

    plain, rotated = tl.zeros((WIDTH, QUERIES), tl.float32), tl.zeros((WIDTH, QUERIES), tl.float32)
    # These are summed over the tokens only at the end.
    totals = tl.zeros((PAGE, QUERIES), tl.float32)
    plain_middles, rotated_middles = tl.zeros_like(totals), tl.zeros_like(totals)
    peaks = tl.full((1, QUERIES), LOWEST_SCORE, tl.float32)
    low = (start - first) // PAGE + span * span_pages
    high = tl.minimum(low + span_pages, tl.cdiv(length - first, PAGE))

    for page in range(low, tl.minimum(high, pages)):
        position = (first + page * PAGE).to(tl.int64)
        seen = _seen(mask, position + slot, start, padding + SINKS, length)
        stored_page = head * pages + page
        if KEY_BITS == 16:
            scores = _exact_scores(keys + position * SIZE, seen, queries, SIZE)
        else:
            scores = _packed_scores(key_words, key_bounds, stored_page, queries, SIZE, KEY_BITS)
        weights, peaks, fade = _weigh(scores * scales, seen, peaks, cap, CAPPED)
        totals = totals * fade + weights
        if VALUE_BITS == 16:
            plain = _exact_sums(values + position * SIZE, seen, weights, plain * fade, SIZE)
        else:
            bounds = value_bounds + stored_page * (2 * PAGE + 1)
            steps, middles = _grid(
                tl.load(bounds + slot), tl.load(bounds + PAGE + slot), VALUE_BITS
            )
            word = tl.arange(0, PAGE * VALUE_BITS // 32)[None, :]
            words = (
                value_words + stored_page * (SIZE * PAGE * VALUE_BITS // 32) + word * SIZE + channel
            )
            codes = _unpack(tl.load(words, channel < SIZE, 0), VALUE_BITS)
            mixed = dot(codes, (weights * steps).to(tl.float16), tl.zeros_like(plain))
            is_rotated = tl.load(bounds + 2 * PAGE).to(tl.float32)
            plain = plain * fade + mixed * (1 - is_rotated)
            rotated = rotated * fade + mixed * is_rotated
            plain_middles = plain_middles * fade + weights * middles * (1 - is_rotated)
            rotated_middles = rotated_middles * fade + weights * middles * is_rotated
    plain += tl.sum(plain_middles, 0)[None, :]
    rotated += tl.sum(rotated_middles, 0)[None, :]
    total = tl.sum(totals, 0)[None, :]

    # The tokens in half precision. The first span also has the sinks, as a run before its first.
    first_run = tl.maximum(low, pages) * (PAGE // SINKS)
    last_run = tl.maximum(high * (PAGE // SINKS), first_run)
    for run in tl.range(first_run - (span == 0).to(tl.int32), last_run, num_stages=1):
        are_sinks = run < first_run
        token = tl.where(are_sinks, padding, first + run * SINKS)
        end = tl.where(are_sinks, sealed, length)
        counts = _seen(mask, token + tl.arange(0, SINKS), start, padding, end)
        run_keys = tl.where(are_sinks, key_sinks + head * SINKS * SIZE, keys + token * SIZE)
        run_values = tl.where(are_sinks, value_sinks + head * SINKS * SIZE, values + token * SIZE)
        run_scores = _exact_scores(run_keys, counts, queries, SIZE) * scales
        shares, peaks, fading = _weigh(run_scores, counts, peaks, cap, CAPPED)
        plain = _exact_sums(run_values, counts, shares, plain * fading, SIZE)
        rotated *= fading
        total = total * fading + tl.sum(shares, 0)[None, :]

    result = (head * group + member) * tl.num_programs(1) + span
    tl.store(sums + result * 2 * SIZE + channel, plain, inside)
    tl.store(sums + result * 2 * SIZE + SIZE + channel, rotated, inside)
    tl.store(peaks_and_totals + result * 2, peaks, member < group)
    tl.store(peaks_and_totals + result * 2 + 1, total, member < group)


@kernel("sink_scores")
def join_spans(
    sums, peaks_and_totals, rotation, sink_scores, output, spans: tl.int32, query_heads: tl.int32,
    SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A program for each query. `sink_scores` may be None."""
    query = tl.program_id(0).to(tl.int64)
    sums += query * spans * 2 * SIZE
    peaks_and_totals += query * spans * 2
    channel, lane = tl.arange(0, WIDTH), tl.arange(0, LANES)
    highest = tl.full((JOINED_SPANS,), LOWEST_SCORE, tl.float32)
    for first in range(0, spans, JOINED_SPANS):
        span = first + tl.arange(0, JOINED_SPANS)
        peaks = tl.load(peaks_and_totals + 2 * span, span < spans, LOWEST_SCORE)
        highest = tl.maximum(highest, peaks)
    peak = tl.max(highest)

    result, total = tl.zeros((WIDTH,), tl.float32), 0.0
    for first in range(0, spans, JOINED_SPANS):
        span = first + tl.arange(0, JOINED_SPANS)[:, None]
        shares = tl.exp(tl.load(peaks_and_totals + 2 * span, span < spans, LOWEST_SCORE) - peak)
        total += tl.sum(tl.load(peaks_and_totals + 2 * span + 1, span < spans, 0.0) * shares)
        row = sums + span * 2 * SIZE
        plain = tl.load(row + channel[None, :], (span < spans) & (channel < SIZE)[None, :], 0.0)
        result += tl.sum(plain * shares, 0)
        for inner in range(0, SIZE, LANES):
            rotated = tl.load(row + SIZE + inner + lane[None, :], span < spans, 0.0)
            place = (inner + lane[:, None]) * SIZE + channel[None, :]
            block = tl.load(rotation + place, (channel < SIZE)[None, :], 0.0)
            result += tl.sum(tl.sum(rotated * shares, 0)[:, None] * block, 0)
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
    keys, values = view.keys, view.values
    heads = keys.exact.shape[1]
    group = query_heads // heads
    read_pages = count_tiles(view.length, PAGE.value) - start // PAGE.value
    span_pages = max(2, count_tiles(read_pages * batch * heads, WANTED_PROGRAMS))
    spans = count_tiles(read_pages, span_pages)
    sums = query.new_empty(batch * query_heads, spans, 2, size, dtype=torch.float32)
    peaks_and_totals = sums.new_empty(batch * query_heads, spans, 2)
    output = query.new_empty(batch, 1, query_heads, size)
    sizes = {"SIZE": size, "WIDTH": max(32, 1 << (size - 1).bit_length())}
    if mask is not None and mask.stride(1) != 1:
        mask = mask.contiguous()
    launch(
        attend_in_spans,
        (batch * heads, spans, count_tiles(group, QUERIES.value)),
        aligned(query),
        *(*packed_pages(keys), aligned(keys.exact), keys.sinks),
        *(*packed_pages(values), aligned(values.exact), values.sinks),
        *(view.padding, mask, sums, peaks_and_totals, float(scale), float(cap or 1)),
        *(0 if mask is None else mask.stride(0), heads, group, span_pages),
        max(keys.words.shape[2], values.words.shape[2]),
        *(view.first, start, view.length),
        **sizes,
        KEY_BITS=keys.bits,
        VALUE_BITS=values.bits,
        CAPPED=cap is not None,
        num_warps=4 if size <= 128 else 8,
        num_stages=3 if size <= 128 else 2,
        maxnreg=MAX_REGISTERS,
    )
    rotation = _tensor_codec.rotation(size, query.device)
    sink_scores = None if sink_scores is None else sink_scores.contiguous()
    parts = sums, peaks_and_totals, rotation, sink_scores
    launch(join_spans, (batch * query_heads,), *parts, output, spans, query_heads, **sizes)
    return output
