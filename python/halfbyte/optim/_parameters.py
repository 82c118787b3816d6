"""Parameter groups: their names, and how each tensor is read as matrices."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from halfbyte.optim._settings import Group

Parameters = (
    nn.Module | Iterable[torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | Iterable[Group]
)
# A vector's length, or the count, rows and columns of a stack of matrices.
Sides = int | tuple[int, int, int]

KINDS = (None, "conv", "stack", "transposed")
UNNAMED = "parameter "
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_CONVOLUTIONS = (nn.Conv1d, nn.ConvTranspose1d)


class Member(NamedTuple):
    """A parameter in its group."""

    tensor: torch.Tensor
    name: str
    index_in_group: int
    kind: str | None
    sides: Sides


def expand(group: Group, position: int) -> Group:
    """A copy of `group` whose parameters all have names, with a module replaced by its own."""
    group, given = dict(group), group["params"]
    if isinstance(given, nn.Module):
        group["param_kinds"] = _kinds(given)
        given = given.named_parameters()
    elif isinstance(given, torch.Tensor):
        given = [given]
    elif isinstance(given, set):
        raise TypeError("parameters must be ordered for a run to resume; pass a list, not a set")
    # torch wants names in every group or in none, and warnings need them.
    names: list[str] = group.pop("param_names", [])
    group["params"] = [
        entry if isinstance(entry, tuple) else (_name(names, position, index), entry)
        for index, entry in enumerate(given)
    ]
    tensors = [tensor for _, tensor in group["params"]]
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise TypeError(f"group {position} holds something that is not a tensor")
    if len({id(tensor) for tensor in tensors}) < len(tensors):
        raise ValueError(f"group {position} lists a parameter twice; list tied weights once")
    return group


def _kinds(model: nn.Module) -> dict[int, str]:
    """The parameters, by index, whose shape alone would mislead."""
    kinds = {p: kind for m in model.modules() for p in m.parameters(False) if (kind := _kind(m, p))}
    return {index: kinds[p] for index, p in enumerate(model.parameters()) if p in kinds}


def _kind(owner: nn.Module, tensor: torch.Tensor) -> str | None:
    if isinstance(owner, _CONVOLUTIONS):
        return "conv" if tensor.ndim == 3 else None
    # GPT-2's layers and some stacks of experts have a row per input.
    is_conv1d = type(owner).__name__ == "Conv1D" and hasattr(owner, "nf") and tensor.ndim == 2
    is_stack = getattr(owner, "is_transposed", False) is True and tensor.ndim == 3
    return "transposed" if is_conv1d or is_stack else None


def _name(names: list[str], position: int, index: int) -> str:
    return names[index] if index < len(names) else f"{UNNAMED}{index} of group {position}"


def members(group: Group, position: int) -> Iterator[Member]:
    names, kinds = group.get("param_names", []), group.get("param_kinds", {})
    for index, tensor in enumerate(group["params"]):
        kind = group["kind"] or kinds.get(index)
        yield Member(tensor, _name(names, position, index), index, kind, _sides(tensor.shape, kind))


def _sides(shape: torch.Size, kind: str | None) -> Sides:
    if len(shape) < 2:
        return math.prod(shape)
    if kind in ("stack", "transposed") or (kind is None and len(shape) == 3):
        return math.prod(shape[:-2]), shape[-2], shape[-1]
    return 1, shape[0], math.prod(shape[1:])


def check_steppable(member: Member, gradient: torch.Tensor) -> None:
    for tensor, what in [(gradient, "gradient"), (member.tensor, "value")]:
        if fault := _fault(tensor):
            raise RuntimeError(f"cannot step {member.name}: its {what} {fault}")


def _fault(tensor: Any) -> str | None:
    if tensor.layout != torch.strided:
        return "is sparse; use dense ones, as nn.Embedding(sparse=False) gives"
    if tensor.dtype not in _FLOATS:
        kind = "complex" if tensor.is_complex() else tensor.dtype
        return f"is {kind}; use float32, bfloat16 or float16"
    if not tensor.is_cpu:
        return f"is on {tensor.device}; move the model to the CPU"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_neg():
        return f"is a {type(tensor).__name__} that does not hold its own values; use a plain tensor"
    return None
