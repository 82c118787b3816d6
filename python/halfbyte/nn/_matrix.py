"""One matrix on its device, and its products with and without gradients."""

import itertools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from halfbyte import _backend, _cpu, _native, _tensors
from halfbyte._arguments import choice, number
from halfbyte._encoding import Encoding
from halfbyte._quantize import QuantizedTensor
from halfbyte._tensors import lend
from halfbyte.nn._tensor_matrix import TensorMatrix, round_to_nvfp4

CPU = torch.device("cpu")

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
        self,
        encoding: Encoding,
        packed: _native.Packed,
        compute: str,
        input_scale: float | None,
        device: torch.device = CPU,
    ) -> None:
        self.encoding, self.compute, self.device = encoding, check_compute(compute), device
        self.input_scale = None if input_scale is None else number("input_scale", input_scale)
        if compute == "float" and input_scale is not None:
            raise ValueError('compute="float" leaves the input unrounded; drop it or input_scale')
        if device.type == "meta":
            raise ValueError("packed weights cannot go to meta, which would lose them")
        self.store: _native.Linear | TensorMatrix
        if _backend.of(device) == "native":
            self.store = _native.Linear(_cpu.current(), packed, compute == "int8", self.input_scale)
        elif (
            self.input_scale is None
            or encoding.format == "nvfp4"
            and 0 < self.input_scale < math.inf
        ):
            self.store = TensorMatrix(encoding, packed, device)
        else:
            raise ValueError("an input scale needs NVFP4 weights, and must be finite and positive")
        self.rows, self.columns = packed.shape()
        self.handle = next(_HANDLES)
        _BY_HANDLE[self.handle] = self

    @classmethod
    def of(
        cls,
        weights: QuantizedTensor,
        compute: str,
        input_scale: float | None,
        device: torch.device = CPU,
    ) -> "Matrix":
        if tuple(weights.shape) != weights._packed.shape():
            multiple = weights._encoding.width_multiple
            raise ValueError(
                f"the weights have shape {list(weights.shape)}, but {weights.format} needs a "
                f"matrix whose width divides by {multiple}; the int and nf formats take any width"
            )
        return cls(weights._encoding, weights._packed, compute, input_scale, device)

    def to(self, device: torch.device) -> "Matrix":
        if device == self.device:
            return self
        return Matrix.of(self.quantized(), self.compute, self.input_scale, device)

    def quantized(self, dtype: torch.dtype = torch.float32) -> QuantizedTensor:
        shape = torch.Size([self.rows, self.columns])
        return QuantizedTensor(self.encoding, self.store.packed(_cpu.current()), shape, dtype)

    def read(self, start: int, end: int) -> torch.Tensor:
        if isinstance(self.store, TensorMatrix):
            return self.store.read(start, end)
        rows = _tensors.empty(end - start, self.columns)
        self.store.read_rows(_cpu.current(), start, end, lend(rows))
        return rows

    def gather(self, indices: torch.Tensor) -> torch.Tensor:
        """The rows in f32 that a tensor of any shape lists."""
        if indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"a table's indices must be int32 or int64, not {indices.dtype}")
        if indices.device != self.device:
            raise ValueError(
                f"the indices are on {indices.device}, but the table is on {self.device}; move one"
            )
        flat = indices.flatten().long().contiguous()
        # Elsewhere the check would wait for the device, which has one of its own.
        if flat.is_cpu and len(outside := flat[(flat < 0) | (flat >= self.rows)]):
            raise IndexError(f"index {int(outside[0])} is outside a table of {self.rows} rows")
        if isinstance(self.store, TensorMatrix):
            rows = self.store.gather(flat.masked_fill(flat < 0, self.rows))
        else:
            rows = _tensors.empty(len(flat), self.columns)
            self.store.gather_rows(lend(flat), lend(rows))
        return rows.view(*indices.shape, self.columns)

    def __deepcopy__(self, _: object) -> "Matrix":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Matrix.of, (self.quantized(), self.compute, self.input_scale, self.device)


def multiply(
    matrices: Sequence[Matrix], input: torch.Tensor | QuantizedTensor, swiglu: bool = False
) -> torch.Tensor:
    """The products side by side, in f32 and without a gradient."""
    first, shape = matrices[0], input.shape
    if shape[-1:] != (first.columns,):
        raise ValueError(f"the input has shape {list(shape)}, but the layer takes {first.columns}")
    if not isinstance(input, QuantizedTensor):
        _tensors.check_floats("the input", input)
        if input.device != first.device:
            raise ValueError(
                f"the input is on {input.device}, but the layer is on {first.device}; move one"
            )
    natives = [one.store for one in matrices if isinstance(one.store, _native.Linear)]
    if not natives:
        return _multiply_tensors(matrices, input, swiglu)
    given = input._packed if isinstance(input, QuantizedTensor) else _tensors.lend_floats(input)
    width = first.rows if swiglu else sum(matrix.rows for matrix in matrices)
    output = _tensors.empty(*shape[:-1], width)
    _native.forward(_cpu.current(), natives, given, lend(output), swiglu)
    return output


