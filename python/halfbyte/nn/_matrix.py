"""One packed matrix in a tensor of bytes, and its products without gradients."""

import contextlib
import mmap
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfbyte import _backend, _cpu, _native, _tensors
from halfbyte._encoding import Encoding
from halfbyte._quantize import QuantizedTensor
from halfbyte._tensors import lend
from halfbyte.nn import _products, _tensor_matrix
from halfbyte.nn._spec import Spec, parse
from halfbyte.nn._tensor_matrix import TensorMatrix

CPU = torch.device("cpu")
HUGE_PAGE = 2 << 20


class Matrix(NamedTuple):
    """The codes and scales of a matrix, and how to read them."""

    storage: Tensor
    spec: Spec

    @staticmethod
    def pack(
        encoding: Encoding,
        packed: _native.Packed,
        compute: str,
        input_scale: float | None,
        device: torch.device = CPU,
    ) -> "Matrix":
        if device.type == "meta":
            raise ValueError("packed weights cannot go to meta, which would lose them")
        is_tiled = _backend.of(device) == "native"
        spec = parse(Spec.of(encoding, packed, is_tiled, compute, input_scale).text)
        if not is_tiled:
            return Matrix(_tensor_matrix.to_bytes(spec, packed).to(device), spec)
        tiles = _native.Tiles(_cpu.current(), packed)
        spec.remember(tiles)
        storage = allocate(spec.blueprint.bytes())
        tiles.store(lend(storage))
        return Matrix(storage, spec)

    @staticmethod
    def of(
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
        return Matrix.pack(weights._encoding, weights._packed, compute, input_scale, device)

    @property
    def device(self) -> torch.device:
        return self.storage.device

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and block scales."""
        return self.spec.blueprint.weight_bytes() if self.spec.is_tiled else self.untiled.bytes()

    @property
    def untiled(self) -> TensorMatrix:
        return TensorMatrix(self.spec, self.storage)

    def lent(self) -> tuple[_native.Blueprint, object, bool, float | None]:
        """The layer as `_native.forward` takes it."""
        spec = self.spec
        return spec.blueprint, self._lent_bytes(), spec.compute == "int8", spec.input_scale

    def to(self, device: torch.device) -> "Matrix":
        return Matrix.of(self.quantized(), self.spec.compute, self.spec.input_scale, device)

    def quantized(self, dtype: torch.dtype = torch.float32) -> QuantizedTensor:
        spec = self.spec
        if spec.is_tiled:
            packed = spec.blueprint.packed(_cpu.current(), self._lent_bytes())
        else:
            packed = self.untiled.packed()
        return QuantizedTensor(spec.encoding, packed, torch.Size([spec.rows, spec.columns]), dtype)

    def read(self, start: int, end: int) -> Tensor:
        """Rows in f32."""
        if not self.spec.is_tiled:
            return self.untiled.read(start, end)
        rows = _tensors.empty(end - start, self.spec.columns)
        self.spec.blueprint.read_rows(_cpu.current(), self._lent_bytes(), (start, end), lend(rows))
        return rows

    def gather(self, indices: Tensor) -> Tensor:
        """The rows in f32 that a tensor of any shape lists."""
        height, width = self.spec.rows, self.spec.columns
        if indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"a table's indices must be int32 or int64, not {indices.dtype}")
        if indices.device != self.device:
            raise ValueError(
                f"the indices are on {indices.device}, but the table is on {self.device}; move one"
            )
        flat = indices.flatten().long().contiguous()
        # Elsewhere the check would wait for the device, which has one of its own.
        if flat.is_cpu and len(outside := flat[(flat < 0) | (flat >= height)]):
            raise IndexError(f"index {int(outside[0])} is outside a table of {height} rows")
        if self.spec.is_tiled:
            rows = _tensors.empty(len(flat), width)
            self.spec.blueprint.gather_rows(self._lent_bytes(), lend(flat), lend(rows))
        else:
            rows = self.untiled.gather(flat.masked_fill(flat < 0, height))
        return rows.view(*indices.shape, width)

    def multiply_transposed(self, input: Tensor, dtype: torch.dtype) -> Tensor:
        """`input @ weights` as `dtype`, which is the gradient of a layer's input."""
        if not self.spec.is_tiled:
            return _products.multiply_transposed(self.storage, self.spec, input).to(dtype)
        output = _tensors.empty(*input.shape[:-1], self.spec.columns)
        tensors = self._lent_bytes(), _tensors.lend_floats(input), lend(output)
        self.spec.blueprint.multiply_transposed(_cpu.current(), *tensors)
        return output.to(dtype)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        # Tiles are no stored format.
        return Matrix.of, (self.quantized(), self.spec.compute, self.spec.input_scale, self.device)

    def _lent_bytes(self) -> object:
        storage = self.storage
        # A loader may put the bytes anywhere, but torch's own allocations start on a cache line.
        return lend(storage.clone() if storage.data_ptr() % 64 else storage)


def allocate(length: int) -> Tensor:
    """Zeroed bytes, on huge pages if possible, since decoding reads every weight for each token."""
    # An inference tensor could not be saved for a later backward pass.
    with torch.inference_mode(False):
        if length < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.zeros(length, dtype=torch.uint8, device=CPU)
        memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE)
        # Only a hint: small pages are slower, not wrong.
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(memory, dtype=torch.uint8)


