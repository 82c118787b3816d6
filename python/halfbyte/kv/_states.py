"""The keys and values that a cache hands to attention, decoded only if something reads them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from halfbyte._gradients import forbid_backward
from halfbyte.kv._native_pages import NativeView
from halfbyte.kv._tensor_view import TensorView

NO_TRAINING = "halfbyte.KVCache; train without a cache"
Pair = tuple[torch.Tensor, torch.Tensor]
View = NativeView | TensorView


class Step:
    """One layer's tokens as they were right after an update.

    `declare_padding` is there while some sequence may still turn out to start with padding. Given
    the padding among the new tokens, it repeats the update and returns the new view.
    """

    def __init__(
        self,
        view: View,
        shape: tuple[int, ...],
        new: Pair,
        declare_padding: Callable[[list[int]], View] | None,
    ) -> None:
        self.view = view
        self.shape = shape
        self.new = new
        self.declare_padding = declare_padding

    @functools.cached_property
    def decoded(self) -> Pair:
        keys, values = self.view.read(self.shape, self.new[0].dtype)
        keys = forbid_backward(NO_TRAINING, keys, self.new[0])
        return keys, forbid_backward(NO_TRAINING, values, self.new[1])


class States(torch.Tensor):
    """Stands for keys or values. Any torch operation on it gets the decoded tensor instead."""

    step: Step
    side: int

    @classmethod
    def of(cls, step: Step) -> Pair:
        blank = _placeholder(step.new[0].dtype, step.new[0].device).expand(step.shape)
        keys, values = blank.as_subclass(cls), blank.as_subclass(cls)
        keys.step, keys.side, values.step, values.side = step, 0, step, 1
        return keys, values

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func not in DESCRIPTIONS:
            args, kwargs = tree_map_only(
                cls, lambda states: states.step.decoded[states.side], (args, kwargs)
            )
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


@functools.cache
def _placeholder(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """NaN makes it obvious if anything reads this itself. Filling it is a launch, so it is kept."""
    with torch.inference_mode(False):
        return torch.full((), torch.nan, dtype=dtype, device=device)


DESCRIPTIONS = [
    torch.Tensor.size,
    torch.Tensor.dim,
    *(getattr(torch.Tensor, name).__get__ for name in ["shape", "ndim", "dtype", "device"]),
]
