"""A band of 4-bit rows times 16-bit tokens, with each weight decoded once, in registers.

Every vector has an element for each thread. A thread takes runs of 32 columns from every eighth row
and token, and each warp takes other columns. A product is the same in any order of the columns
that both sides share, so no value moves between threads before the warps' sums are added.
"""

import triton
import triton.language as tl

from halfbyte._triton.levels import look_up
from halfbyte._triton.primitives import ptx
from halfbyte._triton.weights import CODES_PER_WORD, SUPER_BLOCK, load_scales, section, words_of

# The columns of one load of codes, and those that the four threads of a row take together.
RUN = tl.constexpr(32)
PART = tl.constexpr(128)
WARP = tl.constexpr(32)
# Those of one instruction.
TILE_ROWS, TILE_TOKENS = tl.constexpr(16), tl.constexpr(8)


@triton.jit
def _load_run(
    matrix, row, column, is_real, dtype: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SCALING: tl.constexpr, SCALE_TYPE: tl.constexpr,
    SPACING: tl.constexpr, MIDDLE: tl.constexpr,
):  # fmt: skip
    """Four words of codes, and the scale and the offset of each of their blocks, as pairs."""
    storage, highs, lows, high_units, low_units = matrix
    words = ptx.stream_words(
        words_of(storage) + row * (WIDTH // CODES_PER_WORD) + column // CODES_PER_WORD
    )
    if SCALING == "e4m3":
        both = section(storage, highs, tl.uint16) + row * (WIDTH // RUN) + column // RUN
        codes = tl.load(both, is_real, 0).to(tl.int32)
        shift: tl.constexpr = 4 if dtype == tl.bfloat16 else 7
        first = ptx.permute_bytes(codes, codes, 0x2020) << shift
        second = ptx.permute_bytes(codes, codes, 0x2121) << shift
        return words, ((first, first * 0), (second, first * 0))
    else:
        blocks = ()
        for start in tl.static_range(0, RUN, BLOCK):
            block = row * (WIDTH // BLOCK) + column // BLOCK + start // BLOCK
            super_block = row * (WIDTH // SUPER_BLOCK) + column // SUPER_BLOCK
            scales, offsets = load_scales(
                storage, highs, lows, high_units, low_units, block, super_block, is_real,
                SCALING, SCALE_TYPE,
            )  # fmt: skip
            if MIDDLE != 0:
                offsets += scales * MIDDLE
            scales *= SPACING
            blocks += ((ptx.pair_of(scales, scales, dtype), ptx.pair_of(offsets, offsets, dtype)),)
        return words, blocks


@triton.jit
def _load_step(
    matrix, row, left, dtype: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SCALING: tl.constexpr, SCALE_TYPE: tl.constexpr,
    SPACING: tl.constexpr, MIDDLE: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr,
    IS_RAGGED: tl.constexpr,
):  # fmt: skip
    """Each part's runs, and their first column."""
    parts = ()
    for part in tl.static_range(PARTS):
        column = (left + part * PART).to(tl.uint32)
        is_real = tl.full(row.shape, True, tl.int1)
        if IS_RAGGED:
            # Past the end, a thread takes the last run with a scale of zero.
            column, is_real = tl.minimum(column, WIDTH - RUN), column < WIDTH
        column = column.to(tl.int64)
        runs = ()
        for below in tl.static_range(0, ROWS, 8):
            run = _load_run(
                matrix, row + below, column, is_real, dtype,
                WIDTH, BLOCK, SCALING, SCALE_TYPE, SPACING, MIDDLE,
            )  # fmt: skip
            runs += (run,)
        parts += ((runs, column),)
    return parts


@triton.jit
def _load_tokens(tokens, column):
    words = ()
    for word in tl.static_range(0, RUN, CODES_PER_WORD):
        across = ()
        for index in tl.static_range(len(tokens)):
            across += (ptx.load_words(tokens[index] + column + word),)
        words += (across,)
    return words


@triton.jit
def _decode(run, WORD: tl.constexpr, table, dtype: tl.constexpr, LEVELS: tl.constexpr):
    """The weights of a run's word, as four pairs."""
    words, blocks = run
    scale, offset = blocks[WORD * len(blocks) // 4]
    levels = look_up(words[WORD], table, LEVELS, dtype)
    pairs = ()
    for index in tl.static_range(4):
        pairs += (ptx.multiply_add(levels[index], scale, offset, dtype),)
    return pairs


@triton.jit
def _accumulate(sums, parts, tokens, table, dtype: tl.constexpr, LEVELS: tl.constexpr):
    """`tokens` point to each tile's first column, and `sums` are [rows' tile][tokens' tile]."""
    for part in tl.static_range(len(parts)):
        runs, column = parts[part]
        inputs = _load_tokens(tokens, column)
        for word in tl.static_range(RUN // CODES_PER_WORD):
            added = ()
            for down in tl.static_range(len(sums)):
                upper = _decode(runs[2 * down], word, table, dtype, LEVELS)
                lower = _decode(runs[2 * down + 1], word, table, dtype, LEVELS)
                across = ()
                for index in tl.static_range(len(tokens)):
                    old = sums[down][index]
                    across += (
                        ptx.multiply_fragments(upper, lower, inputs[word][index], old, dtype),
                    )
                added += (across,)
            sums = added
    return sums


@triton.jit
def multiply_band(
    input, matrix, first_row, first_token, last_token,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, SCALING: tl.constexpr, SCALE_TYPE: tl.constexpr,
    TABLE: tl.constexpr, LEVELS: tl.constexpr, SPACING: tl.constexpr, MIDDLE: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, WARPS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Returns each warp's sums of each tile."""
    dtype: tl.constexpr = input.dtype.element_ty
    STEP: tl.constexpr = PART * PARTS * WARPS
    IS_RAGGED: tl.constexpr = WIDTH // STEP * STEP < WIDTH
    thread = tl.arange(0, WARPS * WARP)
    line = thread % WARP // 4
    row = first_row + line
    left = thread // WARP * (PARTS * PART) + thread % 4 * RUN
    # The assembler would load a constant again for each use, so it must not know this zero.
    zero = (row >> 32).to(tl.int32)
    table = ()
    for index in tl.static_range(len(TABLE)):
        table += (zero + TABLE[index],)
    tokens = ()
    across = ()
    sums = ()
    zeros = tl.zeros(thread.shape, tl.float32)
    for start in tl.static_range(0, TOKENS, TILE_TOKENS):
        # Spare tokens repeat the last: masks would cost more.
        tokens += (input + tl.minimum(first_token + start + line, last_token) * WIDTH,)
        across += ((zeros, zeros, zeros, zeros),)
    for _ in tl.static_range(0, ROWS, TILE_ROWS):
        sums += (across,)

    for step in tl.range(0, WIDTH, STEP, num_stages=1):
        parts = _load_step(
            matrix, row, left + step, dtype,
            WIDTH, BLOCK, SCALING, SCALE_TYPE, SPACING, MIDDLE, ROWS, PARTS, IS_RAGGED,
        )  # fmt: skip
        sums = _accumulate(sums, parts, tokens, table, dtype, LEVELS)
    return sums


@triton.jit
def places_of_sums(thread):
    """The row and the token within a tile, of what `ptx.add_warps` gives each thread."""
    return thread // 16 + thread // 2 % 2 * 8, thread // 4 % 4 * 2 + thread % 2
