"""The table from which one launch finds many parameters, and the tiles that it cuts them into.

A tile is a band of rows by a strip of columns, and one program's work. The table holds addresses
and sizes, so it is built once and serves for as long as the tensors stay where they are.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte._triton.launching import ALIGNMENT, count_tiles

MAX_ENTRIES = tl.constexpr(512)
STRIP = tl.constexpr(256)
# A program goes down its band so many rows at a time. Passes that write need more registers a row.
READ_ROWS, WRITTEN_ROWS = tl.constexpr(4), tl.constexpr(1)
# The steps down a band whose loads are under way at once.
STAGES = tl.constexpr(3)
# The values of momentum that share a scale. Widths divide by it.
BLOCK = tl.constexpr(32)
POINTER_ALIGNMENT = tl.constexpr(ALIGNMENT)
# Bands grow with the work, up to a limit, since each leaves partial sums.
WANTED_TILES, TALLEST_BAND = 4096, 1024

# An entry's fields. The state's buffers start at BUFFERS, and GROUP selects the settings.
FIRST_TILE, FIRST_MATRIX, FIRST_LINE, FIRST_PART = map(tl.constexpr, range(4))
COUNT, OWN_ROWS, WIDTH, HEIGHT, FIRST_VALUE, ORIGIN = map(tl.constexpr, range(4, 10))
WEIGHTS, STEP, BUFFERS = map(tl.constexpr, range(10, 13))
GROUP, FIELDS = tl.constexpr(19), tl.constexpr(20)

# The fields from COUNT on that it has, and then its group.
Entry = tuple[int, ...]


class Table(NamedTuple):
    fields: Tensor
    band: int
    tiles: int
    # The lines are each matrix's rows and columns, and the parts are their sums within a tile.
    matrices: int
    lines: int
    parts: int
    # Each entry's first matrix and first line.
    starts: list[tuple[int, int]]


@functools.lru_cache(maxsize=1 << 11)
def build(entries: tuple[Entry, ...], device: torch.device) -> Table:
    values = sum(count * rows * width for count, rows, width, *_ in entries)
    band = min(values // (WANTED_TILES * STRIP.value), TALLEST_BAND)
    band = max(1, band // READ_ROWS.value) * READ_ROWS.value
    fields, starts = [], []
    tiles = matrices = lines = parts = 0
    for entry in entries:
        padding = [0] * (FIELDS.value - COUNT.value - len(entry))
        fields.append([tiles, matrices, lines, parts, *entry[:-1], *padding, entry[-1]])
        starts.append((matrices, lines))
        count, rows, width = entry[:3]
        bands, strips = count_tiles(rows, band), count_tiles(width, STRIP.value)
        tiles += count * bands * strips
        matrices += count
        lines += count * (rows + width)
        parts += count * (strips * rows + bands * width)
    return Table(upload(fields, torch.int64, device), band, tiles, matrices, lines, parts, starts)


def upload(numbers: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """From pinned memory, the copy does not wait for the device."""
    values = torch.tensor(numbers, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    return values.to(device, non_blocking=True)


@triton.jit
def locate(table, entries, band_rows):
    """This program's entry and its number, its matrix within the entry, its band and its strip."""
    tile = tl.program_id(0)
    numbers = tl.arange(0, MAX_ENTRIES)
    firsts = tl.load(table + numbers * FIELDS + FIRST_TILE, numbers < entries, 1 << 62)
    number = tl.sum((firsts <= tile).to(tl.int32)) - 1
    entry = table + number * FIELDS
    tile -= tl.load(entry + FIRST_TILE).to(tl.int32)
    bands, strips = tile_counts(entry, band_rows)
    return (
        entry,
        number,
        (tile // (bands * strips)).to(tl.int64),
        tile // strips % bands,
        tile % strips,
    )


@triton.jit
def tile_counts(entry, band_rows):
    rows, width = sides(entry)
    return tl.cdiv(rows, band_rows).to(tl.int32), tl.cdiv(width, STRIP).to(tl.int32)


@triton.jit
def sides(entry):
    """This rank's rows of each matrix, and their width."""
    # The product tells the compiler that whole vectors lie inside or outside a row.
    return tl.load(entry + OWN_ROWS), tl.load(entry + WIDTH) // BLOCK * BLOCK


@triton.jit
def pointer(address, dtype: tl.constexpr):
    """To the tensor whose address is stored at `address`."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), POINTER_ALIGNMENT)


@triton.jit
def line_sums(entry, lines, matrix):
    """Where a matrix has the sums of its rows, and those of its columns."""
    rows, width = sides(entry)
    first = lines + tl.load(entry + FIRST_LINE)
    return first + matrix * rows, first + tl.load(entry + COUNT) * rows + matrix * width
