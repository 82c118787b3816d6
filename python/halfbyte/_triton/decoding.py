"""Decodes a 4-bit matrix, or a stack of them, in one launch for the library's product."""

import torch
import triton.language as tl
from torch import Tensor

from halfbyte._triton import checks, weights
from halfbyte._triton.launching import aligned, count_tiles, kernel, launch
from halfbyte._triton.primitives import narrow
from halfbyte._triton.weights import (
    CODES_PER_WORD,
    SUPER_BLOCK,
    UNIT,
    factor_of,
    load_scales,
    words_of,
)
from halfbyte.nn import _layout
from halfbyte.nn._spec import Spec

TILE_WORDS = tl.constexpr(512)


@kernel()
def decode_weights(
    storage, levels, output, count: tl.int64, limit,
    highs: tl.int64, lows: tl.int64, high_units: tl.int64, low_units: tl.int64, stride: tl.int64,
    BLOCK: tl.constexpr, SCALING: tl.constexpr, SCALE_TYPE: tl.constexpr, MULTIPLE: tl.constexpr,
):  # fmt: skip
    """Each matrix is a flat run of `count` weights, which divides by MULTIPLE."""
    count = count // MULTIPLE * MULTIPLE
    matrix = tl.program_id(1).to(tl.int64)
    storage += matrix * stride * UNIT
    word = tl.program_id(0).to(tl.int64) * TILE_WORDS + tl.arange(0, TILE_WORDS)[:, None]
    field = tl.arange(0, CODES_PER_WORD)[None, :]
    first = word * CODES_PER_WORD
    codes = tl.load(words_of(storage) + word, first < count, 0) >> 4 * field & 15
    # Usually the codes of a word share their block.
    place = first if BLOCK % 8 == 0 else first + field
    scales, offsets = load_scales(
        storage, highs, lows, high_units, low_units, place // BLOCK, place // SUPER_BLOCK,
        place < count, place < count, SCALING, SCALE_TYPE,
    )  # fmt: skip
    values = tl.load(levels + codes) * (scales * factor_of(storage)) + offsets
    values = narrow(tl.clamp(values, -limit, limit), output.dtype.element_ty)
    tl.store(output + matrix * count + first + field, values, first + field < count)


def can_decode(spec: Spec, dtype: torch.dtype, device: torch.device) -> bool:
    format = spec.encoding.format
    if _layout.layout(spec).bits != 4:
        checks.decline("layers", f"takes only 4-bit formats, and not {format}")
        return False
    miniature = weights.arguments(spec).miniature
    return checks.is_sound(f"decoding {format}", _trial, device, miniature, dtype)


def decode(storage: Tensor, spec: Spec, dtype: torch.dtype) -> Tensor:
    output = storage.new_empty(*storage.shape[:-1], spec.rows, spec.columns, dtype=dtype)
    offsets, constants, _ = weights.arguments(spec)
    count = spec.rows * spec.columns
    tiles = count_tiles(count, TILE_WORDS.value * CODES_PER_WORD.value)
    launch(
        decode_weights,
        (tiles, output.numel() // count),
        aligned(storage),
        _layout.levels(spec, storage.device),
        output,
        count,
        torch.finfo(dtype).max,
        *offsets,
        **constants,
        MULTIPLE=1 if count % CODES_PER_WORD.value else CODES_PER_WORD.value,
    )
    return output


def _trial(device: torch.device, spec: Spec, dtype: torch.dtype) -> None:
    storage, expected = weights.sample(spec, device)
    checks.check_close(decode(storage, spec, dtype), expected, max(torch.finfo(dtype).eps, 1e-6))
