"""What torch's functions do with a packed weight. After NotImplemented they decode it."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfbyte import _private
from halfbyte.nn import _operators
from halfbyte.nn._adapted import AdaptedStack, Transposed, multiply_groups
from halfbyte.nn._decoded import ReadOnly
from halfbyte.nn._weight import HANDLERS, PackedWeight

Handler = Callable[..., Any]
DATA: Any = Tensor.data
REQUIRES_GRAD: Any = Tensor.requires_grad
CASTS = ("to", "type", "type_as", "cpu", "cuda", "xpu", "float", "double", "half", "bfloat16")


def handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _is_matrix(weight: object, is_transposed: bool) -> bool:
    if not isinstance(weight, PackedWeight):
        return False
    return not weight.is_stack and weight.is_transposed == is_transposed


@handles(torch.nn.functional.linear)
def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if not _is_matrix(weight, is_transposed=False):
        return NotImplemented
    return _operators.linear(input, weight.packed, weight.spec_text, bias)


@handles(torch.matmul, Tensor.matmul, Tensor.__matmul__)
def _matmul(input: Tensor, other: Any, out: Tensor | None = None) -> Any:
    if not _is_matrix(other, is_transposed=True) or out is not None:
        return NotImplemented
    return _operators.linear(input, other.packed, other.spec_text)


@handles(torch.nn.functional.embedding)
def _embedding(
    input: Tensor, weight: Any, padding_idx: object = None, max_norm: object = None, **_: object
) -> Any:
    if not _is_matrix(weight, is_transposed=False) or max_norm is not None:
        return NotImplemented
    return _operators.embedding(input, weight.packed, weight.spec_text, weight.dtype)


@handles(torch.baddbmm)
def _add_low_rank(input: Any, *factors: Tensor, alpha: float = 1, **others: object) -> Any:
    """peft adapts experts with this sum, which is left unevaluated."""
    if not isinstance(input, PackedWeight) or not input.is_stack or _operators.is_traced():
        return NotImplemented
    if others or len(factors) != 2:
        return NotImplemented
    left, right = factors
    if (*left.shape[:2], right.shape[2]) != input.shape:
        return NotImplemented
    return AdaptedStack(input, left, right, alpha)


@handles(Tensor.transpose)
def _transpose(weight: PackedWeight, *dimensions: Any, **named: Any) -> Any:
    return Transposed.of(weight, dimensions) if weight.is_stack else NotImplemented


@handles(*_private.GROUPED_MM)
def _grouped_mm(*args: Any, **kwargs: Any) -> Any:
    return multiply_groups(*args, **kwargs)


@handles(Tensor.__getitem__)
def _index(weight: Any, index: Any) -> Any:
    if not isinstance(weight, PackedWeight) or _operators.is_traced():
        return NotImplemented
    if weight.is_stack:
        is_number = type(index) is int or type(index) is Tensor and index.ndim == 0
        return weight.member(int(index)) if is_number else NotImplemented
    # Gemma 4 asks its embeddings for `table[row, :]` in every pass.
    row, *rest = index if type(index) is tuple and index else (index,)
    is_row = type(row) is int and all(type(part) is slice for part in rest)
    if not is_row or weight.is_transposed:
        return NotImplemented
    indices = torch.tensor(range(weight.spec.rows)[row], device=weight.device)
    values = _operators.embedding(indices, weight.packed, weight.spec_text, weight.dtype)
    return ReadOnly(values[tuple(rest)])


@handles(Tensor.__setitem__)
def _assign(weight: Any, index: Any, values: Any) -> Any:
    if not isinstance(weight, PackedWeight):
        return NotImplemented
    changed = weight.decode()
    changed[index] = values
    weight.write(changed)
    return None


@handles(DATA.__set__)
def _assign_data(weight: Any, source: Any) -> None:
    if isinstance(weight, PackedWeight):
        weight.become(source)
    else:
        weight.data = source.decode()


@handles(Tensor.requires_grad_, REQUIRES_GRAD.__set__)
def _stay_frozen(weight: PackedWeight, requires_grad: bool = True) -> PackedWeight:
    if requires_grad:
        warnings.warn(
            "quantized weights stay frozen; train an adapter on them, or call "
            "halfbyte.nn.dequantize_model first",
            stacklevel=3,
        )
    return weight


def _cast(function: Any, weight: Any, *args: Any, **kwargs: Any) -> Any:
    """Another float type or device keeps the codes."""
    if not isinstance(weight, PackedWeight) or _operators.is_traced():
        return NotImplemented
    probe = function(torch.empty(0, dtype=weight.dtype, device=weight.device), *args, **kwargs)
    if not isinstance(probe, Tensor) or not probe.is_floating_point() or kwargs.get("copy"):
        return NotImplemented
    if (probe.dtype, probe.device) == (weight.dtype, weight.device):
        return weight
    return weight.converted(probe.dtype, probe.device)


for _name in CASTS:
    handles(getattr(Tensor, _name))(functools.partial(_cast, getattr(Tensor, _name)))


@handles(Tensor.share_memory_)
def _share_memory(weight: PackedWeight) -> PackedWeight:
    weight.packed.share_memory_()  # type: ignore[no-untyped-call]
    return weight


@handles(Tensor.data_ptr)
def _data_ptr(weight: PackedWeight) -> int:
    """Libraries find tied weights by this."""
    return weight.packed.data_ptr()
