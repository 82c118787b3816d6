"""Chooses between the Rust core, plain PyTorch and Triton."""

import functools
import importlib.util
import os
import warnings
from collections.abc import Callable

import torch

BACKENDS = ("native", "torch", "triton")


def of(device: torch.device) -> str:
    """The back end for tensors on `device`, unless HALFBYTE_BACKEND forces one."""
    forced = os.environ.get("HALFBYTE_BACKEND")
    if not forced:
        return _usual(device)
    if forced not in BACKENDS:
        raise ValueError(f"HALFBYTE_BACKEND is {forced!r}, but must be native, torch or triton")
    # Triton's interpreter runs anywhere.
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1" and _has_triton()
    if forced not in ("torch", _usual(device)) and not (forced == "triton" and is_interpreted):
        raise ValueError(f"HALFBYTE_BACKEND is {forced}, which cannot run on {device}; unset it")
    return forced


def is_cpu_native() -> bool:
    """Whether no other back end is forced on tensors on the CPU."""
    return os.environ.get("HALFBYTE_BACKEND", "") in ("", "native")


@functools.cache
def _usual(device: torch.device) -> str:
    if device.type == "cpu":
        return "native"
    return "triton" if device.type == "cuda" and _has_triton() else "torch"


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def is_sound(kernel: str, trial: Callable[..., None], device: torch.device, *case: object) -> bool:
    """Whether a Triton kernel agrees with PyTorch on `device`. `trial` raises if it does not."""
    try:
        with torch.no_grad():
            trial(device, *case)
    except Exception as error:  # Triton's failures share no base class.
        warnings.warn(
            f"halfbyte's Triton kernel for {kernel} failed its check on {device}, so the slower "
            f"PyTorch path is used: {error}",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True


def sample(device: torch.device, *shape: int, seed: int = 0) -> torch.Tensor:
    """Normal values for a trial, which leave torch's own generator alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def check_close(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = ((found.float() - expected.float()).norm() / expected.float().norm()).item()
    if not error <= tolerance:
        raise ArithmeticError(f"its result is off by {error:.1e}")
