"""How kernels find and read the blocks of an untiled 4-bit matrix. `nn._layout` defines them."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte._triton import checks
from halfbyte.nn import _layout
from halfbyte.nn._spec import Spec
from halfbyte.nn._tensor_matrix import TensorMatrix, to_bytes

# Offsets are passed in these units, which tells the compiler how they are aligned.
UNIT = tl.constexpr(_layout.ALIGNMENT)
SUPER_BLOCK = tl.constexpr(_layout.SUPER_BLOCK)
CODES_PER_WORD = tl.constexpr(8)
SCALE_TYPES = {
    torch.uint8: tl.uint8,
    torch.int8: tl.int8,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
}


class Arguments(NamedTuple):
    """What a kernel is told of a matrix."""

    # Of the highs, the lows, their units, and a stack's next matrix.
    offsets: list[int]
    constants: dict[str, Any]
    # A matrix of few rows that takes the same binaries.
    miniature: Spec


@functools.lru_cache(maxsize=1 << 12)
def arguments(spec: Spec) -> Arguments:
    layout = _layout.layout(spec)
    starts = {name: span.start for name, (span, _) in layout.sections.items()}
    offsets = [starts.get(name, 0) for name in ("highs", "lows", "high_units", "low_units")]
    constants = {
        "BLOCK": layout.block,
        "SCALING": layout.scaling,
        "SCALE_TYPE": SCALE_TYPES[layout.sections["highs"][1]],
    }
    # The remainder decides how wide the decoder's stores are.
    rows = min(spec.rows, 72 + spec.rows % CODES_PER_WORD.value)
    miniature = dataclasses.replace(spec, rows=rows, input_scale=None)
    return Arguments([n // UNIT.value for n in [*offsets, layout.nbytes]], constants, miniature)


def sample(spec: Spec, device: torch.device, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Random weights for a trial: their bytes, and what PyTorch decodes from those."""
    values = checks.sample(torch.device("cpu"), spec.rows, spec.columns, seed=seed)
    packed, _ = spec.encoding.encode(values.to(spec.source_dtype))
    storage = to_bytes(spec, packed).to(device)
    return storage, TensorMatrix(spec, storage).read(0, spec.rows)


@triton.jit
def section(storage, offset, dtype: tl.constexpr):
    return (storage + offset.to(tl.int64) * UNIT).to(tl.pointer_type(dtype))


@triton.jit
def words_of(storage):
    return (storage + UNIT).to(tl.pointer_type(tl.int32))


@triton.jit
def factor_of(storage):
    """NVFP4's global scale. It is 1 in other formats."""
    return tl.load(storage.to(tl.pointer_type(tl.float32)))


@triton.jit
def _load_unit(storage, offset, index, mask):
    """A half, by way of its word: Triton loads nothing narrower ahead of its use."""
    word = tl.load(section(storage, offset, tl.int32) + (index >> 1), mask, 0)
    half = (word >> 16 * (index & 1).to(tl.int32)).to(tl.int16)
    return half.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def load_scales(
    storage, highs, lows, high_units, low_units, block, super_block, mask,
    SCALING: tl.constexpr, SCALE_TYPE: tl.constexpr,
):  # fmt: skip
    """The scales and the offsets of these blocks in f32, without NVFP4's global scale."""
    high = tl.load(section(storage, highs, SCALE_TYPE) + block, mask, 0)
    if SCALING == "e4m3":
        # Shifted into a half, the byte reads as a 256th of its value. sm_80 has no E4M3.
        scales = (high.to(tl.int16) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif SCALING == "e8m0":
        scales = tl.maximum(high.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        scales = high.to(tl.float32)
    offsets = tl.zeros_like(scales)
    if SCALING == "range" or SCALING == "affine" or SCALING == "nested range":
        offsets = tl.load(section(storage, lows, SCALE_TYPE) + block, mask, 0).to(tl.float32)
    if SCALING == "range":
        scales -= offsets
    if SCALING == "nested" or SCALING == "nested range":
        scales *= _load_unit(storage, high_units, super_block, mask)
    if SCALING == "nested range":
        offsets *= -_load_unit(storage, low_units, super_block, mask)
    return scales, offsets


@triton.jit
def read_words(
    matrix, levels, first, end, BLOCK: tl.constexpr, SCALING: tl.constexpr, SCALE_TYPE: tl.constexpr
):
    """The eight weights from each place in the column `first`, in f32. From `end` on they are 0."""
    storage, highs, lows, high_units, low_units = matrix
    field = tl.arange(0, CODES_PER_WORD)[None, :]
    codes = tl.load(words_of(storage) + first // CODES_PER_WORD, first < end, 0) >> 4 * field & 15
    # Usually the codes of a word share their block.
    place = first if BLOCK % 8 == 0 else first + field
    scales, offsets = load_scales(
        storage, highs, lows, high_units, low_units, place // BLOCK, place // SUPER_BLOCK,
        place < end, SCALING, SCALE_TYPE,
    )  # fmt: skip
    return tl.load(levels + codes) * (scales * factor_of(storage)) + offsets
