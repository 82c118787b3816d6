"""Logits that remember how to compute themselves, for all tokens or for a few."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from halfbyte import _private
from halfbyte.nn._lazy import Lazy

# What models do to each logit alone: scaling, soft capping and casts.
_ELEMENTWISE = {
    *(torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__),
    *(torch.div, Tensor.div, Tensor.__truediv__),
    *(torch.tanh, Tensor.tanh, Tensor.float, Tensor.to, Tensor.contiguous),
}

Step = Callable[[Tensor], Tensor]


@dataclasses.dataclass
class Record:
    """A call of the head that has not been made."""

    head: nn.Module
    hidden: Tensor
    versions: list[int]
    autocast_dtype: torch.dtype | None
    was_evaluated: bool = False


class Logits(Lazy):
    """The head's output, after `steps`. `sample` is the same for no tokens."""

    record: Record
    steps: list[Step]
    sample: Tensor

    def __new__(cls, record: Record, steps: list[Step], sample: Tensor) -> "Logits":
        shape = *record.hidden.shape[:-1], sample.shape[-1]
        logits = _private.wrapper(cls, shape, sample.dtype, sample.device)
        logits.record = record
        logits.steps = steps
        logits.sample = sample
        return logits

    def of(self, hidden: Tensor) -> Tensor:
        """The logits for other hidden states."""
        dtype = self.record.autocast_dtype
        with torch.autocast(hidden.device.type, dtype, enabled=dtype is not None):
            values: Tensor = self.record.head(hidden)
            for step in self.steps:
                values = step(values)
        return values

    def evaluate(self) -> Tensor:
        if _versions(self.record.head) != self.record.versions:
            raise RuntimeError(
                "with chunk_loss, use the logits before the optimizer moves the head"
            )
        self.record.was_evaluated = True
        # A first use under `no_grad` must not cost a later one its gradient.
        with torch.set_grad_enabled(self.record.hidden.requires_grad or torch.is_grad_enabled()):
            return self.of(self.record.hidden)

    @classmethod
    def shortcut(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func not in _ELEMENTWISE or not args or not isinstance(args[0], cls):
            return NotImplemented
        logits, *others = args
        has_tensors = any(isinstance(other, Tensor) for other in [*others, *kwargs.values()])
        if has_tensors or logits._evaluated is not None:
            return NotImplemented

        def step(values: Tensor) -> Tensor:
            result: Tensor = func(values, *others, **kwargs)
            return result

        return cls(logits.record, [*logits.steps, step], step(logits.sample))


@contextlib.contextmanager
def deferred_logits(head: nn.Module) -> Iterator[list[Logits]]:
    """Has this thread's next call of `head` return `Logits`, which the list then holds."""
    inputs: list[Tensor] = []
    made: list[Logits] = []
    thread = threading.get_ident()

    def withhold(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor] | None:
        if made or len(args) != 1 or threading.get_ident() != thread:
            return None
        inputs.append(args[0])
        return (args[0].detach()[..., :0, :],)

    def defer(_: nn.Module, __: object, sample: Tensor) -> Logits | None:
        if not inputs or threading.get_ident() != thread:
            return None
        hidden = inputs.pop()
        device_type = hidden.device.type
        is_autocast = torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if is_autocast else None
        made.append(Logits(Record(head, hidden, _versions(head), dtype), [], sample.detach()))
        return made[0]

    with head.register_forward_pre_hook(withhold), head.register_forward_hook(defer):
        yield made


def _versions(head: nn.Module) -> list[int]:
    return [_private.version(parameter) for parameter in head.parameters()]
