"""NVFP4 as serving engines hold it: W4A4 inputs, fused layers, and Blackwell's layouts."""

from collections.abc import Sequence

from halfbyte._extras import require

require("halfbyte.nvfp4", "torch")

import torch

from halfbyte import _cpu, _native, _tensors
from halfbyte._arguments import number, whole
from halfbyte._encoding import Encoding, as_matrix
from halfbyte._gradients import forbid_backward
from halfbyte._quantize import QuantizedTensor
from halfbyte.nn._matrix import Matrix, multiply
from halfbyte.nn._spec import check_compute

__all__ = [
    "FusedLinear",
    "deinterleave_linear_and_gate",
    "encode_input",
    "from_parts",
    "interleave_linear_and_gate",
    "swizzle_scales",
    "unswizzle_scales",
]


def from_parts(codes: torch.Tensor, scales: torch.Tensor, global_scale: float) -> QuantizedTensor:
    """Takes uint8 codes [..., K/2], unswizzled E4M3 scales [..., K/16], and the factor on both."""
    encoding = Encoding()
    shape = torch.Size([*codes.shape[:-1], 2 * codes.shape[-1]])
    packed = as_matrix(codes)
    parts = {
        "packed": packed,
        "scale": as_matrix(_bytes(scales)),
        "tensor_scale": torch.tensor([number("global_scale", global_scale)], dtype=torch.float32),
    }
    joined = encoding.join((len(packed), shape[-1]), parts)
    return QuantizedTensor(encoding, joined, shape, torch.float32)


def encode_input(activations: torch.Tensor, input_scale: float) -> QuantizedTensor:
    """Encodes activations as a W4A4 layer does. `input_scale` is their largest magnitude / 2688."""
    _tensors.check_floats("the activations", activations)
    rows, columns = as_matrix(activations).shape
    values = _tensors.lend_floats(activations)
    scale = number("input_scale", input_scale)
    packed = _native.Packed.encode_input(_cpu.current(), values, (rows, columns), scale)
    return QuantizedTensor(Encoding(), packed, activations.shape, activations.dtype)


class FusedLinear(torch.nn.Module):
    """Projections of one input, such as q, k and v, that are loaded one shard at a time.

    Each shard keeps its own weight scale. If they have input scales, the layer computes in W4A4
    under the largest. The outputs lie side by side, or with `swiglu` the two shards are a gate and
    an up projection, and the output is `silu(gate) * up`. It is for inference, and its shards
    follow the input to its device.
    """

    def __init__(
        self,
        in_features: int,
        widths: Sequence[int],
        *,
        swiglu: bool = False,
        compute: str = "int8",
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.widths = [whole("a width", width) for width in widths]
        if not widths or swiglu and (len(widths) != 2 or widths[0] != widths[1]):
            raise ValueError(f"widths is {widths}; give at least one, or for swiglu two equal ones")
        self.swiglu = swiglu
        self.compute = check_compute(compute)
        self._shards: dict[int, Matrix] = {}
        self._input_scales: dict[int, float | None] = {}

    @property
    def input_scale(self) -> float | None:
        """The largest of the loaded shards' input scales."""
        return max(filter(None, self._input_scales.values()), default=None)

    def load_shard(
        self, index: int, weights: QuantizedTensor, input_scale: float | None = None
    ) -> None:
        """Sets one shard, from `from_parts` or `halfbyte.quantize`."""
        if not 0 <= index < len(self.widths):
            raise IndexError(f"there is no shard {index} among {len(self.widths)}")
        wanted = [self.widths[index], self.in_features]
        if (weights.format, list(weights.shape)) != ("nvfp4", wanted):
            raise ValueError(
                f"shard {index} is {weights.format} {list(weights.shape)}, not nvfp4 {wanted}"
            )
        self._shards[index] = Matrix.of(weights, self.compute, input_scale)
        self._input_scales[index] = self._shards[index].spec.input_scale

    def forward(self, input: torch.Tensor | QuantizedTensor) -> torch.Tensor:
        shared = self.input_scale
        for index in range(len(self.widths)):
            if index not in self._shards:
                raise RuntimeError(f"shard {index} was never loaded; call load_shard for each")
            if shared is not None and self._input_scales[index] is None:
                raise RuntimeError(f"shard {index} has no input scale; give one to all or to none")
            shard = self._shards[index]
            device = input.device if isinstance(input, torch.Tensor) else shard.device
            if (shard.spec.input_scale, shard.device) != (shared, device):
                self._shards[index] = Matrix.of(shard.quantized(), self.compute, shared, device)
        output = multiply([self._shards[i] for i in range(len(self.widths))], input, self.swiglu)
        if isinstance(input, QuantizedTensor):
            return output.bfloat16()
        return forbid_backward("FusedLinear; use halfbyte.nn.Linear", output.to(input.dtype), input)


def swizzle_scales(scales: torch.Tensor) -> torch.Tensor:
    """Pads [M, C] block scales to multiples of 128 and 4, and reorders them for Blackwell."""
    if scales.ndim != 2:
        raise ValueError(f"scales has shape {list(scales.shape)}, but must be a matrix")
    rows, columns = scales.shape
    return _swizzle(scales, (rows, columns), _native.swizzled_shape(rows, columns), inverse=False)


def unswizzle_scales(scales: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """The inverse of `swizzle_scales`, given the shape before padding."""
    shape = whole("rows", rows), whole("columns", columns)
    return _swizzle(scales, shape, shape, inverse=True)


def interleave_linear_and_gate(
    tensor: torch.Tensor, group_size: int = 64, dim: int = 0
) -> torch.Tensor:
    """Alternates the two halves of `dim` in runs of `group_size`."""
    return tensor.index_select(dim, _interleaved(tensor, group_size, dim))


def deinterleave_linear_and_gate(
    tensor: torch.Tensor, group_size: int = 64, dim: int = 0
) -> torch.Tensor:
    """The inverse of `interleave_linear_and_gate`."""
    return tensor.index_select(dim, _interleaved(tensor, group_size, dim).argsort())


def _interleaved(tensor: torch.Tensor, group_size: int, dim: int) -> torch.Tensor:
    rows = _native.interleaved_rows(tensor.shape[dim], whole("group_size", group_size))
    return torch.tensor(rows, dtype=torch.long, device=tensor.device)


def _swizzle(
    scales: torch.Tensor, plain: tuple[int, int], shape: tuple[int, int], inverse: bool
) -> torch.Tensor:
    result = _tensors.empty(*shape, dtype=torch.uint8)
    _native.swizzle(_tensors.lend_bytes(_bytes(scales)), _tensors.lend(result), plain, inverse)
    return result.view(scales.dtype).to(scales.device)


def _bytes(scales: torch.Tensor) -> torch.Tensor:
    if scales.dtype not in (torch.uint8, torch.float8_e4m3fn):
        raise TypeError(f"scales must be float8_e4m3fn or uint8, not {scales.dtype}")
    return scales.view(torch.uint8)
