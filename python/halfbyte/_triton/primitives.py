"""The operations that Triton's interpreter lacks: bf16 arithmetic, and PTX.

Each has a form for the GPU and an equivalent for the interpreter. No other code differs.
"""

import os

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")

if INTERPRETED:
    from halfbyte._triton import emulation as ptx
else:
    from halfbyte._triton import ptx  # type: ignore[no-redef]

__all__ = ["dot", "narrow", "ptx"]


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
def dot(left, right, sums):
    """Adds a product to f32 sums. Operands in f32 keep their digits, which TF32 would drop."""
    if INTERPRETED:
        return tl.dot(_widen(left), _widen(right), sums)
    elif left.dtype == tl.float32:
        return tl.dot(left, right, sums, input_precision="tf32x3")
    else:
        return tl.dot(left, right, sums)
