"""Turns words of 4-bit codes into 16-bit levels without leaving registers.

There are three ways, the cheapest first: for evenly spaced levels, for a sign and a magnitude, and
for any table.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte._triton.primitives import multiply_add, narrow, permute_bytes, split_halves
from halfbyte.nn import _layout
from halfbyte.nn._spec import Spec

# A copy of the table for each row of a warp makes the compiler keep it in registers.
COPIES = tl.constexpr(8)
# With these factors on the levels, an E4M3 byte needs only a shift to become a scale.
E4M3_GAINS = {torch.float16: 2.0**8, torch.bfloat16: 2.0**120}
# From these numbers on, each type counts in ones, so its low byte can be a code.
BF16_BASE, F16_BASE = tl.constexpr(128.0), tl.constexpr(1024.0)
MIDDLE_CODE = tl.constexpr(8)


@triton.jit
def load_table(table, ROWS: tl.constexpr):
    """Eight words: the levels' low bytes, and then their high ones.

    Triton decodes in the registers of a product only if each thread takes whole words of codes,
    which it decides by the narrowest load. So these go byte by byte.
    """
    copy = table + tl.arange(0, ROWS)[None, :, None] % COPIES * 32
    words = ()
    for index in tl.static_range(8):
        word = tl.load(copy + 4 * index).to(tl.int32)
        for byte in tl.static_range(1, 4):
            word |= tl.load(copy + 4 * index + byte).to(tl.int32) << 8 * byte
        words += (word,)  # type: ignore[assignment]
    return words


@triton.jit
def _four_levels(words, table, HALF: tl.constexpr, LEVELS: tl.constexpr):
    """Those of each word's lower or upper half, in two words."""
    if LEVELS == "even":
        codes = permute_bytes(words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F, 0x5140 + 0x2222 * HALF)
        return permute_bytes(codes, table[4], 0x4140), permute_bytes(codes, table[4], 0x4342)
    else:
        selectors = (words & 0x77777777) >> 16 * HALF
        low = permute_bytes(table[0], table[1], selectors)
        high = permute_bytes(table[4], table[5], selectors)
        # A byte of ones for each code from 8 on.
        upper = permute_bytes(words << 4, words, 0xD9C8 + 0x2222 * HALF)
        if LEVELS == "signed":
            high |= upper & -0x7F7F7F80
        else:
            low = select_bits(upper, permute_bytes(table[2], table[3], selectors), low)
            high = select_bits(upper, permute_bytes(table[6], table[7], selectors), high)
        return permute_bytes(low, high, 0x5140), permute_bytes(low, high, 0x7362)


@triton.jit
def select_bits(mask, where_set, elsewhere):
    return where_set & mask | elsewhere & ~mask


@triton.jit
def look_up(words, table, dtype: tl.constexpr, LEVELS: tl.constexpr):
    """Each word's eight levels, along new axes. Even ones count steps from the middle code."""
    first, second = _four_levels(words, table, 0, LEVELS)
    third, fourth = _four_levels(words, table, 1, LEVELS)
    levels = split_halves(tl.join(tl.join(first, third), tl.join(second, fourth)), dtype)
    if LEVELS == "even":
        middle = (BF16_BASE if dtype == tl.bfloat16 else F16_BASE) + MIDDLE_CODE
        one, offset = tl.full((), 1.0, tl.float32), tl.full((), -middle, tl.float32)
        levels = multiply_add(levels, narrow(one, dtype), narrow(offset, dtype))
    return levels


@functools.lru_cache(maxsize=1 << 12)
def describe(spec: Spec, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, dict[str, Any]]:
    """The table and the kernel's constants. A level is `look_up`'s times SPACING, plus MIDDLE."""
    constants = {"LEVELS": "table", "SPACING": 1.0, "MIDDLE": 0.0}
    if dtype is torch.float32:
        return _layout.levels(spec, device), constants
    levels = _layout.levels(spec, torch.device("cpu"))
    spacing = (levels[15] - levels[0]).item() / 15
    if (levels.diff() - spacing).abs().max() < 1e-6:
        constants = {
            "LEVELS": "even",
            "SPACING": spacing,
            "MIDDLE": levels[MIDDLE_CODE.value].item(),
        }
        levels = torch.full_like(levels, (BF16_BASE if dtype is torch.bfloat16 else F16_BASE).value)
    elif levels[8:].equal(-levels[:8]) and levels[:8].min() >= 0:
        constants["LEVELS"] = "signed"
    if _layout.layout(spec).scaling == "e4m3":
        levels = levels * E4M3_GAINS[dtype]
    planes = levels.to(dtype).view(torch.uint8).view(16, 2).T
    return planes.flatten().repeat(COPIES.value).to(device), constants
