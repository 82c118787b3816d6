"""Operators on a matrix's bytes and its spec's text, for autograd and for compiled graphs."""

from typing import Any

import torch
from torch import Tensor

from halfbyte import _tensors
from halfbyte._quantize import QuantizedTensor
from halfbyte.nn import _matrix, _products
from halfbyte.nn._matrix import Matrix
from halfbyte.nn._spec import parse


def linear(
    input: Tensor | QuantizedTensor, storage: Tensor, spec: str, bias: Tensor | None = None
) -> Tensor:
    """Like torch's. Encoded input gives bf16."""
    if isinstance(input, QuantizedTensor):
        output = _matrix.multiply([Matrix(storage, parse(spec))], input)
        output = output if bias is None else output + bias
        is_cast = torch.is_autocast_enabled(storage.device.type)
        return output.to(_tensors.product_type(output) if is_cast else torch.bfloat16)
    dtype = _tensors.product_type(input)
    is_trained = input.requires_grad or bias is not None and bias.requires_grad
    if (traces := is_traced()) or is_trained and torch.is_grad_enabled():
        recorded: Tensor = (product if traces else _Product.apply)(
            input, storage, spec, bias, dtype
        )
        return recorded
    return _matrix.linear(Matrix(storage, parse(spec)), input, bias, dtype)


def embedding(indices: Tensor, storage: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    """Like torch's."""
    if is_traced():
        return _tensors.narrow(lookup(indices, storage, spec), dtype)
    return _tensors.narrow(Matrix(storage, parse(spec)).gather(indices), dtype)


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]


@torch.library.custom_op("halfbyte::decode", mutates_args=())
def decode(storage: Tensor, spec: str) -> Tensor:
    matrix = Matrix(storage, parse(spec))
    return matrix.read(0, matrix.spec.rows)


@torch.library.custom_op("halfbyte::lookup", mutates_args=())
def lookup(indices: Tensor, storage: Tensor, spec: str) -> Tensor:
    return Matrix(storage, parse(spec)).gather(indices)


@torch.library.custom_op("halfbyte::product", mutates_args=())
def product(
    input: Tensor, storage: Tensor, spec: str, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    # Autograd would refuse in-place operations on a view.
    return _matrix.linear(Matrix(storage, parse(spec)), input, bias, dtype).detach()


@torch.library.custom_op("halfbyte::transposed_product", mutates_args=())
def transposed_product(input: Tensor, storage: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    return Matrix(storage, parse(spec)).multiply_transposed(input, dtype)


@torch.library.custom_op("halfbyte::grouped_product", mutates_args=())
def grouped_product(
    input: Tensor, storage: Tensor, spec: str, ends: Tensor, is_backward: bool
) -> Tensor:
    """Each expert's layer on its own rows of `input`, which `ends` divides. Or its gradient."""
    return _products.multiply_grouped(storage, parse(spec), input, ends, is_backward)


@decode.register_fake
def _decoded_shape(storage: Tensor, spec: str) -> Tensor:
    return storage.new_empty(parse(spec).rows, parse(spec).columns, dtype=torch.float32)


@lookup.register_fake
def _lookup_shape(indices: Tensor, storage: Tensor, spec: str) -> Tensor:
    return indices.new_empty(*indices.shape, parse(spec).columns, dtype=torch.float32)


@product.register_fake
def _product_shape(
    input: Tensor, storage: Tensor, spec: str, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return input.new_empty(*input.shape[:-1], parse(spec).rows, dtype=dtype)


@transposed_product.register_fake
def _transposed_shape(input: Tensor, storage: Tensor, spec: str, dtype: torch.dtype) -> Tensor:
    return input.new_empty(*input.shape[:-1], parse(spec).columns, dtype=dtype)


@grouped_product.register_fake
def _grouped_shape(
    input: Tensor, storage: Tensor, spec: str, ends: Tensor, is_backward: bool
) -> Tensor:
    return input.new_empty(len(input), parse(spec).columns if is_backward else parse(spec).rows)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, storage, ctx.spec, bias, _ = inputs
    ctx.input_type = input.dtype
    ctx.bias_shape = None if bias is None else bias.shape
    ctx.save_for_backward(storage)


def _backward(ctx: Any, gradient: Tensor, is_eager: bool = False) -> tuple[Tensor | None, ...]:
    [storage] = ctx.saved_tensors
    of_input = of_bias = None
    if ctx.needs_input_grad[0] and is_eager:
        of_input = Matrix(storage, parse(ctx.spec)).multiply_transposed(gradient, ctx.input_type)
    elif ctx.needs_input_grad[0]:
        of_input = transposed_product(gradient, storage, ctx.spec, ctx.input_type)
    if ctx.needs_input_grad[3]:
        of_bias = gradient.float().sum_to_size(ctx.bias_shape)
    return of_input, None, None, of_bias, None


class _Product(torch.autograd.Function):
    """`product` outside a graph, where an operator's dispatch takes as long as a GPU's work."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        input, storage, spec, bias, dtype = inputs
        output = _matrix.linear(Matrix(storage, parse(spec)), input, bias, dtype).detach()
        _remember(ctx, inputs, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # The operator refuses a second derivative, which the kernels would take for zero.
        return _backward(ctx, gradient, not is_traced() and not torch.is_grad_enabled())


def _remember_groups(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, storage, ctx.spec, ends, ctx.is_backward = inputs
    ctx.save_for_backward(storage, ends)


def _grouped_backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    storage, ends = ctx.saved_tensors
    of_input = grouped_product(gradient, storage, ctx.spec, ends, not ctx.is_backward)
    return of_input, None, None, None, None


product.register_autograd(_backward, setup_context=_remember)
grouped_product.register_autograd(_grouped_backward, setup_context=_remember_groups)
