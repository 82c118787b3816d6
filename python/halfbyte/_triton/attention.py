"""One token's attention on packed pages, which are decoded in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte import _backend
from halfbyte._triton import on
from halfbyte.kv import _tensor_codec, _tensor_view
from halfbyte.kv._options import layer_options
from halfbyte.kv._tensor_pages import TensorPages
from halfbyte.kv._tensor_view import TensorView

PAGE, SINKS = tl.constexpr(_tensor_codec.PAGE_TOKENS), tl.constexpr(_tensor_view.SINK_TOKENS)
# The pages of one program. Few enough that a short context still fills a large GPU.
SPAN_PAGES = 4


@triton.jit
def _weigh(scores, seen, peak, scale, cap, CAPPED: tl.constexpr):
    """A step of the online softmax: the weights, the new peak, and the factor on earlier sums."""
    scores *= scale
    if CAPPED:
        scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)
    scores = tl.where(seen, scores, -1e30)
    higher = tl.maximum(peak, tl.max(scores, 0))
    return tl.where(seen, tl.exp(scores - higher), 0.0), higher, tl.exp(peak - higher)


@triton.jit
def _seen(mask, position, start, length, MASKED: tl.constexpr):
    seen = (position >= start) & (position < length)
    if MASKED:
        seen &= tl.load(mask + position - start, seen, 0) != 0
    return seen


@triton.jit
def _codes(words, row, column, width, inside, BITS: tl.constexpr):
    packed = tl.load(words + row // (32 // BITS) * width + column, inside, 0)
    return ((packed >> row * BITS % 32) & (1 << BITS) - 1).to(tl.float32)


@triton.jit(do_not_specialize=["pages", "first", "start", "length"])
def attend(
    queries, key_words, key_bounds, keys, key_sinks, value_words, value_bounds, values, value_sinks,
    paddings, masks, sums, peaks, totals, pages, first, start, length, scale, cap,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    KEY_BITS: tl.constexpr, VALUE_BITS: tl.constexpr, SPAN: tl.constexpr, MASKED: tl.constexpr,
    CAPPED: tl.constexpr,
):  # fmt: skip
    """A program takes one query head and a span of pages, or for the last span, the 16-bit tokens.
    It leaves two sums of values: the plain ones, and those that are still rotated."""
    query_head, span = tl.program_id(0).to(tl.int64), tl.program_id(1)
    head, sequence = query_head // GROUP, query_head // (GROUP * HEADS)
    channel, slot = tl.arange(0, WIDTH), tl.arange(0, PAGE)
    has_channel, padding = channel < SIZE, tl.load(paddings + sequence)
    mask, sealed = masks + sequence * (length - start), first + pages * PAGE
    query = tl.load(queries + query_head * SIZE + channel, has_channel, 0.0).to(tl.float32)
    plain, rotated = tl.zeros((WIDTH,), tl.float32), tl.zeros((WIDTH,), tl.float32)
    peak, total = tl.full((), -1e30, tl.float32), tl.zeros((), tl.float32)

    for page in range(span * SPAN, tl.minimum(span * SPAN + SPAN, pages)):
        own, position = head * pages + page, first + page * PAGE + slot
        seen = _seen(mask, position, start, length, MASKED) & (position >= padding + SINKS)
        high = tl.load(key_bounds + own * 2 * SIZE + channel, has_channel, 0.0).to(tl.float32)
        low = tl.load(key_bounds + own * 2 * SIZE + SIZE + channel, has_channel, 0.0).to(tl.float32)
        words = key_words + own * (SIZE * PAGE * KEY_BITS // 32)
        codes = _codes(words, channel[:, None], slot[None, :], PAGE, has_channel[:, None], KEY_BITS)
        steps = query * (high - low) / ((1 << KEY_BITS) - 1)
        scores = tl.sum(codes * steps[:, None], 0) + tl.sum(query * low, 0)
        weights, peak, fade = _weigh(scores, seen, peak, scale, cap, CAPPED)

        bounds, words = (
            value_bounds + own * (2 * PAGE + 1),
            value_words + own * (SIZE * PAGE * VALUE_BITS // 32),
        )
        top, bottom = (
            tl.load(bounds + slot).to(tl.float32),
            tl.load(bounds + PAGE + slot).to(tl.float32),
        )
        levels = _codes(
            words, slot[:, None], channel[None, :], SIZE, has_channel[None, :], VALUE_BITS
        )
        shares = weights * (top - bottom) / ((1 << VALUE_BITS) - 1)
        mixed = tl.sum(levels * shares[:, None], 0) + tl.sum(weights * bottom, 0)
        is_rotated = tl.load(bounds + 2 * PAGE).to(tl.float32)
        plain, rotated = (
            plain * fade + mixed * (1 - is_rotated),
            rotated * fade + mixed * is_rotated,
        )
        total = total * fade + tl.sum(weights, 0)

    if span == tl.num_programs(1) - 1:
        # The run before the first stands for the sinks.
        for run in range(-1, tl.cdiv(length - sealed, SINKS)):
            token = tl.arange(0, SINKS)
            if run < 0:
                where, end, offset = padding + token, sealed.to(tl.int64), head * SINKS
                key_rows, value_rows = key_sinks, value_sinks
            else:
                where, end = (sealed + run * SINKS + token).to(tl.int64), length.to(tl.int64)
                offset, key_rows, value_rows = head * (length - sealed) + run * SINKS, keys, values
            counts = _seen(mask, where, start, length, MASKED) & (where >= padding) & (where < end)
            place, inside = (
                (offset + token[:, None]) * SIZE + channel[None, :],
                counts[:, None] & has_channel[None, :],
            )
            dots = tl.sum(tl.load(key_rows + place, inside, 0.0).to(tl.float32) * query[None, :], 1)
            parts, peak, fading = _weigh(dots, counts, peak, scale, cap, CAPPED)
            exact = tl.load(value_rows + place, inside, 0.0).to(tl.float32)
            plain, total = (
                plain * fading + tl.sum(exact * parts[:, None], 0),
                total * fading + tl.sum(parts, 0),
            )

    result = span * tl.num_programs(0) + query_head
    tl.store(sums + result * 2 * SIZE + channel, plain, has_channel)
    tl.store(sums + result * 2 * SIZE + SIZE + channel, rotated, has_channel)
    tl.store(peaks + result, peak)
    tl.store(totals + result, total)


def suits(view: TensorView, dtype: torch.dtype, is_masked: bool, cap: float | None) -> bool:
    """The default schemes, with both sides packed alike."""
    keys, values = view.keys.codec, view.values.codec
    if keys is None or values is None or not view.keys.sealed == view.values.sealed > 0:
        return False
    is_plain = keys.is_default and values.is_default and view.head_size == keys.channels
    case = view.padding.device, keys.bits, values.bits, view.head_size, dtype, is_masked, cap
    return is_plain and _backend.is_sound("attention", _trial, *case)


def attend_in_parts(
    view: TensorView,
    queries: Tensor,
    mask: Tensor | None,
    start: int,
    scale: float,
    cap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    (batch, heads, group, size), keys, values = queries.shape, view.keys, view.values
    assert keys.codec is not None
    assert values.codec is not None
    pages = keys.words.shape[2]
    parts = -(-pages // SPAN_PAGES) + 1, batch, heads, group
    sums = queries.new_empty(*parts, 2, size, dtype=torch.float32)
    peaks, totals = sums.new_empty(2, *parts, 1)
    stored = [tensor.contiguous() for tensor in (queries, *keys.tensors(), *values.tensors())]
    with on(queries.device):
        attend[batch * heads * group, parts[0]](
            *(*stored, view.padding, view.padding if mask is None else mask.contiguous()),
            *(sums, peaks, totals, pages, view.first, start, view.length, scale, cap or 1.0),
            HEADS=heads,
            GROUP=group,
            SIZE=size,
            WIDTH=triton.next_power_of_2(size),
            KEY_BITS=keys.codec.bits,
            VALUE_BITS=values.codec.bits,
            SPAN=SPAN_PAGES,
            MASKED=mask is not None,
            CAPPED=cap is not None,
        )
    return sums[..., 0, :] + _tensor_codec.turned(sums[..., 1, :]), peaks, totals


def _trial(
    device: torch.device,
    key_bits: int,
    value_bits: int,
    size: int,
    dtype: torch.dtype,
    is_masked: bool,
    cap: float | None,
) -> None:
    [options] = layer_options([None], (key_bits, value_bits), None, None, widen_keys=False)
    pages = TensorPages((1, 1, size), options, device)
    pages.append(*_backend.sample(device, 2, 1, 1, 170, size) ** 3)
    queries, results = _backend.sample(device, 1, 1, 2, size, seed=1).to(dtype), []
    mask = _backend.sample(device, 1, 170, seed=2) > 0 if is_masked else None
    for compute in [attend_in_parts, TensorView.attend_in_parts]:
        sums, peaks, totals = compute(pages.view(), queries, mask, 0, 0.02, cap)
        results.append((sums * peaks.exp()).sum(0) / (totals * peaks.exp()).sum(0))
    _backend.check_close(results[0], results[1], 0.01)
