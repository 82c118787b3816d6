"""Defines and launches kernels so that only types and constants decide which binary runs."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

# The bytes of the widest load.
ALIGNMENT = 16
# A thread's registers. Without a stated limit, the assembler spills a few to fit more programs.
USUAL_REGISTERS, MAX_REGISTERS = 128, 255


def kernel(*unaligned: str) -> Callable[[Any], Any]:
    """`triton.jit`, without its variants for integers that are 1 or divide by 16.

    Integers must be annotated. Tensors must be aligned, unless they are named in `unaligned`.
    """

    def define(function: Any) -> Any:
        annotations = inspect.get_annotations(function)
        integers = [name for name, kind in annotations.items() if isinstance(kind, tl.dtype)]
        return triton.jit(
            function, do_not_specialize=integers, do_not_specialize_on_alignment=list(unaligned)
        )

    return define


def launch(function: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Runs on the device of the first argument, where Triton would take the current one."""
    device = arguments[0].device
    constants.setdefault("maxnreg", USUAL_REGISTERS)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        function[grid](*arguments, **constants, enable_fp_fusion=True)


def aligned(tensor: Tensor) -> Tensor:
    """The tensor as kernels read it, which is a copy only if it has to be."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def count_tiles(length: int, tile: int) -> int:
    return -(-length // tile)