def _multiply_tensors(
    matrices: Sequence[Matrix], input: torch.Tensor | QuantizedTensor, swiglu: bool
) -> torch.Tensor:
    """Only W4A4 rounds the input here."""
    first = matrices[0]
    if isinstance(input, QuantizedTensor):
        if first.input_scale is None or input.format != "nvfp4":
            raise ValueError("encoded input needs the format nvfp4, and layers with an input scale")
        rows = _tensors.from_bytes(input._packed.decode(_cpu.current()), torch.float32).to(
            first.device
        )
    else:
        rows = input.detach() if input.dtype.itemsize <= 4 else input.detach().float()
        rows = rows if first.input_scale is None else round_to_nvfp4(rows, first.input_scale)
    stores = [one.store for one in matrices if isinstance(one.store, TensorMatrix)]
    outputs = [store.multiply(rows.reshape(-1, first.columns)) for store in stores]
    if swiglu:
        outputs = [torch.nn.functional.silu(outputs[0]) * outputs[1]]
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
    return joined.view(*input.shape[:-1], joined.shape[1])


def linear(
    input: torch.Tensor | QuantizedTensor, matrix: Matrix, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Like torch's. Encoded input gives bf16."""
    if isinstance(input, QuantizedTensor):
        output, dtype = multiply([matrix], input), torch.bfloat16
    elif torch.compiler.is_compiling() or input.requires_grad and torch.is_grad_enabled():
        output, dtype = _product(input, matrix.handle, matrix.rows), input.dtype
    elif (
        isinstance(matrix.store, _native.Linear)
        and input.dtype is torch.float32
        and input.is_cpu
        and input.shape[-1:] == (matrix.columns,)
    ):
        # In a small model, each call that this path spares costs as much as a product.
        output, dtype = input.new_empty(input.shape[:-1] + (matrix.rows,)), torch.float32
        _native.forward(
            _cpu.current(), [matrix.store], lend(input.contiguous()), lend(output), False
        )
    else:
        output, dtype = multiply([matrix], input), input.dtype
    if bias is not None:
        output = output + bias
    if torch.is_autocast_enabled(matrix.device.type) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(matrix.device.type)
    return output if output.dtype == dtype else output.to(dtype)


def embedding(indices: torch.Tensor, matrix: Matrix, dtype: torch.dtype) -> torch.Tensor:
    """Like torch's."""
    if torch.compiler.is_compiling():
        return _tensors.narrow(_lookup(indices, matrix.handle, matrix.columns), dtype)
    return _tensors.narrow(matrix.gather(indices), dtype)


@torch.library.custom_op("halfbyte::lookup", mutates_args=())
def _lookup(indices: torch.Tensor, handle: int, width: int) -> torch.Tensor:
    return _BY_HANDLE[handle].gather(indices)


@_lookup.register_fake
def _shape_of_rows(indices: torch.Tensor, handle: int, width: int) -> torch.Tensor:
    return indices.new_empty(*indices.shape, width, dtype=torch.float32)


@torch.library.custom_op("halfbyte::product", mutates_args=())
def _product(input: torch.Tensor, handle: int, width: int) -> torch.Tensor:
    return multiply([_BY_HANDLE[handle]], input)


@torch.library.custom_op("halfbyte::transposed_product", mutates_args=())
def _transposed_product(input: torch.Tensor, handle: int, width: int, narrow: bool) -> torch.Tensor:
    matrix = _BY_HANDLE[handle]
    rows, step = input.reshape(-1, matrix.rows).float(), 16 * max(1, SLAB_VALUES // 16 // width)
    output = rows.new_zeros(len(rows), width)
    if isinstance(matrix.store, TensorMatrix):
        # Off the CPU, bf16 is much faster and has the range that gradients need.
        dtype = torch.float32 if matrix.device.type == "cpu" or not narrow else torch.bfloat16
        for start, end in matrix.store.slabs():
            output += rows[:, start:end].to(dtype) @ matrix.read(start, end).to(dtype)
    else:
        for start in range(0, matrix.rows, step):
            end = min(start + step, matrix.rows)
            output.addmm_(rows[:, start:end], matrix.read(start, end))
    return output.view(*input.shape[:-1], width)


def _shape_of(input: torch.Tensor, handle: int, width: int, narrow: bool = False) -> torch.Tensor:
    return input.new_empty(*input.shape[:-1], width, dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[torch.Tensor, int, int], output: torch.Tensor) -> None:
    input, ctx.handle, _ = inputs
    ctx.width, ctx.dtype = input.shape[-1], input.dtype
    # This keeps the matrix alive until the backward pass.
    ctx.matrix = _BY_HANDLE.get(ctx.handle) if isinstance(ctx.handle, int) else None


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
    narrow = ctx.dtype is torch.bfloat16
    return _transposed_product(gradient, ctx.handle, ctx.width, narrow).to(ctx.dtype), None, None


_product.register_fake(_shape_of)
_transposed_product.register_fake(_shape_of)
_product.register_autograd(_backward, setup_context=_remember)
