import math

import torch

from halfbyte import _backend, _cpu, _native
from halfbyte._arguments import choice, whole
from halfbyte._tensors import lend
from halfbyte.optim._tensor.iteration import orthogonalized

COEFFICIENTS = ("jordan", "polar_express")


def newton_schulz(
    matrix: torch.Tensor, steps: int = 5, *, coefficients: str = "jordan"
) -> torch.Tensor:
    """Moves the singular values of `matrix` toward 1, and keeps its singular vectors.

    Leading dimensions are a batch. The work is done without autograd, in f32 on the CPU and in bf16
    elsewhere; the result is a
    new tensor of the input's type. With `"jordan"`, all but the smallest values end up between
    about 0.7 and 1.2. With `"polar_express"` they converge to 1 as `steps` grows.
    """
    if matrix.ndim < 2 or not matrix.is_floating_point() or matrix.layout != torch.strided:
        given = f"{matrix.dtype} of shape {tuple(matrix.shape)}"
        raise ValueError(f"matrix must be dense, real and at least 2-D, not {given}")
    settings = whole("steps", steps), choice("coefficients", coefficients, COEFFICIENTS)
    if _backend.of(matrix.device) != "native" and matrix.numel():
        if not 1 <= steps <= 100:
            raise ValueError(f"steps is {steps}, but must be from 1 to 100")
        return orthogonalized(matrix.detach().float(), *settings).to(matrix.dtype)
    result = matrix.detach().to(
        "cpu", torch.float32, copy=True, memory_format=torch.contiguous_format
    )
    sides = math.prod(matrix.shape[:-2]), matrix.shape[-2], matrix.shape[-1]
    _native.newton_schulz(_cpu.current(borrow=False), lend(result), sides, *settings)
    return result.to(matrix)
