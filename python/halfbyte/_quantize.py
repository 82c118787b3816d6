"""Quantizing single tensors, and packing codes."""

from typing import Any

import torch

from halfbyte import _cpu, _native, _tensors
from halfbyte._arguments import whole
from halfbyte._encoding import Encoding, Parts, as_matrix


class QuantizedTensor:
    """A tensor in a weight format. `outliers` counts the values that were clipped."""

    def __init__(
        self,
        encoding: Encoding,
        packed: _native.Packed,
        shape: torch.Size,
        dtype: torch.dtype,
        outliers: int = 0,
    ) -> None:
        self._encoding, self._packed = encoding, packed
        self.format = encoding.format
        self.shape = shape
        self.dtype = dtype
        self.outliers = outliers

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and of every scale."""
        return self._packed.bytes()

    def dequantize(self) -> torch.Tensor:
        """The values, in the source's shape and type."""
        values = _tensors.from_bytes(self._packed.decode(_cpu.current()), torch.float32)
        unpadded = values.view(self._packed.shape())[:, : self.shape[-1] if self.shape else 1]
        return _tensors.narrow(unpadded.reshape(self.shape), self.dtype)

    def parts(self) -> Parts:
        """Copies of the stored tensors, by what follows `weight_` in a checkpoint."""
        return self._encoding.split(self._packed)

    def narrow(self, dim: int, start: int, length: int) -> "QuantizedTensor":
        """Part of an NVFP4 matrix with the same codes. Columns are cut at multiples of 16."""
        if tuple(self.shape) != self._packed.shape() or dim not in (0, 1, -1, -2):
            raise ValueError("narrow needs a matrix of whole blocks, and a dim of 0 or 1")
        ranges = [(0, size) for size in self.shape]
        ranges[dim] = whole("start", start), start + whole("length", length)
        part = self._packed.slice(*ranges)
        return QuantizedTensor(self._encoding, part, torch.Size(part.shape()), self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle cannot load torch's 8-bit floats.
        parts = {k: v.view(torch.uint8) if v.itemsize == 1 else v for k, v in self.parts().items()}
        stored = self._encoding, self._packed.shape(), parts
        return _rebuild, (*stored, self.shape, self.dtype, self.outliers)


def _rebuild(
    encoding: Encoding, sides: tuple[int, int], parts: Parts, *rest: Any
) -> QuantizedTensor:
    return QuantizedTensor(encoding, encoding.join(sides, parts), *rest)


def quantize(
    tensor: torch.Tensor,
    format: str = "nvfp4",
    *,
    block_size: int | str | None = None,
    clip: tuple[str, float] | None = None,
    scale_shift: bool = False,
    range: str | None = None,
    scale: str | None = None,
) -> QuantizedTensor:
    """Encodes a tensor of any shape as nvfp4, mxfp4, nf4, nf3, int2 to int8, or one of
    llama.cpp's formats, such as q4_0, q8_0, iq4_xs or q4_k.

    The int and nf formats take a `block_size` (or "tensor"), a `range` ("absmax" or "minmax") and a
    `clip` such as ("zscore", 3.0); int formats also take `scale_shift`. `scale` is "search" or
    "max". For the other formats, the last dimension is padded with zeros to whole blocks.
    """
    encoding = Encoding(
        format, block_size=block_size, clip=clip, scale_shift=scale_shift, range=range, scale=scale
    )
    _tensors.check_floats("the tensor", tensor)
    matrix = as_matrix(tensor.detach())
    if padding := -matrix.shape[1] % encoding.width_multiple:
        matrix = torch.nn.functional.pad(matrix, (0, padding))
    packed, outliers = encoding.encode(matrix)
    return QuantizedTensor(encoding, packed, tensor.shape, tensor.dtype, outliers)


def pack(codes: torch.Tensor, order: str = "low-first") -> torch.Tensor:
    """Packs codes from 0 to 15 in pairs along the last dimension, "low-first" or "high-first".

    A row of odd length ends with a zero nibble.
    """
    if codes.ndim == 0 or codes.is_floating_point() or ((codes < 0) | (codes > 15)).any():
        raise ValueError("codes must be an integer tensor with values from 0 to 15")
    *outer, columns = codes.shape
    packed = _tensors.empty(*outer, (columns + 1) // 2, dtype=torch.uint8)
    _native.pack(_tensors.lend_bytes(codes.byte()), _tensors.lend(packed), columns, order, False)
    return packed.to(codes.device)


def unpack(packed: torch.Tensor, columns: int, order: str = "low-first") -> torch.Tensor:
    """The inverse of `pack`, for rows of `columns` codes."""
    width = (whole("columns", columns) + 1) // 2
    if packed.dtype != torch.uint8 or packed.shape[-1:] != (width,):
        raise ValueError(
            f"packed is {packed.dtype} {list(packed.shape)}, but {columns} columns need uint8 "
            f"rows of {width}"
        )
    codes = _tensors.empty(*packed.shape[:-1], columns, dtype=torch.uint8)
    _native.pack(_tensors.lend_bytes(packed), _tensors.lend(codes), columns, order, True)
    return codes.to(packed.device)
