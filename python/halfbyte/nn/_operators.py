"""Operators on a matrix's bytes and its spec's text, for autograd and for compiled graphs."""

from typing import Any

import torch
from torch import Tensor

from halfbyte import _cpu, _native, _tensors
from halfbyte._quantize import QuantizedTensor
from halfbyte._tensors import lend
from halfbyte.nn._matrix import Matrix, multiply
from halfbyte.nn._spec import parse


def linear(
    input: Tensor | QuantizedTensor, storage: Tensor, spec: str, bias: Tensor | None = None
) -> Tensor:
    """Like torch's. Encoded input gives bf16."""
    if isinstance(input, QuantizedTensor):
        output, dtype = multiply([Matrix(storage, parse(spec))], input), torch.bfloat16
    elif is_traced() or input.requires_grad and torch.is_grad_enabled():
        output, dtype = product(input, storage, spec), input.dtype
    else:
        output, dtype = _quick_product(input, Matrix(storage, parse(spec))), input.dtype
    if bias is not None:
        output = output + bias
    device_type = "cpu" if storage.is_cpu else storage.device.type
    if torch.is_autocast_enabled(device_type) and dtype is not torch.float64:
        dtype = torch.get_autocast_dtype(device_type)
    return output if output.dtype == dtype else output.to(dtype)


def embedding(indices: Tensor, storage: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    """Like torch's."""
    if is_traced():
        return _tensors.narrow(lookup(indices, storage, spec), dtype)
    return _tensors.narrow(Matrix(storage, parse(spec)).gather(indices), dtype)


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


def _quick_product(input: Tensor, matrix: Matrix) -> Tensor:
    """In a small model, each call that this spares costs as much as a product."""
    spec, shape = matrix.spec, input.shape
    is_usual = spec.is_tiled and input.dtype is torch.float32 and input.is_cpu
    if not is_usual or shape[-1:] != (spec.columns,):
        return multiply([matrix], input)
    output = input.new_empty(shape[:-1] + (spec.rows,))
    _native.forward(_cpu.current(), [matrix.lent()], lend(input.contiguous()), lend(output), False)
    return output


@torch.library.custom_op("halfbyte::decode", mutates_args=())
def decode(storage: Tensor, spec: str) -> Tensor:
    matrix = Matrix(storage, parse(spec))
    return matrix.read(0, matrix.spec.rows)


@torch.library.custom_op("halfbyte::lookup", mutates_args=())
def lookup(indices: Tensor, storage: Tensor, spec: str) -> Tensor:
    return Matrix(storage, parse(spec)).gather(indices)


@torch.library.custom_op("halfbyte::product", mutates_args=())
def product(input: Tensor, storage: Tensor, spec: str) -> Tensor:
    return multiply([Matrix(storage, parse(spec))], input)


@torch.library.custom_op("halfbyte::transposed_product", mutates_args=())
def transposed_product(input: Tensor, storage: Tensor, spec: str, is_narrow: bool) -> Tensor:
    return Matrix(storage, parse(spec)).multiply_transposed(input, is_narrow)


@decode.register_fake
def _decoded_shape(storage: Tensor, spec: str) -> Tensor:
    return storage.new_empty(parse(spec).rows, parse(spec).columns, dtype=torch.float32)


@lookup.register_fake
def _lookup_shape(indices: Tensor, storage: Tensor, spec: str) -> Tensor:
    return indices.new_empty(*indices.shape, parse(spec).columns, dtype=torch.float32)


@product.register_fake
def _product_shape(input: Tensor, storage: Tensor, spec: str) -> Tensor:
    return input.new_empty(*input.shape[:-1], parse(spec).rows, dtype=torch.float32)


@transposed_product.register_fake
def _transposed_shape(input: Tensor, storage: Tensor, spec: str, is_narrow: bool) -> Tensor:
    return input.new_empty(*input.shape[:-1], parse(spec).columns, dtype=torch.float32)


def _remember(ctx: Any, inputs: tuple[Tensor, Tensor, str], output: Tensor) -> None:
    input, storage, ctx.spec = inputs
    ctx.dtype = input.dtype
    ctx.save_for_backward(storage)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
    [storage] = ctx.saved_tensors
    is_narrow = ctx.dtype is torch.bfloat16
    return transposed_product(gradient, storage, ctx.spec, is_narrow).to(ctx.dtype), None, None


product.register_autograd(_backward, setup_context=_remember)
