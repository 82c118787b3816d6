"""The Newton-Schulz iteration on a batch of matrices, and the update that Muon makes of it.

Jordan et al., https://kellerjordan.github.io/posts/muon/
"""

from typing import Any

import torch
from torch import Tensor

from halfbyte import _native

NORM_EPSILON = 1e-7


def iteration_type(device: torch.device) -> torch.dtype:
    """Most CPUs only emulate bf16."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)


def orthogonalized(matrix: Tensor, steps: int, coefficients: str) -> Tensor:
    """Takes and returns f32 matrices of any magnitude."""
    # Dividing by the largest value first keeps the norm from overflowing.
    largest = matrix.abs().amax((-2, -1), keepdim=True).clamp(min=1.0)
    x = (matrix / largest).to(iteration_type(matrix.device)).reshape(-1, *matrix.shape[-2:])
    return _iterate(x, steps, coefficients).float().reshape(matrix.shape)


def updates(directions: Tensor, settings: dict[str, Any]) -> Tensor:
    """What `rate` multiplies, for directions of [matrix, row, column] in the iteration's type."""

    def iterate(matrices: Tensor) -> Tensor:
        return _iterate(matrices, settings["ns_steps"], settings["coefficients"])

    def adjusted(matrices: Tensor) -> Tensor:
        return iterate(matrices) * _adjustment(settings, matrices.shape[1], matrices.shape[2])

    if not settings["split"]:
        return iterate(directions)
    outputs = 2 if settings["transposed"] else 1
    parts = torch.split(directions, settings["split"], outputs)
    joined = torch.cat([adjusted(part) for part in parts], outputs)
    if settings["match_joint_norm"]:
        joined *= _norms(adjusted(directions)) / _norms(joined).clamp(min=1e-30)
    return joined


def rate(settings: dict[str, Any], rows: int, columns: int) -> float:
    """The learning rate, adjusted to the shape unless each part of the matrix has its own."""
    lr: float = settings["lr"]
    return lr if settings["split"] else lr * _adjustment(settings, rows, columns)


def _adjustment(settings: dict[str, Any], rows: int, columns: int) -> float:
    if settings["adjust_lr"] != "original":
        return float(0.2 * max(rows, columns) ** 0.5)
    outputs, inputs = (columns, rows) if settings["transposed"] else (rows, columns)
    return float(max(1, outputs / inputs) ** 0.5)


def _norms(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return norms


def _iterate(x: Tensor, steps: int, coefficients: str) -> Tensor:
    """The Gram matrix is that of the shorter side, and nothing is transposed in memory."""
    is_tall = x.shape[1] > x.shape[2]
    with without_autocast(x):
        x = x / (_norms(x) + NORM_EPSILON)
        for a, b, c in _native.polynomials(coefficients, steps):
            gram = x.mT @ x if is_tall else x @ x.mT
            polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            x = torch.baddbmm(x, *((x, polynomial) if is_tall else (polynomial, x)), beta=a)
    return x
