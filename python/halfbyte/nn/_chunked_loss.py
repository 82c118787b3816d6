"""A causal model's loss and its gradients, from a few tokens' logits at a time."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from halfbyte.nn._logits import Logits, deferred_logits
from halfbyte.nn._places import outermost_models, output_head

Model = TypeVar("Model", bound=nn.Module)

# The logits that are held at once, and the fewest tokens with which products run at full speed.
CPU_CHUNK = 1 << 21, 64
DEVICE_CHUNK = 1 << 25, 256


def chunk_loss(model: Model) -> Model:
    """Makes a causal language model compute its loss without holding all logits, and returns it.

    It takes a transformers model, or a peft model around one. Calls without `labels` do not change.
    With them, the output's `logits` are computed only if they are used.
    """
    owners = list(outermost_models(model).values()) if isinstance(model, nn.Module) else []
    if len(owners) != 1 or output_head(owners[0]) is None:
        raise TypeError("chunk_loss takes a transformers model that has a head, or its peft model")
    [owner] = owners
    if isinstance(owner.loss_function, _Loss):
        return model
    is_causal = owner.can_generate() and not owner.config.is_encoder_decoder
    if not is_causal or getattr(owner.loss_function, "__name__", "") != "ForCausalLMLoss":
        raise TypeError(
            f"chunk_loss needs the loss of a causal model, not {type(owner).__name__}'s"
        )
    owner.loss_function = _Loss(owner.loss_function)
    owner.forward = _Forward(owner, owner.forward)
    return model


class _Forward:
    """A model's forward pass, in which the head waits for the loss if there are labels."""

    def __init__(self, model: Any, forward: Callable[..., Any]) -> None:
        self.model = model
        # `inspect.signature` follows this name, and Trainer picks a dataset's columns by that.
        self.__wrapped__ = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        given = kwargs
        if len(args) > 1:
            given = inspect.signature(self).bind_partial(*args).arguments | kwargs
        if given.get("labels") is None:
            return self.__wrapped__(*args, **kwargs)
        with deferred_logits(self.model.get_output_embeddings()) as made:
            output = self.__wrapped__(*args, **kwargs)
        if not made or made[0].record.was_evaluated:
            warnings.warn(
                f"{type(self.model).__name__} used all its logits, so chunk_loss saved no memory",
                stacklevel=2,
            )
        return output


class _Loss:
    """Calls the model's own loss function on each chunk."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if not isinstance(logits, Logits):
            settings = num_items_in_batch, ignore_index, shift_labels
            return self.function(logits, labels, vocab_size, *settings, **kwargs)
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        hidden = logits.record.hidden.flatten(0, -2)
        targets = shift_labels.flatten().to(hidden.device)
        if len(targets) != len(hidden):
            raise ValueError(f"there are {len(targets)} labels for {len(hidden)} positions")
        # Tokens without a label, such as a prompt's, need no logits at all.
        is_counted = targets != ignore_index
        hidden, targets = hidden[is_counted], targets[is_counted]

        def chunk_sum(states: Tensor, span: slice) -> Tensor:
            settings = 1, ignore_index, targets[span]
            return self.function(logits.of(states), None, vocab_size, *settings, **kwargs)

        values, fewest = CPU_CHUNK if hidden.is_cpu else DEVICE_CHUNK
        trained = [p for p in logits.record.head.parameters() if p.requires_grad]
        plan = chunk_sum, max(values // vocab_size, fewest), torch.is_grad_enabled()
        total: Tensor = _Sum.apply(plan, hidden, *trained)
        if num_items_in_batch is not None:
            return total / torch.as_tensor(num_items_in_batch).to(total.device)
        # As in torch, the mean over no tokens is NaN and has gradients of zero.
        return total / len(targets) if len(targets) else total + torch.nan


class _Sum(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so none is computed twice."""

    @staticmethod
    def forward(ctx: Any, plan: tuple[Any, int, bool], hidden: Tensor, *trained: Tensor) -> Tensor:
        chunk_sum, size, is_recorded = plan
        needs_gradients = is_recorded and any(ctx.needs_input_grad)
        total = hidden.new_zeros((), dtype=torch.float32)
        sums = [torch.zeros_like(tensor) for tensor in [hidden, *trained] if needs_gradients]
        for start in range(0, len(hidden), size):
            span = slice(start, start + size)
            states = hidden[span].detach().requires_grad_(needs_gradients)
            with torch.set_grad_enabled(needs_gradients):
                loss = chunk_sum(states, span)
            total += loss.detach().to(total.device)
            if needs_gradients:
                _add_gradients(loss, [states, *trained], [sums[0][span], *sums[1:]])
        ctx.save_for_backward(*sums)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(total * gradient.to(total.device) for total in ctx.saved_tensors)


def _add_gradients(loss: Tensor, inputs: list[Tensor], sums: list[Tensor]) -> None:
    gradients = torch.autograd.grad(loss, inputs, allow_unused=True)
    for total, gradient in zip(sums, gradients, strict=True):
        if gradient is not None:
            total += gradient
