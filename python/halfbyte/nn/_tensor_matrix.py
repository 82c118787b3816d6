"""A quantized matrix in plain tensors, on any device."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from halfbyte import _native
from halfbyte._encoding import Parts
from halfbyte.nn import _ggml_blocks
from halfbyte.nn._layout import FP4_SCALINGS, GGML_BLOCK, SUPER_BLOCK, layout, levels
from halfbyte.nn._spec import Spec

# The weights that are decoded at once.
SLAB_VALUES = 1 << 23


class TensorMatrix:
    """Views of the bytes that `to_bytes` made."""

    def __init__(self, spec: Spec, storage: Tensor) -> None:
        self.encoding, self.rows, self.columns = spec.encoding, spec.rows, spec.columns
        self.bits, self.block, self.scaling, sections, _ = layout(spec)
        self.sections = {name: storage[span].view(kind) for name, (span, kind) in sections.items()}
        self.factor = self.sections.pop("factor")
        self.codes = self.sections["codes"]
        self.levels = levels(spec, storage.device)

    def bytes(self) -> int:
        return sum(section.nbytes for section in self.sections.values())

    def packed(self) -> _native.Packed:
        format = self.encoding.format
        sections = {name: section.cpu() for name, section in self.sections.items()}
        codes, highs = sections["codes"], sections["highs"]
        parts: Parts = {"max": highs}
        if format in FP4_SCALINGS:
            parts = {"scale": highs.view(self.rows, -1), "tensor_scale": self.factor.cpu()}
        elif format in _ggml_blocks.BLOCKS:
            codes = _ggml_blocks.join(format, sections, self.rows * self.columns)
        elif "lows" in sections:
            parts["min"] = sections["lows"]
        parts["packed"] = codes if self.columns * self.bits % 8 else codes.view(self.rows, -1)
        return self.encoding.join((self.rows, self.columns), parts)

    def read(self, start: int, end: int) -> Tensor:
        """Rows in f32."""
        first = start * self.columns
        count = (end - start) * self.columns
        blocks = slice(first // self.block, -(-(first + count) // self.block))
        lead = first % self.block

        def spread(ends: Tensor) -> Tensor:
            if self.block > count:
                return ends[(torch.arange(count, device=ends.device) + lead) // self.block]
            return ends[:, None].expand(-1, self.block).flatten()[lead : lead + count]

        values = self._decode(self._codes(first, count), blocks, spread)
        return values.view(end - start, self.columns)

    def gather(self, indices: Tensor) -> Tensor:
        """The listed rows in f32."""
        columns = torch.arange(self.columns, device=indices.device)
        rows = indices.new_empty(len(indices), self.columns, dtype=torch.float32)
        # Each value has a few indices of 8 bytes.
        step = max(1, SLAB_VALUES // 8 // self.columns)
        for start in range(0, len(indices), step):
            places = indices[start : start + step, None] * self.columns + columns
            bits = places * self.bits
            low = self.codes[bits >> 3].int()
            high = self.codes[(bits + self.bits - 1) >> 3].int()
            codes = (low | high << 8) >> (bits & 7) & (1 << self.bits) - 1
            rows[start : start + step] = self._decode(
                codes, places // self.block, lambda ends: ends
            )
        return rows

    def _decode(
        self, codes: Tensor, blocks: slice | Tensor, spread: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """`spread` turns a number for each of `blocks` into one for each code."""
        scales, offsets = self._scales(blocks)
        values = self.levels[codes] * spread(scales)
        return values if offsets is None else values + spread(offsets)

    def _scales(self, blocks: slice | Tensor) -> tuple[Tensor, Tensor | None]:
        """The scales and any offsets of these blocks, in f32."""
        highs = self.sections["highs"][blocks]
        if self.scaling == "e4m3":
            return _from_e4m3(highs) * self.factor, None
        if self.scaling == "e8m0":
            return _from_e8m0(highs), None
        if self.scaling == "float":
            return highs.float(), None
        if self.scaling == "affine":
            return highs.float(), self.sections["lows"][blocks].float()
        if self.scaling == "range":
            lows = self.sections["lows"][blocks].float()
            return highs.float() - lows, lows
        if isinstance(blocks, slice):
            blocks = torch.arange(blocks.start, blocks.stop, device=highs.device)
        supers = blocks // (SUPER_BLOCK // GGML_BLOCK)
        scales = highs * self.sections["high_units"][supers].float()
        if self.scaling == "nested":
            return scales, None
        return scales, self.sections["lows"][blocks] * -self.sections["low_units"][supers].float()

    def slabs(self) -> Iterator[tuple[int, int]]:
        step = max(1, SLAB_VALUES // self.columns)
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def _codes(self, first: int, count: int) -> Tensor:
        if 8 % self.bits == 0:
            per_byte = 8 // self.bits
            data = self.codes[first // per_byte : -(-(first + count) // per_byte)]
            return _ggml_blocks.fields(data, self.bits)[first % per_byte :][:count].int()
        # A code lies within two bytes.
        start, skip = divmod(first * self.bits, 8)
        data = torch.nn.functional.pad(self.codes[start : start + count + 1].int(), (0, 1))
        places = torch.arange(count, device=data.device) * self.bits + skip
        return (data[places >> 3] | data[(places >> 3) + 1] << 8) >> (places & 7) & (
            1 << self.bits
        ) - 1


def to_bytes(spec: Spec, packed: _native.Packed) -> Tensor:
    """The storage of a `TensorMatrix`, on the CPU."""
    format = spec.encoding.format
    parts = spec.encoding.split(packed)
    values = {
        "factor": parts.get("tensor_scale", torch.ones(1, dtype=torch.float32, device="cpu")),
        "codes": parts["packed"],
        "highs": parts.get("scale", parts.get("max")),
        "lows": parts.get("min"),
    }
    if format in _ggml_blocks.BLOCKS:
        values |= _ggml_blocks.split(format, parts["packed"])
    storage = torch.zeros(layout(spec).nbytes, dtype=torch.uint8, device="cpu")
    for name, (span, _) in layout(spec).sections.items():
        section = values[name]
        assert section is not None
        storage[span] = section.flatten().view(torch.uint8)
    return storage


def round_to_nvfp4(input: Tensor, scale: float) -> Tensor:
    """What is left of a W4A4 layer's input, in f32."""
    blocks = torch.unflatten(input.float(), -1, (-1, 16))
    ideal = (blocks.abs().amax(-1, keepdim=True) / (6 * scale)).clamp(2.0**-9, 448)
    steps = _round_float(ideal, least_power=-6, digits=3) * scale
    levels = _round_float((blocks / steps).abs().clamp(max=6), least_power=0, digits=1)
    return (levels.copysign(blocks) * steps).flatten(-2)


def _round_float(magnitudes: Tensor, least_power: int, digits: int) -> Tensor:
    power = magnitudes.clamp(min=2.0**least_power).view(torch.int32) & 0xFF << 23
    spacing = power.view(torch.float32) / (1 << digits)
    return (magnitudes / spacing).round() * spacing


def _from_e4m3(codes: Tensor) -> Tensor:
    """Shifted into a half, the byte reads as a 256th of its value. Not every device has E4M3."""
    return (codes.short() << 7).view(torch.float16).float() * 256


def _from_e8m0(codes: Tensor) -> Tensor:
    """The byte is an f32's exponent, except that 0 stands for the subnormal 2⁻¹²⁷."""
    return (codes.int() << 23).clamp(min=1 << 22).view(torch.float32)
