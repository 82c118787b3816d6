"""The operations that Triton's interpreter lacks: bf16 arithmetic, and two PTX instructions.

Each has a form for the GPU and an equivalent for the interpreter. No other code differs.
"""

import os

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")


@triton.jit
def narrow(values, dtype: tl.constexpr):
    """Rounds f32 to nearest, where the interpreter would truncate."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = values.to(tl.int32, bitcast=True)
        bits = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return bits.to(tl.int16).to(dtype, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def _widen(values):
    if values.dtype == tl.bfloat16:
        return (values.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)


@triton.jit
def multiply_add(values, scales, offsets):
    """In the values' type, with one rounding. `offsets` may be None."""
    if INTERPRETED:
        exact = _widen(values) * _widen(scales)
        if offsets is not None:
            exact += _widen(offsets)
        return narrow(exact, values.dtype)
    elif offsets is None:
        return values * scales
    else:
        return values * scales + offsets


@triton.jit
def dot(left, right, sums):
    """Adds a product to f32 sums. Operands in f32 keep their digits, which TF32 would drop."""
    if INTERPRETED:
        return tl.dot(_widen(left), _widen(right), sums)
    elif left.dtype == tl.float32:
        return tl.dot(left, right, sums, input_precision="tf32x3")
    else:
        return tl.dot(left, right, sums)


@triton.jit
def permute_bytes(low, high, selectors):
    """PTX's `prmt`: each of the four lowest nibbles picks a byte of two words. If the nibble's
    top bit is set, the byte's own top bit fills it."""
    if INTERPRETED:
        source = low.to(tl.int64) & 0xFFFFFFFF | high.to(tl.int64) << 32
        picked = source * 0
        for place in tl.static_range(4):
            nibble = (selectors + picked * 0) >> 4 * place
            byte = source >> 8 * (nibble & 7) & 0xFF
            picked |= tl.where(nibble & 8 != 0, (byte >> 7) * 0xFF, byte) << 8 * place
        return picked.to(tl.int32)
    else:
        operands = [low, high, selectors]
        instruction: tl.constexpr = "prmt.b32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(instruction, "=r,r,r,r", operands, tl.int32, True, 1)


@triton.jit
def split_halves(words, dtype: tl.constexpr):
    """The two 16-bit floats of each word, along a new last axis. On a GPU this costs nothing."""
    if INTERPRETED:
        low = words.to(tl.int16)
        high = (words >> 16).to(tl.int16)
    else:
        instruction: tl.constexpr = "mov.b32 {$0, $1}, $2;"
        low, high = tl.inline_asm_elementwise(
            instruction, "=h,=h,r", [words], (tl.int16, tl.int16), True, 1
        )
    return tl.join(low.to(dtype, bitcast=True), high.to(dtype, bitcast=True))
