"""Guards results through which no gradient can pass."""

from typing import Any

import torch


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, why: str, result: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        context.why = why
        return result.detach()

    @staticmethod
    def backward(context: Any, *_: torch.Tensor) -> None:
        raise RuntimeError(f"gradients cannot pass through {context.why}")


def forbid_backward(why: str, result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
    """Makes a backward pass raise, where it would otherwise miss `sources` in silence."""
    if torch.is_grad_enabled() and any(source.requires_grad for source in sources):
        result = _NoBackward.apply(why, result, *sources)
    return result
