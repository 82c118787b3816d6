"""Chooses between the Rust core, plain PyTorch and Triton."""

import functools
import importlib.util
import os
import warnings

import torch

BACKENDS = ("native", "torch", "triton")
# The first with tensor cores for bf16.
OLDEST_CAPABILITY = (8, 0)


def of(device: torch.device) -> str:
    """The back end for tensors on `device`, unless HALFBYTE_BACKEND forces one."""
    forced = os.environ.get("HALFBYTE_BACKEND")
    if not forced:
        return _usual(device)
    if forced not in BACKENDS:
        raise ValueError(f"HALFBYTE_BACKEND is {forced!r}, but must be native, torch or triton")
    # Triton's interpreter runs anywhere.
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1" and _has_triton()
    runs_anywhere = forced == "torch" or forced == "triton" and is_interpreted
    if not runs_anywhere and forced != _usual(device):
        raise ValueError(f"HALFBYTE_BACKEND is {forced}, which cannot run on {device}; unset it")
    return forced


def is_cpu_native() -> bool:
    """Whether no other back end is forced on tensors on the CPU."""
    return os.environ.get("HALFBYTE_BACKEND", "") in ("", "native")


@functools.cache
def _usual(device: torch.device) -> str:
    if device.type == "cpu":
        return "native"
    if device.type != "cuda" or not _has_triton():
        return "torch"
    if torch.version.hip or torch.cuda.get_device_capability(device) < OLDEST_CAPABILITY:
        warnings.warn(
            f"halfbyte's Triton kernels need an NVIDIA GPU from Ampere on, which {device} is not, "
            "so the slower PyTorch path is used",
            RuntimeWarning,
            stacklevel=1,
        )
        return "torch"
    return "triton"


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
