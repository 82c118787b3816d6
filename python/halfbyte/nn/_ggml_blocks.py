"""Takes llama.cpp's blocks apart into codes in their weights' order and scales, and back."""

import torch
from torch import Tensor

# The weights and the bytes of each format's block.
BLOCKS = {
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q8_0": (32, 34),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "q4_k": (256, 144),
}
# IQ4_XS stores its signed scales with this added.
SCALE_BIAS = 32

Sections = dict[str, Tensor]


def split(format: str, packed: Tensor) -> Sections:
    """The bytes of each section, with a row per block."""
    blocks = packed.view(-1, BLOCKS[format][1])
    if format == "iq4_xs":
        scales = fields(blocks[:, 4:8], 4) | fields(blocks[:, 2:4], 2) << 4
        codes = _in_order(blocks[:, 8:], 32)
        return {"high_units": blocks[:, :2], "highs": scales - SCALE_BIAS, "codes": codes}
    if format == "q4_k":
        # The first four scales lend their spare bits to the last four, and likewise the minima.
        heads = torch.unflatten(blocks[:, 4:12], 1, (2, 4))
        nibbles = torch.stack([blocks[:, 12:16] & 15, blocks[:, 12:16] >> 4], 1)
        scales = torch.cat([heads & 63, nibbles | heads >> 6 << 4], 2)
        return {
            "high_units": blocks[:, :2],
            "low_units": blocks[:, 2:4],
            "highs": scales[:, 0],
            "lows": scales[:, 1],
            "codes": _in_order(blocks[:, 16:], 64),
        }
    if format == "q4_1":
        codes = _in_order(blocks[:, 4:], 32)
        return {"highs": blocks[:, :2], "lows": blocks[:, 2:4], "codes": codes}
    codes = blocks[:, 2:] if format == "q8_0" else _in_order(blocks[:, 2:], 32)
    return {"highs": blocks[:, :2], "codes": codes}


def join(format: str, sections: Sections, weights: int) -> Tensor:
    """The inverse of `split`."""
    count = weights // BLOCKS[format][0]
    rows = {name: values.view(torch.uint8).view(count, -1) for name, values in sections.items()}
    if format == "iq4_xs":
        scales = rows["highs"] + SCALE_BIAS
        header = [rows["high_units"], _packed(scales >> 4, 2), _packed(scales & 15, 4)]
        return torch.cat([*header, _interleaved(rows["codes"], 32)], 1)
    if format == "q4_k":
        first, last = torch.stack([rows["highs"], rows["lows"]], 1).chunk(2, 2)
        heads = (first | last >> 4 << 6).flatten(1)
        header = [rows["high_units"], rows["low_units"], heads, last[:, 0] & 15 | last[:, 1] << 4]
        return torch.cat([*header, _interleaved(rows["codes"], 64)], 1)
    codes = rows["codes"] if format == "q8_0" else _interleaved(rows["codes"], 32)
    offsets = [rows["lows"]] if format == "q4_1" else []
    return torch.cat([rows["highs"], *offsets, codes], 1)


def fields(data: Tensor, bits: int) -> Tensor:
    """Each byte's fields, the lowest first, along the last dimension."""
    shifted = torch.stack([data >> shift for shift in range(0, 8, bits)], -1)
    return shifted.flatten(-2) & (1 << bits) - 1


def _packed(values: Tensor, bits: int) -> Tensor:
    """The inverse of `fields`."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=values.device)
    return (torch.unflatten(values, -1, (-1, len(shifts))) << shifts).sum(-1, dtype=torch.uint8)


def _in_order(codes: Tensor, run: int) -> Tensor:
    """In llama.cpp, the low nibbles hold the first half of each run of weights."""
    runs = torch.unflatten(codes, 1, (-1, run // 2))
    return _packed(torch.cat([runs & 15, runs >> 4], 2).flatten(1), 4)


def _interleaved(codes: Tensor, run: int) -> Tensor:
    halves = torch.unflatten(fields(codes, 4), 1, (-1, 2, run // 2))
    return (halves[:, :, 0] | halves[:, :, 1] << 4).flatten(1)
