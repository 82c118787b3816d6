"""Triton kernels for CUDA. They have run in Triton's interpreter, but on no GPU."""

import contextlib
from typing import Any

import torch


def on(device: torch.device) -> Any:
    """Triton launches on the current device, whichever holds the tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
