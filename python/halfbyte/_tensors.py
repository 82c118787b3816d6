"""Lends tensors to native calls."""

import torch
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

# The capsule of a tensor as it lies in memory.
lend = to_dlpack


def check_floats(name: str, tensor: object) -> None:
    if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
        kind = tensor.dtype if isinstance(tensor, torch.Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a floating-point tensor, not {kind}")
    if tensor.is_meta:
        raise ValueError(f"{name} is on meta, which holds no values; move it to a real device")


def product_type(input: torch.Tensor) -> torch.dtype:
    """The type that torch would give a product with `input`, under any autocast."""
    # The flags are quicker to read than the device's type.
    if input.is_cuda:
        device_type = "cuda"
    else:
        device_type = "cpu" if input.is_cpu or input.is_meta else input.device.type
    if torch.is_autocast_enabled(device_type) and input.dtype is not torch.float64:
        return torch.get_autocast_dtype(device_type)
    return input.dtype


def lend_floats(tensor: torch.Tensor) -> object:
    """The capsule of a contiguous f32 tensor on the CPU, which is a copy only if it has to be."""
    return to_dlpack(tensor.detach().cpu().float().contiguous())


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """An output, whatever torch's default type and device are."""
    return torch.empty(shape, dtype=dtype, device="cpu")


def lend_bytes(tensor: torch.Tensor) -> object:
    flat = tensor.detach().cpu().contiguous().flatten()
    return to_dlpack(flat.as_strided(flat.shape, (1,)).view(torch.uint8))


def from_bytes(data: bytearray, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(data, dtype=dtype) if data else empty(0, dtype=dtype)


def narrow(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casts decoded values, which rounding can carry past the largest that the type holds."""
    if dtype.itemsize < 4:
        values.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype)
