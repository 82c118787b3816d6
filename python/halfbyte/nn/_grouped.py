"""Chooses how transformers multiplies by packed experts: all in one launch, or one at a time."""

from typing import Any

import torch

from halfbyte import _backend, _private
from halfbyte.nn import _layout, _operators
from halfbyte.nn._adapted import AdaptedStack
from halfbyte.nn._weight import PackedWeight

STACKS = ("gate_up_proj", "up_proj", "down_proj")
# torch's grouped product needs rows of a multiple of 16 bytes.
SIDE_MULTIPLE = 8
# It also refuses this many groups.
TOO_MANY_EXPERTS = 1024


def attach(module: torch.nn.Module) -> None:
    """The choice is made at each call, since the module may move or get an adapter."""
    if not vars(module).get("_chooses_experts"):
        vars(module)["_chooses_experts"] = True
        module.register_forward_pre_hook(choose_experts)


def choose_experts(module: Any, _: object) -> None:
    """Pickled modules name this function."""
    stacks = (getattr(module, name, None) for name in STACKS)
    is_grouped = not _operators.is_traced() and all(
        _can_group(stack) for stack in stacks if stack is not None
    )
    name = "grouped_mm" if is_grouped else "eager"
    if _private.experts_implementation(module.config) != name:
        _private.set_experts_implementation(module.config, name)


def _can_group(stack: Any) -> bool:
    weight = stack.weight if isinstance(stack, AdaptedStack) else stack
    if not isinstance(weight, PackedWeight) or weight.spec.is_tiled or not _private.GROUPED_MM:
        return False
    spec = weight.spec
    sides = [spec.rows, spec.columns]
    if isinstance(stack, AdaptedStack):
        sides.append(stack.left.shape[-1])
    return (
        _backend.of(weight.device) == "triton"
        and _layout.layout(spec).bits == 4
        and len(weight.packed) < TOO_MANY_EXPERTS
        and weight.dtype.itemsize <= 4
        and not any(side % SIDE_MULTIPLE for side in sides)
    )
