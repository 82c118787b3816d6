"""Turns a word of 4-bit codes into four pairs of 16-bit levels, without leaving registers.

There are three ways, the cheapest first: for evenly spaced levels, for a sign and a magnitude, and
for any table.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from halfbyte._triton.primitives import ptx
from halfbyte.nn import _layout
from halfbyte.nn._spec import Spec

# With these factors on the levels, an E4M3 byte needs only a shift to become a scale.
E4M3_GAINS = {torch.float16: 2.0**8, torch.bfloat16: 2.0**120}
# From these numbers on, each type counts in ones, so its low byte can be a code.
BASES = {torch.float16: 1024.0, torch.bfloat16: 128.0}
MIDDLE_CODE = 8


@triton.jit
def look_up(words, table, LEVELS: tl.constexpr, dtype: tl.constexpr):
    """Even levels count steps from the middle code."""
    pairs = ()
    for half in tl.static_range(2):
        if LEVELS == "even":
            evens = words & 0x0F0F0F0F
            odds = words >> 4 & 0x0F0F0F0F
            codes = ptx.permute_bytes(evens, odds, 0x5140 + 0x2222 * half)
            for pair in tl.static_range(2):
                counted = ptx.permute_bytes(codes, table[0], 0x5150 + 0x0202 * pair)
                pairs += (ptx.multiply_add(counted, table[1], table[2], dtype),)
        else:
            selectors = (words & 0x77777777) >> 16 * half
            low = ptx.permute_bytes(table[0], table[1], selectors)
            high = ptx.permute_bytes(table[4], table[5], selectors)
            # A byte of ones for each code from 8 on.
            is_upper = ptx.permute_bytes(words << 4, words, 0xD9C8 + 0x2222 * half)
            if LEVELS == "signed":
                high |= is_upper & -0x7F7F7F80
            else:
                low = low & ~is_upper | ptx.permute_bytes(table[2], table[3], selectors) & is_upper
                high = (
                    high & ~is_upper | ptx.permute_bytes(table[6], table[7], selectors) & is_upper
                )
            pairs += (ptx.permute_bytes(low, high, 0x5140), ptx.permute_bytes(low, high, 0x7362))
    return pairs


def describe(spec: Spec, dtype: torch.dtype) -> dict[str, Any]:
    """The kernel's constants. A level is `look_up`'s times SPACING, plus MIDDLE.

    TABLE has the levels' low bytes and then their high ones. For even levels it has three pairs:
    the type's base, one, and what takes the base plus the middle code to zero.
    """
    levels = _layout.levels(spec, torch.device("cpu"))
    spacing = (levels[15] - levels[0]).item() / 15
    if (levels.diff() - spacing).abs().max() < 1e-6:
        numbers = levels.new_tensor([BASES[dtype], 1, -BASES[dtype] - MIDDLE_CODE])
        table = _words(numbers.to(dtype).repeat_interleave(2))
        middle = levels[MIDDLE_CODE].item()
        return {"TABLE": table, "LEVELS": "even", "SPACING": spacing, "MIDDLE": middle}
    is_signed = levels[8:].equal(-levels[:8]) and levels[:8].min() >= 0
    if _layout.layout(spec).scaling == "e4m3":
        levels = levels * E4M3_GAINS[dtype]
    table = _words(levels.to(dtype).view(torch.uint8).view(16, 2).T.flatten())
    kind = "signed" if is_signed else "table"
    return {"TABLE": table, "LEVELS": kind, "SPACING": 1.0, "MIDDLE": 0.0}


def _words(values: torch.Tensor) -> tuple[int, ...]:
    return tuple(values.view(torch.int32).tolist())
