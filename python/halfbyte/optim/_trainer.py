"""Builds an optimizer from transformers' `TrainingArguments`."""

from typing import Any

from torch import nn

from halfbyte._arguments import choice
from halfbyte.optim._avalanche import Avalanche4Bit
from halfbyte.optim._muon import Muon
from halfbyte.optim._parameters import tensor_kinds
from halfbyte.optim._settings import Group


def from_training_arguments(
    model: nn.Module, args: Any, optimizer: str = "avalanche", **settings: Any
) -> Avalanche4Bit | Muon:
    """An optimizer to pass as `optimizers=(optimizer, None)` to `Trainer` or a TRL trainer.

    It has the rate, betas, epsilon and decay of `args`, and decays what Trainer's AdamW would.
    Muon's steps are scaled so that a rate meant for AdamW suits them.

    Args:
        model: The model as it will be trained, so with its adapters already attached.
        args: A `TrainingArguments`, or a subclass such as `SFTConfig`.
        optimizer: ``"avalanche"`` or ``"muon"``.
        settings: More of that optimizer's arguments. They override those from `args`.
    """
    choice("optimizer", optimizer, ("avalanche", "muon"))
    if settings.get("in_backward"):
        _refuse_late_gradients(args)
    betas = (args.adam_beta1, args.adam_beta2)
    settings = {"lr": args.learning_rate, "weight_decay": args.weight_decay} | settings
    groups = _decay_groups(model)
    if optimizer == "avalanche":
        # Avalanche4Bit's eps bounds the variance, where AdamW's is added to its root.
        return Avalanche4Bit(groups, **{"betas": betas, "eps": args.adam_epsilon**2} | settings)
    defaults = {
        "adjust_lr": "match_rms_adamw",
        "adam_lr": args.learning_rate,
        "adam_betas": betas,
        "adam_eps": args.adam_epsilon,
    }
    return Muon._for_parts_of(model, groups, defaults | settings)


def _decay_groups(model: nn.Module) -> list[Group]:
    """Trainer's own two groups, so that the state of its AdamW can be imported."""
    from transformers import Trainer

    decayed = set(Trainer.get_decay_parameter_names(None, model))
    trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    if not trained:
        raise ValueError("the model has no trainable parameter; attach its adapters first")
    groups: list[Group] = [
        {"params": [(name, p) for name, p in trained if name in decayed]},
        {"params": [(name, p) for name, p in trained if name not in decayed], "weight_decay": 0.0},
    ]
    kinds = tensor_kinds(model)
    for group in groups:
        tensors = (tensor for _, tensor in group["params"])
        group["param_kinds"] = {i: kinds[p] for i, p in enumerate(tensors) if p in kinds}
    return [group for group in groups if group["params"]]


def _refuse_late_gradients(args: Any) -> None:
    """Refuses what must happen to the gradients between the backward pass and the step."""
    if args.gradient_accumulation_steps > 1:
        raise ValueError(
            "in_backward=True keeps no gradient to add to; "
            "set gradient_accumulation_steps=1, or leave in_backward out"
        )
    if args.fp16:
        raise ValueError("in_backward=True cannot undo fp16's loss scaling; set bf16=True instead")
