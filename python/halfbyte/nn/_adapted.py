"""Packed experts plus a LoRA update, or transposed, multiplied without decoding the stack."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from halfbyte import _private, _tensors
from halfbyte.nn import _operators
from halfbyte.nn._lazy import Lazy
from halfbyte.nn._weight import PackedWeight


class AdaptedStack(Lazy):
    """`weight + alpha * left @ right`, for a stack or for one of its experts."""

    weight: PackedWeight
    left: Tensor
    right: Tensor
    alpha: float
    # Each expert's factors. Taken apart once, they get one gradient rather than one an expert.
    members: list[tuple[Tensor, Tensor]]

    def __new__(
        cls, weight: PackedWeight, left: Tensor, right: Tensor, alpha: float
    ) -> "AdaptedStack":
        adapted = _private.wrapper(cls, weight.shape, weight.dtype, weight.device)
        # An alias, because torch swaps a parametrized parameter while this lives.
        adapted.weight = weight.alias()
        adapted.left = left
        adapted.right = right
        adapted.alpha = alpha
        adapted.members = list(zip(left, right, strict=True)) if weight.is_stack else []
        return adapted

    def evaluate(self) -> Tensor:
        return self.weight.decode() + self.alpha * (self.left @ self.right)

    @classmethod
    def shortcut(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        padded: list[Any] = [*args, None, None]
        first, second, *rest = padded
        is_number = type(second) is int or type(second) is Tensor and second.ndim == 0
        if func is Tensor.__getitem__ and isinstance(first, cls) and first.members and is_number:
            index = int(second)
            return cls(first.weight.member(index), *first.members[index], first.alpha)
        if func is Tensor.transpose and first.members:
            return Transposed.of(first, args[1:])
        if func in _private.GROUPED_MM:
            return multiply_groups(*args, **kwargs)
        if not isinstance(second, cls) or second.members:
            return NotImplemented
        weight, left, right = second.weight, second.left, second.right
        if func is linear and not weight.is_transposed:
            update = linear(linear(first, right), left)
            base = linear(first, weight, kwargs.get("bias", rest[0] if rest else None))
        elif func in (torch.matmul, Tensor.matmul, Tensor.__matmul__) and weight.is_transposed:
            update = first @ left @ right
            base = first @ weight
        else:
            return NotImplemented
        return torch.add(base, update, alpha=second.alpha)


class Transposed(Lazy):
    """A stack with the sides of its matrices swapped, as a grouped product wants it."""

    stack: PackedWeight | AdaptedStack

    def __new__(cls, stack: PackedWeight | AdaptedStack) -> "Transposed":
        count, rows, columns = stack.shape
        transposed = _private.wrapper(cls, (count, columns, rows), stack.dtype, stack.device)
        transposed.stack = stack
        return transposed

    @classmethod
    def of(cls, stack: PackedWeight | AdaptedStack, dimensions: tuple[Any, ...]) -> Any:
        """The result of `stack.transpose`, or NotImplemented if that is not this one."""
        is_wanted = dimensions == (-2, -1) and not _operators.is_traced()
        return cls(stack) if is_wanted else NotImplemented

    def evaluate(self) -> Tensor:
        return self.stack.mT

    @classmethod
    def shortcut(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return multiply_groups(*args, **kwargs) if func in _private.GROUPED_MM else NotImplemented


def multiply_groups(input: Tensor, stack: Any, offs: Tensor | None = None, **others: Any) -> Any:
    """torch's `grouped_mm` on packed weights, or NotImplemented if they must be decoded."""
    is_swapped = isinstance(stack, Transposed)
    stack = stack.stack if is_swapped else stack
    weight = stack.weight if isinstance(stack, AdaptedStack) else stack
    if not isinstance(weight, PackedWeight) or not weight.is_stack or weight.spec.is_tiled:
        return NotImplemented
    has_options = any(option is not None for option in others.values())
    if is_swapped == weight.is_transposed or offs is None or input.ndim != 2 or has_options:
        return NotImplemented
    rows = input.to(_tensors.product_type(input))
    output = _operators.grouped_product(rows, weight.packed, weight.spec_text, offs, False)
    if isinstance(stack, AdaptedStack):
        factors = (stack.right.mT, stack.left.mT) if is_swapped else (stack.left, stack.right)
        for factor in factors:
            rows = torch.nn.functional.grouped_mm(
                rows, factor.to(rows.dtype).contiguous(), offs=offs
            )
        output = torch.add(output, rows, alpha=stack.alpha)
    return output
