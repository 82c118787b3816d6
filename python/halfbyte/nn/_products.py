"""Products with untiled matrices: by Triton's kernels where they apply, and else slab by slab."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import linear

from halfbyte import _backend, _tensors
from halfbyte.nn._spec import Spec
from halfbyte.nn._tensor_matrix import TensorMatrix, round_to_nvfp4


def prepare_input(input: Tensor, spec: Spec, dtype: torch.dtype) -> Tensor:
    """The input in the type of its product. Only W4A4 rounds it further."""
    dtype = dtype if dtype.itemsize <= 4 else torch.float32
    if spec.input_scale is None:
        return input if input.dtype is dtype else input.to(dtype)
    if _uses_triton(input) and _kernels("activations").can_round(input, dtype):
        rounded: Tensor = _kernels("activations").round_to_nvfp4(input, spec.input_scale, dtype)
        return rounded
    return round_to_nvfp4(input, spec.input_scale).to(dtype)


def multiply(storage: Tensor, spec: Spec, input: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weights.T + bias`, in the input's type."""
    if bias is not None and (bias.shape, bias.device) != ((spec.rows,), input.device):
        return multiply(storage, spec, input) + bias
    if _uses_triton(input) and (product := _kernels("small_batch").find(spec, input, bias)):
        output: Tensor = product(storage, input, bias, None)
        return output
    bias = None if bias is None else bias.to(input.dtype)
    if (weights := _decoded_at_once(storage, spec, input)) is not None:
        return linear(input, weights, bias)
    matrix = TensorMatrix(spec, storage)
    output = input.new_empty(*input.shape[:-1], spec.rows)
    for start, end in matrix.slabs():
        slab = _tensors.narrow(matrix.read(start, end), input.dtype)
        output[..., start:end] = linear(input, slab, None if bias is None else bias[start:end])
    return output


def multiply_transposed(storage: Tensor, spec: Spec, gradient: Tensor) -> Tensor:
    """`gradient @ weights`."""
    gradient = gradient if gradient.dtype.itemsize <= 4 else gradient.float()
    if (weights := _decoded_at_once(storage, spec, gradient)) is not None:
        return gradient @ weights
    matrix = TensorMatrix(spec, storage)
    output = gradient.new_zeros(*gradient.shape[:-1], spec.columns, dtype=torch.float32)
    for start, end in matrix.slabs():
        output += gradient[..., start:end] @ _tensors.narrow(
            matrix.read(start, end), gradient.dtype
        )
    return output


def multiply_grouped(
    storage: Tensor, spec: Spec, input: Tensor, ends: Tensor, is_backward: bool
) -> Tensor:
    """Expert `i` takes the rows of `input` from `ends[i - 1]` to `ends[i]`."""
    width = spec.rows if is_backward else spec.columns
    if (input.shape[1], ends.shape, ends.dtype) != (width, (len(storage),), torch.int32):
        raise ValueError(f"these experts take rows of {width}, and {len(storage)} int32 offsets")
    if not input.device == ends.device == storage.device:
        raise ValueError(f"the experts are on {storage.device}, but not all their input; move it")
    if not is_backward:
        input = prepare_input(input, spec, input.dtype)
        if _uses_triton(input) and (
            fused := _kernels("small_batch").find(spec, input, None, len(ends))
        ):
            output: Tensor = fused(storage, input, None, ends)
            return output
    if (weights := _decoded_at_once(storage, spec, input)) is not None:
        weights = weights if is_backward else weights.mT
        return torch.nn.functional.grouped_mm(input.contiguous(), weights, offs=ends)
    output = input.new_zeros(len(input), spec.columns if is_backward else spec.rows)
    product = multiply_transposed if is_backward else multiply
    cuts = [0, *ends.tolist()]
    for expert, start, end in zip(storage, cuts, cuts[1:], strict=False):
        if start < end:
            output[start:end] = product(expert, spec, input[start:end])
    return output


@functools.cache
def _kernels(name: str) -> ModuleType:
    """Triton may be absent, and an import statement in each call would slow a small product."""
    return importlib.import_module(f"halfbyte._triton.{name}")


def _uses_triton(input: Tensor) -> bool:
    return input.numel() > 0 and _backend.of(input.device) == "triton"


def _decoded_at_once(storage: Tensor, spec: Spec, input: Tensor) -> Tensor | None:
    """All weights in the input's type, if a kernel decodes them and they fit."""
    if not _uses_triton(input):
        return None
    weights: Tensor | None = _kernels("decoding").try_decoding(storage, spec, input.dtype)
    return weights
