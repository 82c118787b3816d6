"""The cache's rounding rule on a whole tensor."""

import math

import torch

from halfbyte import _cpu, _native, _tensors
from halfbyte.kv._options import Numbers, Scheme, native_scheme


class Quantized:
    """A tensor in packed codes. `scale` and `zero_point` broadcast against it."""

    def __init__(
        self, packed: _native.Quantized, source: torch.Tensor, bits: int, per: str
    ) -> None:
        self._packed = packed
        self.shape = source.shape
        self.dtype = source.dtype
        self.bits = bits
        self.per = per

    @property
    def scale(self) -> torch.Tensor:
        return self._grid(self._packed.scales())

    @property
    def zero_point(self) -> torch.Tensor | None:
        """None if the codes are symmetric."""
        zero_points = self._packed.zero_points()
        return None if zero_points is None else self._grid(zero_points)

    @property
    def nbytes(self) -> int:
        """The bytes of the codes, scales and zero points."""
        return self._packed.bytes()

    def codes(self) -> torch.Tensor:
        """A code for each value: uint8 if they reach 255, and int8 otherwise."""
        codes = _tensors.empty(*self.shape, dtype=torch.int16)
        self._packed.codes(_tensors.lend(codes))
        is_unsigned = self.bits == 8 and self.zero_point is not None
        return codes.to(torch.uint8 if is_unsigned else torch.int8)

    def dequantize(self) -> torch.Tensor:
        """`(code - zero_point) * scale`, in the source's type."""
        values = _tensors.empty(*self.shape)
        self._packed.decode(_cpu.current(), _tensors.lend(values))
        return _tensors.narrow(values, self.dtype)

    def _grid(self, numbers: list[float]) -> torch.Tensor:
        *tokens, channels = self.shape
        shapes = {"channel": [1] * len(tokens) + [channels], "token": [*tokens, 1], "tensor": []}
        return torch.tensor(numbers, dtype=torch.float32, device="cpu").view(shapes[self.per])


def quantize(
    tensor: torch.Tensor,
    bits: int = 4,
    *,
    per: str = "channel",
    symmetric: bool = True,
    scale: Numbers | None = None,
    zero_point: Numbers | None = None,
) -> Quantized:
    """Rounds `tensor` to 4 or 8 bits, with a scale per "channel", "token" or "tensor".

    Channels are the last dimension, and a token is one run of them. Scales and zero points are
    computed from the data unless given; with a given scale, values beyond its range are clamped.
    """
    _tensors.check_floats("the tensor", tensor)
    if tensor.ndim == 0:
        raise ValueError("the tensor has no dimension for its channels; use `.view(1)`")
    scheme = Scheme(per, symmetric=symmetric, scale=scale, zero_point=zero_point)
    sides = math.prod(tensor.shape[:-1]), tensor.shape[-1]
    values = _tensors.lend_floats(tensor)
    packed = _native.Quantized(_cpu.current(), values, *sides, native_scheme(bits, scheme, (4, 8)))
    return Quantized(packed, tensor, bits, per)
