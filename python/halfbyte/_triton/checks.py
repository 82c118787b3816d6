"""Decides whether a kernel may run, and warns once where it may not."""

import functools
import warnings
from collections.abc import Callable, Hashable

import torch

# What torch, the driver, cuBLAS and cuSOLVER say of it.
LACK_OF_MEMORY = ("out of memory", "ALLOC_FAILED", "cusolverDnCreate")
_VERDICTS: dict[Hashable, bool] = {}


def is_sound(kernel: str, trial: Callable[..., None], device: torch.device, *case: object) -> bool:
    """Whether a kernel agrees with PyTorch on `device`. `trial` raises if it does not.

    `case` must hold everything that selects the kernel's binary.
    """
    key = trial, device, case
    if key in _VERDICTS:
        return _VERDICTS[key]
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        decline(kernel, "cannot be checked inside a CUDA graph (run the model once before)")
        return False
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            trial(device, *case)
    except Exception as error:  # Triton's failures share no base class.
        # Memory may be free at the next call.
        if any(words in str(error) for words in LACK_OF_MEMORY):
            decline(kernel, f"could not be checked, as {device} is out of memory")
            return False
        _VERDICTS[key] = False
        decline(kernel, f"failed its check on {device} ({error})")
    return _VERDICTS.setdefault(key, True)


@functools.cache
def decline(kernel: str, reason: str) -> None:
    warnings.warn(
        f"halfbyte's Triton kernel for {kernel} {reason}, so the slower PyTorch path is used",
        RuntimeWarning,
        stacklevel=1,
    )


def sample(device: torch.device, *shape: int, seed: int = 0) -> torch.Tensor:
    """Normal values for a trial, which leave torch's own generator alone."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def check_close(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = ((found.float() - expected.float()).norm() / expected.float().norm()).item()
    if not error <= tolerance:
        raise ArithmeticError(f"its result is off by {error:.1e}")
