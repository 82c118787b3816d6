"""Rounds a W4A4 layer's input to NVFP4, and leaves it decoded in the type of the product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte._triton import checks
from halfbyte._triton.launching import aligned, count_tiles, kernel, launch
from halfbyte._triton.primitives import narrow
from halfbyte.nn import _tensor_matrix

BLOCK = tl.constexpr(16)
TILE_BLOCKS = tl.constexpr(128)


@triton.jit
def _round_float(magnitudes, LEAST: tl.constexpr, DIGITS: tl.constexpr):
    """To the nearest float with so many stored digits, whose least normal is LEAST."""
    power = tl.maximum(magnitudes, LEAST).to(tl.int32, bitcast=True) & 0xFF << 23
    # Adding this pushes the unwanted digits out.
    shift = (power + (23 - DIGITS << 23)).to(tl.float32, bitcast=True)
    return (magnitudes + shift) - shift


@kernel()
def round_input(input, output, blocks: tl.int64, scale):
    block = tl.program_id(0).to(tl.int64) * TILE_BLOCKS + tl.arange(0, TILE_BLOCKS)[:, None]
    place = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(input + place, block < blocks, 0.0).to(tl.float32)
    largest = tl.max(tl.abs(values), 1)[:, None]
    ideal = tl.clamp(tl.div_rn(largest, 6 * scale), 2.0**-9, 448.0)
    step = _round_float(ideal, 2.0**-6, 3) * scale
    magnitudes = tl.minimum(tl.div_rn(tl.abs(values), step), 6.0, tl.PropagateNan.ALL)
    rounded = _round_float(magnitudes, 1.0, 1) * tl.where(values < 0, -step, step)
    tl.store(output + place, narrow(rounded, output.dtype.element_ty), block < blocks)


def can_round(input: Tensor, dtype: torch.dtype) -> bool:
    return checks.is_sound("W4A4's input", _trial, input.device, input.dtype, dtype)


def round_to_nvfp4(input: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    output = input.new_empty(input.shape, dtype=dtype)
    blocks = input.numel() // BLOCK.value
    grid = (count_tiles(blocks, TILE_BLOCKS.value),)
    launch(round_input, grid, aligned(input), output, blocks, scale)
    return output


def _trial(device: torch.device, input_type: torch.dtype, dtype: torch.dtype) -> None:
    input = (checks.sample(device, 3, 1040) ** 3).to(input_type)
    expected = _tensor_matrix.round_to_nvfp4(input, 0.01)
    checks.check_close(round_to_nvfp4(input, 0.01, dtype), expected, 0.01)
