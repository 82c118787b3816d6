"""Tells a model's hidden matrices, which suit Muon, from its other parameters."""

import math
import re
import warnings

import torch
from torch import nn

from halfbyte.optim._parameters import UNNAMED, Member

# For parameters that no standard layer owns, or that come without their module.
_NOT_HIDDEN = re.compile(
    r"embed|norm|bias|(^|[._])(wte|wpe|emb|pos|shared|lm_head|classifier|score)([._]|$)"
    r"|(^|\.)(head|output)\.weight$|(cls|mask)_token",
    re.IGNORECASE,
)
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)


class Routing(dict[str, str]):
    """Each parameter's rule by name: `"muon"`, `"adamw"` or `"avalanche"`. It prints as a table."""

    def __repr__(self) -> str:
        rows = [("parameter", "rule"), *self.items()]
        width = max(len(name) for name, _ in rows)
        return "\n".join(f"{name:{width}}  {rule}" for name, rule in rows)


class Router:
    """Routes by module type and by tying where it has the model, and else by name and shape."""

    def __init__(self, model: nn.Module | None) -> None:
        self._layers: set[torch.Tensor] = set()
        self._excluded: set[torch.Tensor] = set()
        for module in [] if model is None else model.modules():
            name, own = type(module).__name__, dict(module.named_parameters(recurse=False))
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "Norm" in name:
                self._excluded.update(own.values())
            elif isinstance(module, _LAYERS) or name == "Conv1D":
                self._layers.update(tensor for key, tensor in own.items() if key == "weight")
        for head in [] if model is None else _heads(model):
            self._excluded.update(head.parameters())

    def is_hidden(self, member: Member) -> bool:
        tensor, sides = member.tensor, member.sides
        if isinstance(sides, int) or min(sides[1:]) < 2 or tensor in self._excluded:
            return False
        if tensor in self._layers:
            return True
        # A leading axis of one is for broadcasting, as in a table of positions.
        if _NOT_HIDDEN.search(member.name) or (tensor.ndim == 3 and len(tensor) == 1):
            return False
        if member.name.startswith(UNNAMED) and sides[1] >= max(10_000, 4 * sides[2]):
            warnings.warn(
                f"{member.name} looks like an embedding or a head, but gets Muon; "
                "pass the model itself, or groups with `use_muon`",
                stacklevel=2,
            )
        return True


def _heads(model: nn.Module) -> list[nn.Module]:
    """What a transformers model names as its head, or else the last Linear outside its blocks."""
    heads = [
        head
        for module in model.modules()
        if hasattr(module, "get_output_embeddings")
        and isinstance(head := module.get_output_embeddings(), nn.Module)  # type: ignore[operator]
    ]
    matrices = sum(math.prod(p.shape[1:]) > 1 for p in model.parameters())
    if heads or matrices < 2:
        return heads
    outside = _outside_blocks(model)
    vocabularies = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
    return outside[-1:] + [layer for layer in outside if layer.out_features in vocabularies]


def _outside_blocks(module: nn.Module) -> list[nn.Linear]:
    if isinstance(module, nn.Linear):
        return [module]
    children = list(module.children())
    types = [type(child) for child in children]

    def is_block(child: nn.Module) -> bool:
        is_repeated = isinstance(module, nn.Sequential) and types.count(type(child)) > 1
        return (is_repeated or isinstance(module, nn.ModuleList)) and next(
            child.children(), None
        ) is not None

    return [layer for child in children if not is_block(child) for layer in _outside_blocks(child)]
