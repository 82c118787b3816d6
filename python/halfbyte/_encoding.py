"""A weight format with its options, and the tensors that store a matrix in it."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch

from halfbyte import _cpu, _native, _tensors
from halfbyte._arguments import flag, number, whole

DTYPES = {
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}
FLOAT_NAMES = {DTYPES[name]: name for name in ["F32", "F16", "BF16"]}
Parts = dict[str, torch.Tensor]


def read_options(
    *,
    block_size: int | str | None = None,
    clip: tuple[str, float] | None = None,
    scale_shift: bool = False,
    range: str | None = None,
    scale: str | None = None,
) -> dict[str, Any]:
    """The options of `quantize` as plain values."""
    return {
        "block_size": block_size,
        "clip": _clip(clip),
        "scale_shift": flag("scale_shift", scale_shift),
        "range": None if range is None else str(range),
        "scale": None if scale is None else str(scale),
    }


def native_options(options: dict[str, Any]) -> dict[str, Any]:
    return options | {"block_size": _block_size(options["block_size"])}


class Encoding:
    def __init__(self, format: str = "nvfp4", **options: Any) -> None:
        self.format = format
        self.options = read_options(**options)
        self._native = _native.Encoding(str(format), native_options(self.options))
        # What a checkpoint has to say, which leaves out how the codes were chosen.
        self.config: dict[str, Any] = json.loads(self._native.config())
        self.width_multiple = self._native.width_multiple()

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.format, self.options)

    @staticmethod
    def from_tag(tag: torch.Tensor) -> "Encoding":
        """The inverse of `tag`."""
        try:
            description = json.loads(bytes(tag.tolist()))
            encoding = Encoding(**description)
        except (TypeError, ValueError) as error:
            raise ValueError(f"names no format that this halfbyte knows ({error})") from None
        if json.loads(encoding._native.tag()) != description:
            raise ValueError(f"holds {description}, which does not define a format")
        return encoding

    def tag(self) -> torch.Tensor:
        """Names the format of a layer that departs from its checkpoint's config."""
        return _tensors.from_bytes(bytearray(self._native.tag()), torch.uint8)

    def encode(
        self, matrix: torch.Tensor, group_max: float = 0.0, feedback: _native.Feedback | None = None
    ) -> tuple[_native.Packed, int]:
        """The codes, and the number of values that were clipped."""
        rows, columns = matrix.shape
        values = _lend_weights(matrix)
        return self._native.encode(_cpu.current(), values, (rows, columns), group_max, feedback)

    def calibrate(
        self,
        matrix: torch.Tensor,
        group_max: float,
        observed: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
        rounds_inputs: bool,
    ) -> tuple[_native.Packed, int, float | None, str | None]:
        """Encodes for the inputs, the original's inputs and its gradients. Also returns the input
        scale, and any remark."""
        rows, columns = matrix.shape
        values = _lend_weights(matrix)
        lent = list(map(_tensors.lend_floats, observed))
        return _native.calibrate(
            _cpu.current(), self._native, (values, (rows, columns), group_max), lent, rounds_inputs
        )

    def feedback(self, moments: _native.Moments) -> _native.Feedback:
        return self._native.feedback(_cpu.current(), moments)

    def part_headers(
        self, shape: tuple[int, int], end_type: str
    ) -> list[tuple[str, str, list[int]]]:
        """The suffix, type and shape of each tensor that stores a matrix."""
        return self._native.parts(shape, end_type)

    def nbytes(self, shape: tuple[int, int], dtype: torch.dtype) -> int:
        """What a matrix of this type takes once it is encoded."""
        headers = self.part_headers(shape, FLOAT_NAMES.get(dtype, "F32"))
        return sum(DTYPES[kind].itemsize * math.prod(sizes) for _, kind, sizes in headers)

    def suffixes(self) -> list[str]:
        return [suffix for suffix, _, _ in self._native.parts((0, 0), "F32")]

    def split(self, packed: _native.Packed) -> Parts:
        return {
            suffix: _tensors.from_bytes(data, DTYPES[dtype]).view(shape)
            for (suffix, dtype, shape), data in self._native.split(packed)
        }

    def join(self, shape: tuple[int, int], parts: Mapping[str, torch.Tensor]) -> _native.Packed:
        end_type = FLOAT_NAMES.get(parts["max"].dtype, "F32") if "max" in parts else "F32"
        lent = []
        for suffix, dtype, sizes in self._native.parts(shape, end_type):
            part = parts[suffix]
            if dtype == "F8_E4M3" and part.dtype == torch.uint8:
                part = part.view(DTYPES[dtype])
            if (part.dtype, list(part.shape)) != (DTYPES[dtype], sizes):
                raise ValueError(
                    f"the `{suffix}` tensor is {part.dtype} {list(part.shape)}, but {self.format} "
                    f"weights of shape {list(shape)} need {DTYPES[dtype]} {sizes}"
                )
            lent.append(_tensors.lend_bytes(part))
        return self._native.join(shape, end_type, lent)


def as_matrix(tensor: torch.Tensor) -> torch.Tensor:
    *outer, columns = tensor.shape or (1,)
    return tensor.reshape(math.prod(outer), columns)


def _lend_weights(matrix: torch.Tensor) -> object:
    values = matrix.detach() if matrix.dtype in FLOAT_NAMES else matrix.detach().float()
    return _tensors.lend(values.cpu().contiguous())


def _rebuild(format: str, options: dict[str, Any]) -> Encoding:
    return Encoding(format, **options)


def _block_size(given: int | str | None) -> int | None:
    if given is None or given == "tensor":
        return None if given is None else 0
    if isinstance(given, str) or given == 0:
        raise ValueError(f'block_size is {given!r}, but must be at least 1, or "tensor"')
    return whole("block_size", given)


def _clip(given: object) -> tuple[str, float] | None:
    if given is None:
        return None
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise ValueError(f'clip is {given!r}, but must be a pair such as ("zscore", 3.0)')
    return str(given[0]), number("the clip threshold", given[1])
