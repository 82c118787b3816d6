"""The core's random numbers, stochastic rounding and momentum codes, on rows of a strip."""

import triton
import triton.language as tl

from halfbyte._triton.table import BLOCK, ORIGIN, STEP, STRIP, pointer
from halfbyte.optim._tensor import job, rounding

SPAN = tl.constexpr(job.SPAN_VALUES)
LEAST_ROOT = tl.constexpr(job.LEAST_ROOT)
NEGLIGIBLE = tl.constexpr(rounding.NEGLIGIBLE)
FOR_MOMENTUM, FOR_WEIGHTS = tl.constexpr(rounding.MOMENTUM), tl.constexpr(rounding.WEIGHTS)
BLOCKS = tl.constexpr(STRIP.value // BLOCK.value)


@triton.jit
def next_step(entry):
    return tl.load(pointer(entry + STEP, tl.int64)) + 1


@triton.jit
def correction(step, log_decay):
    """1 − decay^step. Near zero a series keeps the digits that the subtraction would lose."""
    x = step.to(tl.float32) * log_decay
    return tl.where(x > -0.05, -x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24))), 1 - tl.exp(x))


@triton.jit
def flush(values):
    return tl.where(tl.abs(values) > NEGLIGIBLE, values, 0.0)


@triton.jit
def nearest(values):
    """The nearest integers, with ties to even."""
    return ((values + 12582912.0) - 12582912.0).to(tl.int32)


@triton.jit
def _branch(source, key):
    """Output `key` of a SplitMix64 generator."""
    x = source + (key + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def noise_source(entry, PURPOSE: tl.constexpr):
    step = next_step(entry)
    return _branch(_branch(tl.load(entry + ORIGIN).to(tl.uint64), step), step * 0 + PURPOSE)


@triton.jit
def noise(source, starts):
    """Sixteen random bits a value, for rows that start at these values of the whole parameter."""
    blocks = starts + BLOCK * tl.arange(0, BLOCKS)[None, :]
    draw = _branch(source, blocks & -SPAN)
    place = (blocks & SPAN - 1).to(tl.int32)[:, :, None] + tl.arange(0, BLOCK)[None, None, :]
    offset = (draw & 0xFFFF).to(tl.int32)[:, :, None]
    stride = (draw >> 32 & 0xFFFF).to(tl.int32)[:, :, None]
    return tl.reshape(offset + stride * place & 0xFFFF, (starts.shape[0], STRIP))


@triton.jit
def descend(pointers, inside, update, decay, source, starts):
    """Decays weights and subtracts the update. Sixteen-bit ones are rounded stochastically."""
    dtype: tl.constexpr = pointers.dtype.element_ty
    values = tl.load(pointers, inside, 0.0).to(tl.float32)
    values -= values * decay + update
    if dtype == tl.bfloat16:
        bits = values.to(tl.int32, bitcast=True) + noise(source, starts) >> 16
        values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    elif dtype == tl.float16:
        magnitude = tl.minimum(tl.abs(values), 65504.0)
        # Subnormals are spaced as the lowest normals are, so they are rounded among those.
        lift = tl.where(magnitude < 2.0**-14, 2.0**-14, 0.0)
        bits = (magnitude + lift).to(tl.int32, bitcast=True) + (noise(source, starts) >> 3) & -8192
        rounded = bits.to(tl.float32, bitcast=True) - lift
        values = tl.where(values < 0, -rounded, rounded).to(tl.float16)
    tl.store(pointers, values, inside)


@triton.jit
def _within(starts, has_row, left, width, PER_ITEM: tl.constexpr):
    """The places and the mask of items that each stand for so many values of a strip."""
    item = tl.arange(0, STRIP // PER_ITEM)[None, :]
    return starts // PER_ITEM + item, has_row & (item < (width - left) // PER_ITEM)


@triton.jit
def read_codes(codes, scales, starts, has_row, left, width, BITS: tl.constexpr):
    """The momentum of rows that start at `starts`, from column `left` on."""
    place, inside = _within(starts, has_row, left, width, 8 // BITS)
    if BITS == 8:
        levels = tl.load(codes + place, inside, 0).to(tl.int8, bitcast=True)
    else:
        pairs = tl.load(codes + place, inside, 0).to(tl.int32)
        levels = tl.join(pairs & 15, pairs >> 4) - 8
    block, has_block = _within(starts, has_row, left, width, BLOCK)
    blocks = tl.reshape(levels, (starts.shape[0], BLOCKS, BLOCK)).to(tl.float32)
    return tl.reshape(
        blocks * tl.load(scales + block, has_block, 0.0)[:, :, None], (starts.shape[0], STRIP)
    )


@triton.jit
def write_codes(codes, scales, values, numbers, starts, has_row, left, width, BITS: tl.constexpr):
    """The inverse of `read_codes`. Without random `numbers`, it rounds to the nearest code."""
    TOP: tl.constexpr = (1 << BITS - 1) - 1
    blocks = tl.reshape(values, (starts.shape[0], BLOCKS, BLOCK))
    largest = tl.max(tl.abs(blocks), 2)
    matters = largest > NEGLIGIBLE
    inverse = tl.where(matters, TOP / tl.maximum(largest, NEGLIGIBLE), 0.0)
    exact = tl.reshape(blocks * inverse[:, :, None], (starts.shape[0], STRIP))
    if numbers is None:
        levels = nearest(exact)
    else:
        levels = ((exact * 65536 + (8 * 65536 + 0.5)).to(tl.int32) + numbers >> 16) - 8
    levels = tl.minimum(levels, TOP)
    place, inside = _within(starts, has_row, left, width, 8 // BITS)
    if BITS == 8:
        tl.store(codes + place, levels.to(tl.uint8), inside)
    else:
        low, high = tl.split(tl.reshape(levels + 8, (starts.shape[0], STRIP // 2, 2)))
        tl.store(codes + place, (low | high << 4).to(tl.uint8), inside)
        largest = tl.where(matters, largest, 1e-12)
    block, has_block = _within(starts, has_row, left, width, BLOCK)
    tl.store(scales + block, largest / TOP, has_block)
