"""Decodes a 4-bit matrix, or a stack of them, in one launch for the library's product."""

import functools

import torch
import triton.language as tl
from torch import Tensor

from halfbyte._triton import checks, weights
from halfbyte._triton.launching import Launcher, aligned, count_tiles, kernel
from halfbyte._triton.primitives import narrow
from halfbyte._triton.weights import CODES_PER_WORD, UNIT, read_words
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
    source = storage, highs, lows, high_units, low_units
    values = read_words(source, levels, first, count, BLOCK, SCALING, SCALE_TYPE)
    values = narrow(tl.clamp(values, -limit, limit), output.dtype.element_ty)
    tl.store(output + matrix * count + first + field, values, first + field < count)


def try_decoding(storage: Tensor, spec: Spec, dtype: torch.dtype) -> Tensor | None:
    """Nothing, after a warning, if the kernel does not take the matrix or it does not fit."""
    format = spec.encoding.format
    if _layout.layout(spec).bits != 4:
        checks.decline("layers", f"takes only 4-bit formats, and not {format}")
        return None
    miniature = weights.arguments(spec).miniature
    if not checks.is_sound(f"decoding {format}", _trial, storage.device, miniature, dtype):
        return None
    try:
        return decode(storage, spec, dtype)
    except torch.OutOfMemoryError:
        checks.decline("layers", "found no memory for a decoded matrix")
        return None


def decode(storage: Tensor, spec: Spec, dtype: torch.dtype) -> Tensor:
    stack = storage.shape[:-1]
    output = storage.new_empty((*stack, spec.rows, spec.columns), dtype=dtype)
    launch, tiles, levels, numbers = _plan(spec, dtype, storage.device)
    launch((tiles, stack.numel()), aligned(storage), levels, output, *numbers)
    return output


@functools.lru_cache(maxsize=1 << 12)
def _plan(
    spec: Spec, dtype: torch.dtype, device: torch.device
) -> tuple[Launcher, int, Tensor, tuple[float, ...]]:
    offsets, constants, _ = weights.arguments(spec)
    count = spec.rows * spec.columns
    multiple = 1 if count % CODES_PER_WORD.value else CODES_PER_WORD.value
    return (
        Launcher(decode_weights, device, **constants, MULTIPLE=multiple),
        count_tiles(count, TILE_WORDS.value * CODES_PER_WORD.value),
        _layout.levels(spec, device),
        (count, torch.finfo(dtype).max, *offsets),
    )


def _trial(device: torch.device, spec: Spec, dtype: torch.dtype) -> None:
    storage, expected = weights.sample(spec, device)
    checks.check_close(decode(storage, spec, dtype), expected, max(torch.finfo(dtype).eps, 1e-6))
