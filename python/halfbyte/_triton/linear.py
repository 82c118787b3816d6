"""The product of a few tokens with 4-bit weights, which are decoded in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte import _backend
from halfbyte._encoding import Encoding
from halfbyte._triton import on
from halfbyte.nn._spec import Spec
from halfbyte.nn._tensor_matrix import TensorMatrix, to_bytes

TILE_ROWS, TILE_WORDS = 8, 128
CODES_PER_WORD = tl.constexpr(8)
# The other formats have evenly spaced levels, and floats for scales.
LEVEL_KINDS = {"nvfp4": "e2m1", "mxfp4": "e2m1", "nf4": "table"}
SCALE_KINDS = {"nvfp4": "e4m3", "mxfp4": "e8m0"}


@triton.jit
def _as_half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def product(
    input, words, highs, lows, levels, output, tokens, rows, width, factor,
    BLOCK: tl.constexpr, LEVELS: tl.constexpr, SCALES: tl.constexpr, HAS_LOWS: tl.constexpr,
    ROWS: tl.constexpr, WORDS: tl.constexpr,
):  # fmt: skip
    """`width` and BLOCK count words. Programs that share weights run together, to share reads."""
    token, band = tl.program_id(0) % tokens, tl.program_id(0) // tokens
    row = band.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros((ROWS, WORDS), tl.float32)
    for left in range(0, width, WORDS):
        word = left + tl.arange(0, WORDS)
        inside, place = (
            (row[:, None] < rows) & (word[None, :] < width),
            row[:, None] * width + word[None, :],
        )
        packed = tl.load(words + place, inside, 0)
        dot, total = tl.zeros((ROWS, WORDS), tl.float32), tl.zeros((WORDS,), tl.float32)
        for field in tl.static_range(CODES_PER_WORD):
            x = tl.load(input + (token * width + word) * CODES_PER_WORD + field, word < width, 0.0)
            code, x = (packed >> 4 * field) & 15, x.to(tl.float32)
            if LEVELS == "e2m1":
                # Placed across a half's exponent and digits, a code reads as 2⁻¹⁴ of itself.
                level = _as_half((code & 7) << 9 | (code & 8) << 12)
            elif LEVELS == "table":
                level = tl.load(levels + code)
            else:
                level = code.to(tl.float32)
            dot += level * x[None, :]
            total += x
        high = tl.load(highs + place // BLOCK, inside, 0)
        if SCALES == "e4m3":
            dot, high = dot * 2.0**22, _as_half(high.to(tl.int32) << 7)
        elif SCALES == "e8m0":
            exponent = tl.maximum(high.to(tl.int32) << 23, 1 << 22)
            dot, high = dot * 2.0**14, exponent.to(tl.float32, bitcast=True)
        elif LEVELS == "even":
            dot = (
                dot * ((tl.load(levels + 15) - tl.load(levels)) / 15)
                + tl.load(levels) * total[None, :]
            )
        if HAS_LOWS:
            low = tl.load(lows + place // BLOCK, inside, 0.0).to(tl.float32)
            sums += dot * (high.to(tl.float32) - low) + low * total[None, :]
        else:
            sums += dot * high.to(tl.float32)
    tl.store(output + token * rows + row, tl.sum(sums, 1) * tl.load(factor), row < rows)


def suits(matrix: TensorMatrix, input: Tensor) -> bool:
    """Triton compiles a kernel for each of these cases, so each has a trial of its own."""
    if matrix.bits != 4 or (matrix.columns | matrix.block) % CODES_PER_WORD.value:
        return False
    format, ends = matrix.encoding.format, matrix.encoding.config.get("range")
    block = min(matrix.block, 1024)
    case = format, ends, block, matrix.highs.dtype, input.dtype, min(len(input), 2)
    return _backend.is_sound(f"{format} layers", _trial, input.device, *case)


def multiply(matrix: TensorMatrix, input: Tensor) -> Tensor:
    output = input.new_empty(len(input), matrix.rows, dtype=torch.float32)
    lows = matrix.highs if matrix.lows is None else matrix.lows
    weights = matrix.codes.view(torch.int32), matrix.highs, lows, matrix.levels
    sizes = len(input), matrix.rows, matrix.columns // CODES_PER_WORD.value
    with on(input.device):
        product[len(input) * -(-matrix.rows // TILE_ROWS),](
            input.contiguous(),
            *weights,
            output,
            *sizes,
            matrix.factor,
            BLOCK=matrix.block // CODES_PER_WORD.value,
            LEVELS=LEVEL_KINDS.get(matrix.encoding.format, "even"),
            SCALES=SCALE_KINDS.get(matrix.encoding.format, "float"),
            HAS_LOWS=matrix.lows is not None,
            ROWS=TILE_ROWS,
            WORDS=TILE_WORDS,
        )
    return output


def _trial(
    device: torch.device,
    format: str,
    range: str | None,
    block: int,
    end_type: torch.dtype,
    dtype: torch.dtype,
    tokens: int,
) -> None:
    encoding = Encoding(format, range=range, block_size=block if range else None)
    weights = _backend.sample(device, 10, 1152).to(end_type if range else torch.float32)
    packed, _ = encoding.encode(weights)
    spec = Spec.of(encoding, packed, is_tiled=False, compute="float", input_scale=None)
    matrix = TensorMatrix(spec, to_bytes(spec, packed).to(device))
    input = _backend.sample(device, tokens, 1152).to(dtype)
    # Unlike a product, this sum is not narrowed to TF32.
    expected = (input[:, None] * matrix.read(0, matrix.rows)).sum(-1)
    _backend.check_close(multiply(matrix, input), expected, 1e-4)
