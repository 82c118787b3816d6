"""Defines and launches kernels so that only types and constants decide which binary runs."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte import _private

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


class Launcher:
    """Launches one binary, whose arguments must keep their types and alignment from call to call.

    Triton's own launch looks the binary up each time, which takes longer than a small product.
    """

    def __init__(self, function: Any, device: torch.device, **constants: Any) -> None:
        self.function = function
        self.gpu = device.index if device.type == "cuda" else None
        self.options = {"maxnreg": USUAL_REGISTERS, "enable_fp_fusion": True} | constants
        # A kernel's constants follow its other arguments.
        self.constants = [constants[name] for name in function.arg_names if name in constants]
        self.binary: Any = None

    def __call__(self, grid: tuple[int, ...], *arguments: Any) -> None:
        if self.gpu is None:
            self.function[grid](*arguments, **self.options)
        elif self.gpu == _private.current_gpu():
            if self.binary is None:
                self.binary = self.function.warmup(*arguments, grid=grid, **self.options)
            _private.run_binary(self.binary, grid, self.gpu, arguments, self.constants)
        else:
            with torch.cuda.device(self.gpu):
                self(grid, *arguments)


_LAUNCHERS: dict[object, Launcher] = {}


def launch(function: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    """Runs on the device of the first argument, where Triton would take the current one."""
    device = arguments[0].device
    kinds = [
        (value.dtype, value.data_ptr() % ALIGNMENT) if isinstance(value, Tensor) else type(value)
        for value in arguments
    ]
    key = id(function), device, *kinds, *constants.items()
    launcher = _LAUNCHERS.get(key)
    if launcher is None:
        launcher = _LAUNCHERS[key] = Launcher(function, device, **constants)
    launcher(grid, *arguments)


def aligned(tensor: Tensor) -> Tensor:
    """The tensor as kernels read it, which is a copy only if it has to be."""
    if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def count_tiles(length: int, tile: int) -> int:
    return -(-length // tile)
