"""Where an untiled matrix keeps its codes and scales, and what they stand for."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from halfbyte import _cpu, _tensors
from halfbyte._encoding import Encoding
from halfbyte.nn import _ggml_blocks
from halfbyte.nn._spec import Spec

# Each section of the bytes starts at a multiple of this, and the first holds NVFP4's factor.
ALIGNMENT = 64
# Their codes are E2M1, and their scales are bytes.
FP4_SCALINGS = {"nvfp4": "e4m3", "mxfp4": "e8m0"}
# Their scales are integers, with a unit for each super-block.
NESTED_SCALINGS = {"iq4_xs": "nested", "q4_k": "nested range"}
WITH_OFFSETS = ("range", "affine", "nested range")
GGML_BLOCK, SUPER_BLOCK = 32, 256
# More weights than any matrix has.
WHOLE_TENSOR = 1 << 62


class Layout(NamedTuple):
    """A weight is `level × scale + offset`. `scaling` says how a block stores the latter two:

    | Scaling | Scale | Offset |
    | float | high | |
    | e4m3 | high × factor | |
    | e8m0 | 2 ^ (high − 127) | |
    | range | high − low | low |
    | affine | high | low |
    | nested | high × high unit | |
    | nested range | high × high unit | −low × low unit |
    """

    bits: int
    block: int
    scaling: str
    # Each section's bytes and type.
    sections: dict[str, tuple[slice, torch.dtype]]
    nbytes: int


@functools.lru_cache(maxsize=1 << 12)
def layout(spec: Spec) -> Layout:
    count = spec.rows * spec.columns
    if not count:
        raise ValueError(f"a layer cannot be {spec.rows} × {spec.columns}")
    bits, block, scaling, scale_type = _describe(spec)
    scales = -(-count // block), scale_type
    units = count // SUPER_BLOCK, torch.float16
    contents = {
        "factor": (1, torch.float32),
        "codes": (-(-count * bits // 8), torch.uint8),
        "highs": scales,
    }
    if scaling in WITH_OFFSETS:
        contents["lows"] = scales
    if scaling.startswith("nested"):
        contents["high_units"] = units
    if scaling == "nested range":
        contents["low_units"] = units
    sections = {}
    start = 0
    for name, (length, dtype) in contents.items():
        end = start + length * dtype.itemsize
        sections[name] = slice(start, end), dtype
        start = end + -end % ALIGNMENT
    return Layout(bits, block, scaling, sections, start)


def _describe(spec: Spec) -> tuple[int, int, str, torch.dtype]:
    """The bits of a code, the weights of a block, the scaling, and the type of the scales."""
    format = spec.encoding.format
    if format in FP4_SCALINGS:
        return 4, spec.encoding.width_multiple, FP4_SCALINGS[format], torch.uint8
    if format in NESTED_SCALINGS:
        return 4, GGML_BLOCK, NESTED_SCALINGS[format], torch.int8
    if format in _ggml_blocks.BLOCKS:
        scaling = "affine" if format == "q4_1" else "float"
        return 8 if format == "q8_0" else 4, GGML_BLOCK, scaling, torch.float16
    if format.startswith(("q", "iq")):
        raise ValueError(
            f"{format} layers run only on the CPU's own kernels; keep the model there, or "
            "quantize to another format, such as nvfp4"
        )
    size = spec.encoding.config["block_size"]
    block = WHOLE_TENSOR if size == "tensor" else min(size, WHOLE_TENSOR)
    scaling = "range" if "min" in spec.part_shapes() else "float"
    return int(format[-1]), block, scaling, spec.source_dtype


def levels(spec: Spec, device: torch.device) -> Tensor:
    """What each code stands for, in f32."""
    config = spec.encoding.config
    ends = config.get("range"), config.get("scale_shift", False)
    return _levels(spec.encoding.format, layout(spec).bits, *ends, device)


@functools.cache
def _levels(
    format: str, bits: int, range: str | None, shifts: bool, device: torch.device
) -> Tensor:
    """Has the core decode every code, with a scale of one."""
    codes = torch.arange(256, dtype=torch.int16, device="cpu").byte() & (1 << bits) - 1
    stream = sum(int(code) << bits * index for index, code in enumerate(codes))
    packed = _tensors.from_bytes(bytearray(stream.to_bytes(32 * bits, "little")), torch.uint8)[None]
    one = torch.ones(1, dtype=torch.float32, device="cpu")
    parts = {"packed": packed, "max": one, "min": 0 * one, "tensor_scale": one}
    parts["scale"] = one.to(torch.float8_e4m3fn).expand(1, 16)
    if format in _ggml_blocks.BLOCKS:
        highs = one.repeat(8).to(torch.int8 if format in NESTED_SCALINGS else torch.half)
        sections = {"codes": packed, "highs": highs, "lows": 0 * highs}
        if format in NESTED_SCALINGS:
            sections |= {"high_units": one.half(), "low_units": one.half()}
        parts["packed"] = _ggml_blocks.join(format, sections, 256).view(1, -1)
    format = "nvfp4" if format in FP4_SCALINGS else format
    encoding = Encoding(format, range=range, scale_shift=shifts, block_size=range and "tensor")
    values = encoding.join((1, 256), parts).decode(_cpu.current())
    return _tensors.from_bytes(values, torch.float32)[: 1 << bits].to(device)
