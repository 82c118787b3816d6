"""A tensor that stands for packed weights, for code that reads or writes a layer's `weight`."""

import copy
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from halfbyte.nn._matrix import embedding, linear
from halfbyte.nn._stack import Stack

Tensor = torch.Tensor
PROPERTIES = ["shape", "ndim", "dtype", "device", "layout", "is_meta", "is_cuda", "is_cpu"]
DESCRIPTIONS = [
    *(getattr(Tensor, name) for name in ["size", "dim", "numel", "is_floating_point", "__len__"]),
    *(getattr(Tensor, name).__get__ for name in [*PROPERTIES, "requires_grad", "grad"]),
]
DATA: Any = Tensor.data
WRITING_OPERATORS = {"__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__", "__setitem__"}


class Weight(Tensor):
    """Products and lookups use the codes. Other operations decode it, and writes quantize it."""

    # This keeps transformers from initializing it.
    _is_hf_initialized = True
    stack: Stack
    member: int | None

    @staticmethod
    def of(stack: Stack, member: int | None = None) -> "Weight":
        shape = stack.shape if member is None else stack.shape[1:]
        # NaN makes it obvious if anything reads the placeholder itself.
        blank = torch.full((), torch.nan, dtype=stack.dtype, device=stack.device).expand(shape)
        weight = blank.as_subclass(Weight)
        weight.stack, weight.member = stack, member
        return weight

    def __deepcopy__(self, memo: dict[int, Any]) -> "Weight":
        return Weight.of(copy.deepcopy(self.stack, memo), self.member)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return Weight.of, (self.stack, self.member)

    def requires_grad_(self, mode: bool = True) -> "Weight":
        if mode:
            raise RuntimeError("quantized weights cannot be trained; train a LoRA adapter on them")
        return self

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in DESCRIPTIONS:
                return func(*args, **kwargs)
            if (result := _without_decoding(func, args, kwargs)) is not None:
                return result
            dense_args, dense_kwargs = tree_map_only(cls, _decode, (args, kwargs))
            result, target = func(*dense_args, **dense_kwargs), _first(args, kwargs)
            if isinstance(target, cls) and (_writes(func) or func == DATA.__set__):
                target.stack.write(_first(dense_args, dense_kwargs), target.member)
                return target if _writes(func) else None
            return (
                _guarded(result, _first(dense_args, dense_kwargs))
                if isinstance(target, cls)
                else result
            )


class _View(Tensor):
    """A view of decoded weights, to which a write would be lost."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        target = _first(args, kwargs or {})
        if isinstance(target, cls) and _writes(func):
            raise RuntimeError("cannot write to a view of quantized weights; copy_ to all of them")
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            return _guarded(result, target) if isinstance(target, cls) else result


def _guarded(result: Any, source: Tensor) -> Any:
    is_new_tensor = (
        type(result) is Tensor and result is not source and result.layout == torch.strided
    )
    is_view = (
        is_new_tensor and result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    )
    return result.as_subclass(_View) if is_view else result


def _first(args: Any, kwargs: dict[str, Any]) -> Any:
    # torch.nn.init passes its tensor by name.
    return args[0] if args else kwargs.get("tensor")


def _writes(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in WRITING_OPERATORS or name.endswith("_") and not name.endswith("__")


def _decode(weight: Weight) -> Tensor:
    return weight.stack.decode(weight.member)


def _without_decoding(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    padded: list[Any] = [*args, None, None, None]
    first, second, third = padded[:3]
    if isinstance(first, Weight):
        if func in (DATA.__get__, Tensor.detach) or func == DATA.__set__ and second is first:
            return first
        is_number = type(second) is int or type(second) is Tensor and second.ndim == 0
        if func is Tensor.__getitem__ and first.ndim == 3 and is_number:
            return Weight.of(first.stack, range(len(first.stack.matrices))[second])
        if func is Tensor.__getitem__ and len(first.stack.shape) == 2:
            return _row(first, second)
    elif isinstance(second, Weight) and second.ndim == 2:
        is_plain_lookup = func is torch.nn.functional.embedding and kwargs.get("max_norm") is None
        if is_plain_lookup and not second.stack.transposed:
            return embedding(first, second.stack.matrices[second.member or 0], second.stack.dtype)
        products = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
        if func in (products if second.stack.transposed else [torch.nn.functional.linear]):
            return linear(
                first, second.stack.matrices[second.member or 0], kwargs.get("bias", third)
            )
    return None


def _row(table: Weight, index: Any) -> Tensor | None:
    """`table[row]` or `table[row, :]`, which Gemma 4 asks of its embeddings in every pass."""
    row, *rest = index if type(index) is tuple and index else (index,)
    if type(row) is not int or any(type(part) is not slice for part in rest):
        return None
    [matrix] = table.stack.matrices
    indices = torch.tensor(range(matrix.rows)[row], device=matrix.device)
    return embedding(indices, matrix, table.stack.dtype)[tuple(rest)].as_subclass(_View)
