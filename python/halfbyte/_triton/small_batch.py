"""The product of a few tokens with 4-bit weights, in one launch.

A program takes a band of rows and a tile of tokens. With experts, it first finds its expert.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte._triton import checks, levels, weights
from halfbyte._triton.fragments import (
    PART,
    TILE_ROWS,
    TILE_TOKENS,
    WARP,
    multiply_band,
    places_of_sums,
)
from halfbyte._triton.launching import Launcher, aligned, count_tiles, kernel
from halfbyte._triton.primitives import dot, narrow, ptx
from halfbyte._triton.weights import CODES_PER_WORD, UNIT, factor_of, read_words
from halfbyte.nn import _layout
from halfbyte.nn._spec import Spec, parse


class Tile(NamedTuple):
    """A program's work, and the registers that each of its threads may have."""

    tokens: int
    rows: int
    warps: int
    parts: int
    registers: int

    @property
    def columns(self) -> int:
        """Those of one step along the rows."""
        return int(self.warps * self.parts * PART.value)


MAX_TOKENS = 16
MAX_EXPERTS = 1024
LEAST_ROWS = 64
USUAL_TILE = Tile(8, 16, 4, 2, 72)
# Few bands leave most of a GPU idle, unless more warps share their columns.
FEW_ROWS, WIDE_TILE = 4096, Tile(8, 16, 8, 2, 128)
# More tokens cost more to read, so more rows share them.
TALL_TILE = Tile(16, 32, 4, 1, 128)
F32_TILE = Tile(16, 16, 4, 1, 255)


@triton.jit
def _find_group(ends, experts, tokens, TOKENS: tl.constexpr, SLOTS: tl.constexpr):
    """The expert of this program's tile, and the range of its tokens. Spare tiles get none."""
    expert = tl.arange(0, SLOTS)
    starts = tl.load(ends + expert - 1, (expert > 0) & (expert < experts), 0)
    stops = tl.minimum(tl.load(ends + expert, expert < experts, 0), tokens)
    tiles = tl.cdiv(tl.maximum(stops - starts, 0), TOKENS)
    tile = tl.program_id(1) - (tl.cumsum(tiles, 0) - tiles)
    is_mine = (tile >= 0) & (tile < tiles) & (starts >= 0)
    first = tl.sum(tl.where(is_mine, starts + tile * TOKENS, 0))
    return tl.sum(tl.where(is_mine, expert, 0)), first, tl.sum(tl.where(is_mine, stops, 0))


