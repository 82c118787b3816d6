"""One matrix in the kernels' layout, and its products with and without gradients."""

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from halfbyte import _cpu, _native, _tensors
from halfbyte._arguments import choice, number
from halfbyte._encoding import Encoding
from halfbyte._quantize import QuantizedTensor
from halfbyte._tensors import lend

# The weights that a backward pass decodes at once.
SLAB_VALUES = 1 << 19

# A compiled graph can hold numbers but no objects.
_BY_HANDLE: "weakref.WeakValueDictionary[int, Matrix]" = weakref.WeakValueDictionary()
_HANDLES = itertools.count()


def check_compute(compute: str) -> str:
    return str(choice("compute", compute, ("int8", "float")))


class Matrix:
    """It never changes, so copies share it."""

    def __init__(
        self, encoding: Encoding, packed: _native.Packed, compute: str, input_scale: float | None
    ) -> None:
        self.encoding, self.compute = encoding, check_compute(compute)
        self.input_scale = None if input_scale is None else number("input_scale", input_scale)
        if compute == "float" and input_scale is not None:
            raise ValueError('compute="float" leaves the input unrounded; drop it or input_scale')
        self.native = _native.Linear(_cpu.current(), packed, compute == "int8", self.input_scale)
        self.rows, self.columns = packed.shape()
        self.handle = next(_HANDLES)
        _BY_HANDLE[self.handle] = self

    @classmethod
    def of(cls, weights: QuantizedTensor, compute: str, input_scale: float | None) -> "Matrix":
        if tuple(weights.shape) != weights._packed.shape():
            multiple = weights._encoding.width_multiple
            raise ValueError(
                f"the weights have shape {list(weights.shape)}, but {weights.format} needs a "
                f"matrix whose width divides by {multiple}; the int and nf formats take any width"
            )
        return cls(weights._encoding, weights._packed, compute, input_scale)

    def quantized(self, dtype: torch.dtype = torch.float32) -> QuantizedTensor:
        shape = torch.Size([self.rows, self.columns])
        return QuantizedTensor(self.encoding, self.native.packed(_cpu.current()), shape, dtype)

    def read(self, start: int, end: int) -> torch.Tensor:
        rows = _tensors.empty(end - start, self.columns)
        self.native.read_rows(_cpu.current(), start, end, lend(rows))
        return rows

    def __deepcopy__(self, _: object) -> "Matrix":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Matrix.of, (self.quantized(), self.compute, self.input_scale)


def multiply(
    matrices: Sequence[Matrix], input: torch.Tensor | QuantizedTensor, swiglu: bool = False
) -> torch.Tensor:
    """The products side by side, in f32 and without a gradient."""
    first, shape = matrices[0], input.shape
    if shape[-1:] != (first.columns,):
        raise ValueError(f"the input has shape {list(shape)}, but the layer takes {first.columns}")
    if isinstance(input, QuantizedTensor):
        given: object = input._packed
    else:
        _tensors.check_floats("the input", input)
        given = _tensors.lend_floats(input)
    width = first.rows if swiglu else sum(matrix.rows for matrix in matrices)
    output = _tensors.empty(*shape[:-1], width)
    natives = [matrix.native for matrix in matrices]
    _native.forward(_cpu.current(), natives, given, lend(output), swiglu)
    return output


def linear(
    input: torch.Tensor | QuantizedTensor, matrix: Matrix, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Like torch's. Encoded input gives bf16."""
    if isinstance(input, QuantizedTensor):
        output, dtype = multiply([matrix], input), torch.bfloat16
    elif torch.compiler.is_compiling() or input.requires_grad and torch.is_grad_enabled():
        output, dtype = _product(input, matrix.handle, matrix.rows), input.dtype
    elif input.dtype is torch.float32 and input.is_cpu and input.shape[-1:] == (matrix.columns,):
        # In a small model, each call that this path spares costs as much as a product.
        output, dtype = input.new_empty(input.shape[:-1] + (matrix.rows,)), torch.float32
        _native.forward(
            _cpu.current(), [matrix.native], lend(input.contiguous()), lend(output), False
        )
    else:
        output, dtype = multiply([matrix], input), input.dtype
    if bias is not None:
        output = output + bias
    if torch.is_autocast_enabled("cpu") and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
    return output if output.dtype == dtype else output.to(dtype)


@torch.library.custom_op("halfbyte::product", mutates_args=())
def _product(input: torch.Tensor, handle: int, width: int) -> torch.Tensor:
    return multiply([_BY_HANDLE[handle]], input)


@torch.library.custom_op("halfbyte::transposed_product", mutates_args=())
def _transposed_product(input: torch.Tensor, handle: int, width: int) -> torch.Tensor:
    matrix = _BY_HANDLE[handle]
    rows, step = input.reshape(-1, matrix.rows).float(), 16 * max(1, SLAB_VALUES // 16 // width)
    output = rows.new_zeros(len(rows), width)
    for start in range(0, matrix.rows, step):
        end = min(start + step, matrix.rows)
        output.addmm_(rows[:, start:end], matrix.read(start, end))
    return output.view(*input.shape[:-1], width)


def _shape_of(input: torch.Tensor, handle: int, width: int) -> torch.Tensor:
    return input.new_empty(*input.shape[:-1], width, dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[torch.Tensor, int, int], output: torch.Tensor) -> None:
    input, ctx.handle, _ = inputs
    ctx.width, ctx.dtype = input.shape[-1], input.dtype
    # This keeps the matrix alive until the backward pass.
    ctx.matrix = _BY_HANDLE.get(ctx.handle) if isinstance(ctx.handle, int) else None


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    return _transposed_product(gradient, ctx.handle, ctx.width).to(ctx.dtype), None, None


_product.register_fake(_shape_of)
_transposed_product.register_fake(_shape_of)
_product.register_autograd(_backward, setup_context=_remember)
