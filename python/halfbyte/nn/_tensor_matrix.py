"""A quantized matrix in plain tensors, on any device.

Every format is a stream of codes, a table of levels, and a factor for each block. A value is its
level times its factor, or with two ends, the low one plus its level times their distance.
"""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from halfbyte import _backend, _cpu, _native, _tensors
from halfbyte._encoding import Encoding, Parts
from halfbyte.nn._spec import Spec

# The weights that are decoded at once.
SLAB_VALUES = 1 << 23
# Up to so many tokens, reading the codes once for each is cheaper than decoding them to memory.
FUSED_TOKENS = 4
LLAMA_FORMATS, LLAMA_BLOCK = ("q4_0", "q8_0"), 32
# Their codes are E2M1, and their scales are bytes.
FP4_FORMATS = ("nvfp4", "mxfp4")


# Each section of the bytes starts at a multiple of this, and the first holds NVFP4's factor.
ALIGNMENT = 64


class TensorMatrix:
    """Views of the bytes that `to_bytes` made."""

    def __init__(self, spec: Spec, storage: Tensor) -> None:
        self.encoding, self.rows, self.columns = spec.encoding, spec.rows, spec.columns
        self.bits, self.block, sections = _layout(spec)
        views = {name: storage[span].view(dtype) for name, (span, dtype) in sections.items()}
        self.factor = views["factor"]
        self.codes = views["codes"]
        self.highs = views["highs"]
        self.lows = views.get("lows")
        config = self.encoding.config
        ends = config.get("range"), config.get("scale_shift", False)
        self.levels = _levels(self.encoding.format, self.bits, *ends, storage.device)

    def bytes(self) -> int:
        return sum(one.nbytes for one in (self.codes, self.highs, self.lows) if one is not None)

    def packed(self) -> _native.Packed:
        format, codes, highs = self.encoding.format, self.codes.cpu(), self.highs.cpu()
        parts: Parts = {"max": highs} | ({} if self.lows is None else {"min": self.lows.cpu()})
        if format in FP4_FORMATS:
            parts = {"scale": highs.view(self.rows, -1), "tensor_scale": self.factor.cpu()}
        elif format in LLAMA_FORMATS:
            codes = codes.view(len(highs), -1)
            if format == "q4_0":
                in_order = torch.stack([codes & 15, codes >> 4], -1).flatten(1)
                codes = in_order[:, :16] | in_order[:, 16:] << 4
            codes = torch.cat([highs[:, None].view(torch.uint8), codes], 1)
        parts["packed"] = codes if self.columns * self.bits % 8 else codes.view(self.rows, -1)
        return self.encoding.join((self.rows, self.columns), parts)

    def read(self, start: int, end: int) -> Tensor:
        """Rows in f32."""
        first, count = start * self.columns, (end - start) * self.columns
        blocks, lead = (
            slice(first // self.block, -(-(first + count) // self.block)),
            first % self.block,
        )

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
        levels, highs = self.levels[codes], self.highs[blocks]
        if self.lows is not None:
            lows = self.lows[blocks].float()
            return levels * spread(highs.float() - lows) + spread(lows)
        if self.encoding.format == "nvfp4":
            return levels * spread(_from_e4m3(highs) * self.factor)
        if self.encoding.format == "mxfp4":
            return levels * spread(_from_e8m0(highs))
        return levels * spread(highs.float())

    def slabs(self) -> Iterator[tuple[int, int]]:
        step = max(1, SLAB_VALUES // self.columns)
        return ((start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def multiply(self, input: Tensor) -> Tensor:
        """The product with [tokens, columns], in f32."""
        if 0 < len(input) <= FUSED_TOKENS and _backend.of(input.device) == "triton":
            from halfbyte._triton import linear

            if linear.suits(self, input):
                return linear.multiply(self, input)
        return self.multiply_decoded(input)

    def multiply_decoded(self, input: Tensor) -> Tensor:
        output = input.new_empty(len(input), self.rows, dtype=torch.float32)
        for start, end in self.slabs():
            output[:, start:end] = input @ _tensors.narrow(self.read(start, end), input.dtype).mT
        return output

    def _codes(self, first: int, count: int) -> Tensor:
        if 8 % self.bits == 0:
            per_byte = 8 // self.bits
            data = self.codes[first // per_byte : -(-(first + count) // per_byte)]
            codes = torch.stack([data >> shift for shift in range(0, 8, self.bits)], -1).flatten()
            return codes[first % per_byte :][:count].int() & (1 << self.bits) - 1
        # A code lies within two bytes.
        start, skip = divmod(first * self.bits, 8)
        data = torch.nn.functional.pad(self.codes[start : start + count + 1].int(), (0, 1))
        places = torch.arange(count, device=data.device) * self.bits + skip
        return (data[places >> 3] | data[(places >> 3) + 1] << 8) >> (places & 7) & (
            1 << self.bits
        ) - 1


def to_bytes(spec: Spec, packed: _native.Packed) -> Tensor:
    """The storage of a `TensorMatrix`, on the CPU."""
    bits, _, sections = _layout(spec)
    format, parts = spec.encoding.format, spec.encoding.split(packed)
    values = {
        "factor": parts.get("tensor_scale", torch.ones(1, dtype=torch.float32, device="cpu")),
        "codes": parts["packed"],
        "highs": parts.get("scale", parts.get("max")),
        "lows": parts.get("min"),
    }
    if format in LLAMA_FORMATS:
        blocks = parts["packed"].view(-1, 2 + LLAMA_BLOCK * bits // 8)
        values["highs"], codes = blocks[:, :2], blocks[:, 2:]
        if format == "q4_0":
            in_order = torch.cat([codes & 15, codes >> 4], 1)
            codes = in_order[:, ::2] | in_order[:, 1::2] << 4
        values["codes"] = codes
    length = max(span.stop for span, _ in sections.values())
    storage = torch.zeros(length + -length % ALIGNMENT, dtype=torch.uint8, device="cpu")
    for name, (span, _) in sections.items():
        section = values[name]
        assert section is not None
        storage[span] = section.flatten().view(torch.uint8)
    return storage


@functools.lru_cache(maxsize=1 << 12)
def _layout(spec: Spec) -> tuple[int, int, dict[str, tuple[slice, torch.dtype]]]:
    """The bits of a code, the values of a block, and each section's bytes and type."""
    format, count = spec.encoding.format, spec.rows * spec.columns
    if not count:
        raise ValueError(f"a layer cannot be {spec.rows} × {spec.columns}")
    if format.startswith(("q", "iq")) and format not in LLAMA_FORMATS:
        raise ValueError(
            f"{format} layers run only on the CPU's own kernels; keep the model there, or "
            "quantize to another format, such as nvfp4"
        )
    bits = 4 if format in FP4_FORMATS else int(format.removesuffix("_0")[-1])
    if format in FP4_FORMATS:
        block, end_type = spec.encoding.width_multiple, torch.uint8
    elif format in LLAMA_FORMATS:
        block, end_type = LLAMA_BLOCK, torch.float16
    else:
        size = spec.encoding.config["block_size"]
        block, end_type = count if size == "tensor" else min(count, size), spec.source_dtype
    ends = math.ceil(count / block), end_type
    contents = {"factor": (1, torch.float32), "codes": (-(-count * bits // 8), torch.uint8)}
    contents |= {"highs": ends} | ({"lows": ends} if "min" in spec.part_shapes() else {})
    sections, start = {}, 0
    for name, (length, dtype) in contents.items():
        end = start + length * dtype.itemsize
        sections[name] = slice(start, end), dtype
        start = end + -end % ALIGNMENT
    return bits, block, sections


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


@functools.cache
def _levels(
    format: str, bits: int, range: str | None, shifts: bool, device: torch.device
) -> Tensor:
    """What each code stands for, as the core decodes it."""
    codes = torch.arange(256, dtype=torch.int16, device="cpu").byte() & (1 << bits) - 1
    if format in LLAMA_FORMATS:
        return (codes.view(torch.int8) - (8 if bits == 4 else 0)).float()[: 1 << bits].to(device)
    stream = sum(int(code) << bits * index for index, code in enumerate(codes))
    packed = _tensors.from_bytes(bytearray(stream.to_bytes(32 * bits, "little")), torch.uint8)[None]
    one = torch.ones(1, dtype=torch.float32, device="cpu")
    parts = {"packed": packed, "max": one, "min": 0 * one, "tensor_scale": one}
    parts["scale"] = one.to(torch.float8_e4m3fn).expand(1, 16)
    format = "nvfp4" if format in FP4_FORMATS else format
    encoding = Encoding(format, range=range, scale_shift=shifts, block_size=range and "tensor")
    values = encoding.join((1, 256), parts).decode(_cpu.current())
    return _tensors.from_bytes(values, torch.float32)[: 1 << bits].to(device)