@triton.jit
def _multiply_in_f32(
    input, matrix, table, row, token,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SCALING: tl.constexpr, SCALE_TYPE: tl.constexpr,
):  # fmt: skip
    sums = tl.zeros((row.shape[0], token.shape[0]), tl.float32)
    for left in range(0, WIDTH, PART):
        column = left + tl.arange(0, PART // CODES_PER_WORD)[None, :] * CODES_PER_WORD
        first = tl.ravel(row[:, None] * WIDTH + column)
        ends = tl.ravel(row[:, None] * WIDTH + WIDTH + 0 * column)
        values = read_words(
            matrix, table, first[:, None], ends[:, None], BLOCK, SCALING, SCALE_TYPE
        )
        channel = left + tl.arange(0, PART)[:, None]
        tokens = tl.load(input + token[None, :] * WIDTH + channel, channel < WIDTH, 0.0)
        sums = dot(tl.reshape(values, (row.shape[0], PART)), tokens, sums)
    return sums


@triton.jit
def _store(sums, output, offsets, row, rows, token, mask):
    tl.store(output + token * rows + row, narrow(sums + offsets, output.dtype.element_ty), mask)


@triton.jit
def _load_bias(bias, row):
    if bias is None:
        return 0.0
    else:
        return tl.load(bias + row).to(tl.float32)


@kernel("bias", "ends")
def product(
    input, storage, bias, ends, output, table, tokens: tl.int32, rows: tl.int32, experts: tl.int32,
    highs: tl.int64, lows: tl.int64, high_units: tl.int64, low_units: tl.int64, stride: tl.int64,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SCALING: tl.constexpr, SCALE_TYPE: tl.constexpr,
    TABLE: tl.constexpr, LEVELS: tl.constexpr, SPACING: tl.constexpr, MIDDLE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr, PARTS: tl.constexpr,
    SLOTS: tl.constexpr,
):  # fmt: skip
    """`bias` and `ends` may be None. A constant width spares the loop most of its addresses."""
    first = tl.program_id(1) * TOKENS
    end = tokens
    if ends is not None:
        expert, first, end = _find_group(ends, experts, tokens, TOKENS, SLOTS)
        if first >= end:
            return
        storage += expert.to(tl.int64) * stride * UNIT
    matrix = storage, highs, lows, high_units, low_units
    # The last band overlaps its neighbour.
    top = tl.minimum(tl.program_id(0) * ROWS, rows - ROWS).to(tl.int64)
    start = first.to(tl.int64)
    if input.dtype.element_ty == tl.float32:
        row, token = top + tl.arange(0, ROWS), start + tl.arange(0, TOKENS)
        read = tl.minimum(token, end - 1)
        sums = _multiply_in_f32(input, matrix, table, row, read, WIDTH, BLOCK, SCALING, SCALE_TYPE)
        row = row[:, None]
        token = token[None, :]
        _store(sums, output, _load_bias(bias, row), row, rows, token, token < end)
    else:
        thread = tl.arange(0, WARPS * WARP)
        row, token = places_of_sums(thread % 128)
        # Loaded after the loop, these would keep every thread waiting.
        factor = factor_of(storage) if SCALING == "e4m3" else 1.0
        biases = ()
        for down in tl.static_range(0, ROWS, TILE_ROWS):
            biases += (_load_bias(bias, top + down + row),)
        tiles = multiply_band(
            input, matrix, top, start, end - 1, WIDTH, BLOCK, SCALING, SCALE_TYPE,
            TABLE, LEVELS, SPACING, MIDDLE, TOKENS, ROWS, WARPS, PARTS,
        )  # fmt: skip
        for down in tl.static_range(ROWS // TILE_ROWS):
            for across in tl.static_range(TOKENS // TILE_TOKENS):
                sums = ptx.add_warps(tiles[down][across], thread, WARPS) * factor
                at_row = top + down * TILE_ROWS + row
                at_token = start + across * TILE_TOKENS + token
                mask = (thread < 128) & (at_token < end)
                _store(sums, output, biases[down], at_row, rows, at_token, mask)


class Variant(NamedTuple):
    """What selects the binary, beside the matrix's format and width."""

    tile: Tile
    dtype: torch.dtype
    bias_type: torch.dtype | None
    # A power of two that covers the experts, or zero for a plain layer.
    slots: int


class Product:
    """The launch for inputs of one shape, with all that is the same for each of them worked out."""

    def __init__(
        self,
        spec: Spec,
        variant: Variant,
        device: torch.device,
        shape: tuple[int, ...],
        experts: int,
    ) -> None:
        offsets, constants, miniature = weights.arguments(spec)
        count = math.prod(shape[:-1])
        tile = variant.tile
        # Each expert that has tokens may leave one tile partly empty.
        busy = min(max(experts, 1), count)
        self.grid = count_tiles(spec.rows, tile.rows), busy + (count - busy) // tile.tokens
        self.shape = *shape[:-1], spec.rows
        table = _layout.levels(spec, device) if variant.dtype is torch.float32 else None
        self.arguments = table, count, spec.rows, experts, *offsets
        self.launch = _launcher(miniature, variant, device)
        self.check = f"{spec.encoding.format} layers", _trial, device, miniature, variant
        self.is_checked = False

    def __call__(
        self, storage: Tensor, input: Tensor, bias: Tensor | None, ends: Tensor | None
    ) -> Tensor:
        output = input.new_empty(self.shape)
        bias = None if bias is None else bias.contiguous()
        ends = None if ends is None else ends.contiguous()
        self.launch(
            self.grid, aligned(input), aligned(storage), bias, ends, output, *self.arguments
        )
        return output


def find(spec: Spec, input: Tensor, bias: Tensor | None, experts: int = 0) -> Product | None:
    """What this kernel leaves is decoded by another, so it warns of nothing."""
    bias_type = None if bias is None else bias.dtype
    found = plan(spec.text, input.shape, input.dtype, input.device, bias_type, experts)
    if found is None or found.is_checked:
        return found
    found.is_checked = checks.is_sound(*found.check)
    return found if found.is_checked else None


@functools.lru_cache(maxsize=1 << 12)
def plan(
    spec_text: str,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    bias_type: torch.dtype | None,
    experts: int,
) -> Product | None:
    spec = parse(spec_text)
    count = math.prod(shape[:-1])
    if count > MAX_TOKENS * max(experts, 1) or experts > MAX_EXPERTS or not _takes(spec):
        return None
    tile = F32_TILE if dtype is torch.float32 else _choose_tile(spec, count, experts)
    slots = experts and max(32, 1 << (experts - 1).bit_length())
    variant = Variant(tile, dtype, bias_type, slots)
    return Product(spec, variant, device, shape, experts)


def _choose_tile(spec: Spec, tokens: int, experts: int) -> Tile:
    # Half a tile leaves room for experts that get more than their share.
    wanted = 2 * tokens / experts if experts else tokens
    if wanted > USUAL_TILE.tokens:
        return TALL_TILE
    if spec.columns >= WIDE_TILE.columns and spec.rows <= FEW_ROWS and not experts:
        return WIDE_TILE
    # Q4_K's four kinds of scale need more registers, and so does a ragged last step.
    if _layout.layout(spec).scaling == "nested range":
        return USUAL_TILE._replace(registers=96)
    return USUAL_TILE._replace(registers=80) if spec.columns % USUAL_TILE.columns else USUAL_TILE


def _takes(spec: Spec) -> bool:
    """At least a band of rows, whose whole blocks load in pieces of 16 bytes."""
    layout = _layout.layout(spec)
    return (
        layout.bits == 4
        and layout.block in (16, 32, 64, 128)
        and spec.columns % max(layout.block, 32) == 0
        and spec.rows >= LEAST_ROWS
    )


@functools.cache
def _launcher(spec: Spec, variant: Variant, device: torch.device) -> Launcher:
    tile = variant.tile
    lookup: dict[str, Any] = dict.fromkeys(["TABLE", "LEVELS", "SPACING", "MIDDLE"])
    if variant.dtype is not torch.float32:
        lookup = levels.describe(spec, variant.dtype)
    return Launcher(
        product,
        device,
        WIDTH=spec.columns,
        **weights.arguments(spec).constants,
        **lookup,
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        WARPS=tile.warps,
        PARTS=tile.parts,
        SLOTS=variant.slots,
        num_warps=tile.warps,
        maxnreg=tile.registers,
    )


def _trial(device: torch.device, spec: Spec, variant: Variant) -> None:
    tile, dtype, bias_type, slots = variant
    counts = [tile.tokens - 3, 0, 4] if slots else [tile.tokens - 1]
    experts = [weights.sample(spec, device, seed) for seed in range(len(counts))]
    input = checks.sample(device, sum(counts), spec.columns).to(dtype)
    bias = None if bias_type is None else 30 * checks.sample(device, spec.rows).to(bias_type)
    ends = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32) if slots else None
    storage = torch.stack([storage for storage, _ in experts])
    # Unlike a product, these sums are not narrowed to TF32.
    parts = zip(torch.split(input, counts), experts, strict=True)
    expected = torch.cat([(rows[:, None] * decoded).sum(-1) for rows, (_, decoded) in parts])
    expected += 0 if bias is None else bias
    multiply = Product(spec, variant, device, input.shape, len(counts) if slots else 0)
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    checks.check_close(multiply(storage, input, bias, ends), expected, tolerance)
