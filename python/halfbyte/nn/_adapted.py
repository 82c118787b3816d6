"""Packed experts plus a LoRA update, multiplied without decoding the stack."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from halfbyte import _private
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
