"""The product of up to 16 tokens with 4-bit weights, which are decoded once, in registers.

A program takes a band of rows, and each of its warps a part of the columns. With experts, it first
finds its expert and its tokens.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte._triton import checks, levels, weights
from halfbyte._triton.launching import MAX_REGISTERS, aligned, count_tiles, kernel, launch
from halfbyte._triton.levels import load_table, look_up
from halfbyte._triton.primitives import dot, multiply_add, narrow
from halfbyte._triton.weights import (
    CODES_PER_WORD,
    SUPER_BLOCK,
    UNIT,
    factor_of,
    load,
    load_scales,
    section,
    words_of,
)
from halfbyte.nn import _layout
from halfbyte.nn._spec import Spec

MAX_TOKENS = 16
MAX_EXPERTS = tl.constexpr(1024)
# The columns that a warp takes at once.
PART = tl.constexpr(128)
# By the tokens of a tile. More tokens cost more to read, so more rows share them.
TILES = {8: {"ROWS": 32, "WARPS": 8}, 16: {"ROWS": 64, "WARPS": 4}}
F32_TILE = {"ROWS": 16, "WARPS": 2}


@triton.jit
def _reordered(values):
    """Orders a part's columns so that each thread of the product has 32 neighbours, in the order of
    its registers. A product is the same in any order that both sides share."""
    split = tl.reshape(values, (values.shape[0], values.shape[1], 4, 2, 4, 2, 2))
    moved = tl.permute(split, (0, 1, 3, 5, 2, 4, 6))
    return tl.reshape(moved, (values.shape[0], values.shape[1], PART))


@triton.jit
def _places(row, step, width, WARPS: tl.constexpr, PER_ITEM: tl.constexpr, IS_LAST: tl.constexpr):
    """Those of a step's items that each stand for so many columns, and their mask."""
    if PER_ITEM <= PART:
        item = tl.reshape(tl.arange(0, WARPS * PART // PER_ITEM), (WARPS, 1, PART // PER_ITEM))
    else:
        item = tl.arange(0, WARPS)[:, None, None] // (PER_ITEM // PART)
    passed = step * (WARPS * PART // PER_ITEM)
    places = row * (width // PER_ITEM) + item + passed
    return places, item + passed < width // PER_ITEM if IS_LAST else None


@triton.jit
def _accumulate(
    sums, input, storage, table, token, row, step, width, highs, lows, high_units, low_units,
    BLOCK: tl.constexpr, SCALING: tl.constexpr, SCALE_TYPE: tl.constexpr,
    LEVELS: tl.constexpr, SPACING: tl.constexpr, MIDDLE: tl.constexpr, IS_LAST: tl.constexpr,
):  # fmt: skip
    """Adds one step's columns. Tensors are [warp, row or token, column]."""
    dtype: tl.constexpr = input.dtype.element_ty
    WARPS: tl.constexpr = sums.shape[0]
    ROWS: tl.constexpr = sums.shape[1]
    BLOCKS: tl.constexpr = PART // BLOCK
    word, has_word = _places(row, step, width, WARPS, CODES_PER_WORD, IS_LAST)
    words = load(words_of(storage) + word, has_word)
    if dtype == tl.float32:
        values = tl.load(table + (words[:, :, :, None] >> 4 * tl.arange(0, CODES_PER_WORD) & 15))
    else:
        values = look_up(words, table, dtype, LEVELS)
    values = tl.reshape(values, (WARPS, ROWS, BLOCKS, BLOCK))

    block, has_block = _places(row, step, width, WARPS, BLOCK, IS_LAST)
    if SCALING == "e4m3" and dtype != tl.float32:
        codes = load(section(storage, highs, tl.uint8) + block, has_block).to(tl.int16)
        scales = (codes << (4 if dtype == tl.bfloat16 else 7)).to(dtype, bitcast=True)
    else:
        super_block, has_super_block = _places(row, step, width, WARPS, SUPER_BLOCK, IS_LAST)
        scales, offsets = load_scales(
            storage, highs, lows, high_units, low_units, block, super_block,
            has_block, has_super_block, SCALING, SCALE_TYPE,
        )  # fmt: skip
        offsets += scales * MIDDLE
        scales = narrow(scales * SPACING, dtype)
    if SCALING == "range" or SCALING == "affine" or SCALING == "nested range" or MIDDLE != 0:
        values = multiply_add(values, scales[:, :, :, None], narrow(offsets, dtype)[:, :, :, None])
    else:
        values = multiply_add(values, scales[:, :, :, None], None)

    column, has_column = _places(token, step, width, WARPS, 1, IS_LAST)
    tokens = _reordered(load(input + column, has_column))
    return dot(_reordered(values), tl.permute(tokens, (0, 2, 1)), sums)


@triton.jit
def _find_group(ends, experts, tokens, TOKENS: tl.constexpr):
    """The expert of this program's tile, and the range of its tokens. Spare tiles get none."""
    expert = tl.arange(0, MAX_EXPERTS)
    starts = tl.load(ends + expert - 1, (expert > 0) & (expert < experts), 0)
    stops = tl.minimum(tl.load(ends + expert, expert < experts, 0), tokens)
    tiles = tl.cdiv(tl.maximum(stops - starts, 0), TOKENS)
    tile = tl.program_id(1) - (tl.cumsum(tiles, 0) - tiles)
    is_mine = (tile >= 0) & (tile < tiles) & (starts >= 0)
    first = tl.sum(tl.where(is_mine, starts + tile * TOKENS, 0))
    return tl.sum(tl.where(is_mine, expert, 0)), first, tl.sum(tl.where(is_mine, stops, 0))


@kernel("bias", "ends")
def product(
    input, storage, table, bias, ends, output,
    tokens: tl.int32, rows: tl.int32, experts: tl.int32,
    highs: tl.int64, lows: tl.int64, high_units: tl.int64, low_units: tl.int64, stride: tl.int64,
    BLOCK: tl.constexpr, SCALING: tl.constexpr, SCALE_TYPE: tl.constexpr, WIDTH: tl.constexpr,
    LEVELS: tl.constexpr, SPACING: tl.constexpr, MIDDLE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    """`bias` and `ends` may be None. A constant width spares the loop most of its addresses."""
    first, end = 0, tokens
    if ends is not None:
        expert, first, end = _find_group(ends, experts, tokens, TOKENS)
        if first >= end:
            return
        storage += expert.to(tl.int64) * stride * UNIT
    # The last band overlaps its neighbour, and spare tokens repeat the last: masks would cost more.
    row = tl.minimum(tl.program_id(0) * ROWS, rows - ROWS).to(tl.int64) + tl.arange(0, ROWS)
    token = (first + tl.arange(0, TOKENS)).to(tl.int64)
    read_row = row[None, :, None]
    read_token = tl.minimum(token, end - 1)[None, :, None]
    if input.dtype.element_ty != tl.float32:
        table = load_table(table, ROWS)

    sums = tl.zeros((WARPS, ROWS, TOKENS), tl.float32)
    STEPS: tl.constexpr = WIDTH // (WARPS * PART)
    for step in range(STEPS):
        sums = _accumulate(
            sums, input, storage, table, read_token, read_row, step, WIDTH,
            highs, lows, high_units, low_units,
            BLOCK, SCALING, SCALE_TYPE, LEVELS, SPACING, MIDDLE, False,
        )  # fmt: skip
    if STEPS * WARPS * PART < WIDTH:
        sums = _accumulate(
            sums, input, storage, table, read_token, read_row, STEPS, WIDTH,
            highs, lows, high_units, low_units,
            BLOCK, SCALING, SCALE_TYPE, LEVELS, SPACING, MIDDLE, True,
        )  # fmt: skip

    result = tl.sum(sums, 0) * factor_of(storage)
    if bias is not None:
        result += tl.load(bias + row).to(tl.float32)[:, None]
    result = narrow(result, output.dtype.element_ty)
    tl.store(output + token[None, :] * rows + row[:, None], result, (token < end)[None, :])


def can_multiply(spec: Spec, input: Tensor, bias: Tensor | None, ends: Tensor | None) -> bool:
    """What this kernel leaves is decoded by another, so it warns of nothing."""
    experts = 1 if ends is None else len(ends)
    if len(input) > MAX_TOKENS * experts or experts > MAX_EXPERTS.value or not _takes(spec):
        return False
    miniature = weights.arguments(spec).miniature
    bias_type = None if bias is None else bias.dtype
    case = miniature, input.dtype, _tile_tokens(input, ends), bias_type, ends is not None
    return checks.is_sound(f"{spec.encoding.format} layers", _trial, input.device, *case)


def multiply(
    storage: Tensor, spec: Spec, input: Tensor, bias: Tensor | None, ends: Tensor | None
) -> Tensor:
    count, tokens = len(input), _tile_tokens(input, ends)
    experts = 1 if ends is None else len(ends)
    tile = F32_TILE if input.dtype is torch.float32 else TILES[tokens]
    # Each expert that has tokens may leave one tile partly empty.
    token_tiles = min(experts, count) + (count - min(experts, count)) // tokens
    output = input.new_empty(count, spec.rows)
    offsets, constants, _ = weights.arguments(spec)
    table, level_constants = levels.describe(spec, input.dtype, input.device)
    launch(
        product,
        (count_tiles(spec.rows, tile["ROWS"]), token_tiles),
        aligned(input),
        aligned(storage),
        table,
        None if bias is None else bias.contiguous(),
        None if ends is None else ends.contiguous(),
        output,
        *(count, spec.rows, experts),
        *offsets,
        **constants,
        **level_constants,
        **tile,
        WIDTH=spec.columns,
        TOKENS=tokens,
        num_warps=tile["WARPS"],
        maxnreg=MAX_REGISTERS,
    )
    return output


@functools.lru_cache(maxsize=1 << 12)
def _takes(spec: Spec) -> bool:
    """At least a band of rows, whose whole blocks load in pieces of 16 bytes."""
    layout = _layout.layout(spec)
    return (
        layout.bits == 4
        and layout.block in (16, 32, 64, 128)
        and spec.columns % max(layout.block, 32) == 0
        and spec.rows >= TILES[MAX_TOKENS]["ROWS"]
    )


def _tile_tokens(input: Tensor, ends: Tensor | None) -> int:
    """Half a tile leaves room for experts that get more than their share."""
    most = 8 if ends is None else 4 * len(ends)
    return 8 if len(input) <= most else 16


def _trial(
    device: torch.device,
    spec: Spec,
    dtype: torch.dtype,
    tokens: int,
    bias_type: torch.dtype | None,
    is_grouped: bool,
) -> None:
    counts = [tokens - 3, 0, 4] if is_grouped else [tokens - 1]
    experts = [weights.sample(spec, device, seed) for seed in range(len(counts))]
    input = checks.sample(device, sum(counts), spec.columns).to(dtype)
    bias = None if bias_type is None else 30 * checks.sample(device, spec.rows).to(bias_type)
    ends = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32) if is_grouped else None
    storage = torch.stack([storage for storage, _ in experts])
    # Unlike a product, these sums are not narrowed to TF32.
    parts = zip(torch.split(input, counts), experts, strict=True)
    expected = torch.cat([(rows[:, None] * decoded).sum(-1) for rows, (_, decoded) in parts])
    expected += 0 if bias is None else bias
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    checks.check_close(multiply(storage, spec, input, bias, ends), expected, tolerance)
