"""Steps each parameter as soon as its gradient is complete, and frees the gradient.

The idea is LOMO's (Lv et al., 2023): https://arxiv.org/abs/2306.09782
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from halfbyte import _private
from halfbyte.optim._parameters import Member
from halfbyte.optim._shards import is_distributed

# Each parameter's hook. A newer optimizer takes the parameter from an older one.
_HOOKS: Any = WeakIdKeyDictionary()


class Hooks:
    """An optimizer's hooks, which last as long as it does.

    `step` takes a group's position and a parameter's index in it.
    """

    def __init__(self, step: Callable[[int, int], None]) -> None:
        self._step = weakref.WeakMethod(step)
        self._handles: list[RemovableHandle] = []
        # The parameters that have moved since the last call of `end_step`.
        self._moved: set[torch.Tensor] = set()
        self._is_accumulating = False
        self._is_first_step = True
        weakref.finalize(self, _remove, self._handles)

    def attach(self, member: Member, position: int) -> None:
        tensor = member.tensor
        _refuse_ranks(tensor)
        if not tensor.is_floating_point():
            return
        hook = functools.partial(_on_gradient, weakref.ref(self), position, member.index_in_group)
        # torch hooks no frozen tensor, but one may be unfrozen later.
        was_trained = tensor.requires_grad
        tensor.requires_grad = True
        _HOOKS[tensor] = tensor.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]
        tensor.requires_grad = was_trained
        self._handles.append(_HOOKS[tensor])

    def on_gradient(self, tensor: torch.Tensor, position: int, index: int) -> None:
        step = self._step()
        if step is None or tensor.grad is None:
            return
        _refuse_ranks(tensor)
        self._is_accumulating |= tensor in self._moved
        try:
            step(position, index)
            self._moved.add(tensor)
        finally:
            tensor.grad = None

    def start_over(self) -> None:
        """Forgets the backward passes since the last step, as after one that failed."""
        self._moved.clear()
        self._is_accumulating = False

    def end_step(self) -> None:
        """Raises if the caller meant gradients to add up, which they have not."""
        is_accumulating = self._is_accumulating or any(p.grad is not None for p in self._moved)
        self.start_over()
        if is_accumulating:
            raise RuntimeError(
                "a parameter got several gradients before step(), and in_backward=True steps with "
                "each; use no gradient accumulation, checkpoint with use_reentrant=False, "
                "or leave in_backward out"
            )
        arguments = _private.calling_trainers_arguments() if self._is_first_step else None
        if getattr(arguments, "max_grad_norm", 0):
            warnings.warn(
                "max_grad_norm has no effect with in_backward=True, which uses each gradient "
                "before their norm is known; set max_grad_norm=0",
                stacklevel=4,
            )
        self._is_first_step = False


def release(tensors: Iterable[torch.Tensor]) -> None:
    """Stops any earlier optimizer from stepping these in backward passes."""
    _remove([_HOOKS.pop(tensor) for tensor in tensors if tensor in _HOOKS])


def _on_gradient(
    owner: "weakref.ref[Hooks]", position: int, index: int, tensor: torch.Tensor
) -> None:
    if hooks := owner():
        hooks.on_gradient(tensor, position, index)


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


def _refuse_ranks(tensor: torch.Tensor) -> None:
    has_peers = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if has_peers or is_distributed(tensor):
        raise ValueError(
            "in_backward=True would step before DDP or FSDP2 has averaged the gradients; "
            "leave it out"
        )