def multiply(
    matrices: Sequence[Matrix], input: Tensor | QuantizedTensor, swiglu: bool = False
) -> Tensor:
    """The products side by side, without a gradient. Those of tiles are in f32."""
    first = matrices[0]
    _check_input(first, input)
    if not first.spec.is_tiled:
        return _multiply_untiled(matrices, input, swiglu)
    given = input._packed if isinstance(input, QuantizedTensor) else _tensors.lend_floats(input)
    width = first.spec.rows if swiglu else sum(matrix.spec.rows for matrix in matrices)
    output = _tensors.empty(*input.shape[:-1], width)
    layers = [matrix.lent() for matrix in matrices]
    _native.forward(_cpu.current(), layers, given, lend(output), swiglu)
    return output


def linear(matrix: Matrix, input: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A layer's output as `dtype`, without a gradient."""
    spec = matrix.spec
    if not spec.is_tiled:
        _check_input(matrix, input)
        prepared = _products.prepare_input(input, spec, dtype)
        output = _products.multiply(matrix.storage, spec, prepared, bias)
        return output if output.dtype is dtype else output.to(dtype)
    shape = input.shape
    if input.dtype is torch.float32 and input.is_cpu and shape[-1:] == (spec.columns,):
        # In a small model, each call that this spares costs as much as a product.
        output = input.new_empty(shape[:-1] + (spec.rows,))
        _native.forward(
            _cpu.current(), [matrix.lent()], lend(input.contiguous()), lend(output), False
        )
    else:
        output = multiply([matrix], input)
    if bias is not None:
        output = output + bias
    return output if output.dtype == dtype else output.to(dtype)


def _check_input(matrix: Matrix, input: Tensor | QuantizedTensor) -> None:
    columns = matrix.spec.columns
    if input.shape[-1:] != (columns,):
        raise ValueError(f"the input has shape {list(input.shape)}, but the layer takes {columns}")
    if isinstance(input, QuantizedTensor):
        return
    _tensors.check_floats("the input", input)
    if input.device != matrix.device:
        raise ValueError(
            f"the input is on {input.device}, but the layer is on {matrix.device}; move one"
        )


def _multiply_untiled(
    matrices: Sequence[Matrix], input: Tensor | QuantizedTensor, swiglu: bool
) -> Tensor:
    first = matrices[0]
    if isinstance(input, QuantizedTensor):
        if first.spec.input_scale is None or input.format != "nvfp4":
            raise ValueError("encoded input needs the format nvfp4, and layers with an input scale")
        values = _tensors.from_bytes(input._packed.decode(_cpu.current()), torch.float32)
        rows = values.view(-1, first.spec.columns).to(first.device, torch.bfloat16)
    else:
        rows = input.detach().reshape(-1, first.spec.columns)
        rows = _products.prepare_input(rows, first.spec, _tensors.product_type(input))
    outputs = [_products.multiply(matrix.storage, matrix.spec, rows) for matrix in matrices]
    if swiglu:
        outputs = [torch.nn.functional.silu(outputs[0].float()) * outputs[1]]
    joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
    return joined.view(*input.shape[:-1], joined.shape[1])
