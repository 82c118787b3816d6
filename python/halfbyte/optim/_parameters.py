"""Parameter groups: their names, and how each tensor is read as matrices."""

import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from halfbyte.optim._settings import Group

Parameters = (
    nn.Module | Iterable[torch.Tensor] | Iterable[tuple[str, torch.Tensor]] | Iterable[Group]
)
# A vector's length, or the count, rows and columns of a stack of matrices.
Sides = int | tuple[int, int, int]

KINDS = (None, "conv", "stack", "transposed")
UNNAMED = "parameter "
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
        kinds = tensor_kinds(given)
        given = [entry for entry in given.named_parameters() if not is_packed(entry)]
        group["param_kinds"] = {i: kinds[p] for i, (_, p) in enumerate(given) if p in kinds}
    elif isinstance(given, torch.Tensor):
        given = [given]
    elif isinstance(given, set):
        raise TypeError("parameters must be ordered for a run to resume; pass a list, not a set")
    # torch wants names in every group or in none, and warnings need them.
    names: list[str] = group.get("param_names", [])
    named = [
        entry if isinstance(entry, tuple) else (_name(names, position, index), entry)
        for index, entry in enumerate(entry for entry in given if not is_packed(entry))
    ]
    group["param_names"] = [name for name, _ in named]
    group["params"] = tensors = [tensor for _, tensor in named]
    if not all(isinstance(tensor, torch.Tensor) for tensor in tensors):
        raise TypeError(f"group {position} holds something that is not a tensor")
    if len({id(tensor) for tensor in tensors}) < len(tensors):
        raise ValueError(f"group {position} lists a parameter twice; list tied weights once")
    return group


def is_packed(entry: object) -> bool:
    """Whether a tensor, named or not, is a quantized weight, which never trains."""
    return getattr(entry[-1] if isinstance(entry, tuple) else entry, "is_packed", False) is True


def tensor_kinds(model: nn.Module) -> dict[torch.Tensor, str]:
    """The parameters whose shape alone would mislead."""
    kinds = {p: kind for m in model.modules() if (kind := _kind(m)) for p in m.parameters()}
    return {p: kind for p, kind in kinds.items() if len(_shape(p)) > 1}


def _kind(owner: nn.Module) -> str | None:
    if isinstance(owner, _CONVOLUTIONS):
        return "conv"
    # GPT-2's layers and some stacks of experts have a row per input.
    is_known = type(owner).__name__ in ("Conv1D", "Llama4TextExperts")
    return "transposed" if is_known or getattr(owner, "is_transposed", False) is True else None


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    """A lazy parameter has no shape until its module first runs."""
    return () if is_lazy(tensor) else tensor.shape


def _name(names: list[str], position: int, index: int) -> str:
    return names[index] if index < len(names) else f"{UNNAMED}{index} of group {position}"


def member(group: Group, position: int, index: int) -> Member:
    return members(group, position, [index])[0]


def members(group: Group, position: int, indices: Iterable[int] | None = None) -> list[Member]:
    """All of the group's, unless `indices` lists some."""
    tensors, group_kind = group["params"], group["kind"]
    names = group.get("param_names", [])
    kinds = group.get("param_kinds", {})
    found = []
    for index in range(len(tensors)) if indices is None else indices:
        tensor = tensors[index]
        kind = group_kind or kinds.get(index)
        sides = _sides(_shape(tensor), kind)
        found.append(Member(tensor, _name(names, position, index), index, kind, sides))
    return found


@functools.lru_cache(maxsize=1 << 12)
def _sides(shape: tuple[int, ...], kind: str | None) -> Sides:
    if len(shape) < 2:
        return math.prod(shape)
    if kind in ("stack", "transposed") or (kind is None and len(shape) == 3):
        return math.prod(shape[:-2]), shape[-2], shape[-1]
    return 1, shape[0], math.prod(shape[1:])


def shapes(group: Group) -> list[list[int]]:
    return [list(_shape(tensor)) for tensor in group["params"]]


def check_same(saved: Group, current: Group) -> None:
    """Refuses a saved group whose moments would land on other parameters than they came from."""
    names = current["param_names"]
    theirs = saved.get("param_names", [])
    # Wrappers rename parameters, so only the same names in another order are a fault.
    if names != theirs and sorted(names) == sorted(theirs):
        raise ValueError(f"the saved state has its parameters in another order: {theirs}")
    for name, shape, stored in zip(
        names, shapes(current), saved.get("param_shapes", []), strict=False
    ):
        if shape != stored:
            raise ValueError(
                f"the saved state does not fit {name}: it is for shape {stored}, not {shape}; "
                "load the state that was saved with this model"
            )
