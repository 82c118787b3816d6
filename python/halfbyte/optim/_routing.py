"""Tells a model's hidden matrices, which suit Muon, from its other parameters."""

import math
import re
import warnings

import torch
from torch import nn

from halfbyte.optim._parameters import Member

# For parameters that no standard layer owns, or that come without their module.
_NOT_HIDDEN = re.compile(
    r"embed|norm|bias|(^|[._])(wte|wpe|emb|pos|a_log|lm_head|classifier|score)([._]|$)"
    r"|(^|\.)(head|output|shared)\.weight$|^fc\.|(cls|mask)_token",
    re.IGNORECASE,
)
# Names that only matrices inside a repeated block, or in an adapter, have.
_HIDDEN = re.compile(
    r"(^|\.)(layers?|blocks?|h)\.\d+\.|attn|attention|mlp|ffn|proj|qkv|expert|lora_", re.IGNORECASE
)
_HEAD = re.compile(r"(^|[._])(head|classifier|score)(\.\d+)?$")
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
        model = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        self._has_model = model is not None
        self._guesses: list[Member] = []
        self._layers: set[torch.Tensor] = set()
        self._excluded: set[torch.Tensor] = set()
        for module in [] if model is None else model.modules():
            name = type(module).__name__
            direct = dict(module.named_parameters(recurse=False))
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) or "Norm" in name:
                self._excluded.update(direct.values())
            elif isinstance(module, _LAYERS) or name == "Conv1D":
                self._layers.update(tensor for key, tensor in direct.items() if key == "weight")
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
        if self._is_guess(member):
            self._guesses.append(member)
        return True

    def _is_guess(self, member: Member) -> bool:
        """Whether neither a layer's type nor a name shows that a matrix is hidden."""
        return member.tensor.ndim == 2 and not (self._has_model or _HIDDEN.search(member.name))

    def warn_of_guesses(self) -> None:
        if not self._guesses:
            return
        largest = max(self._guesses, key=lambda member: len(member.tensor))
        warnings.warn(
            f"Muon cannot tell whether {largest.name} of shape {tuple(largest.tensor.shape)} is an "
            f"embedding or a head, and takes it for a hidden matrix ({len(self._guesses)} in all); "
            "pass the model itself, or groups with `use_muon`",
            stacklevel=7,
        )


def _heads(model: nn.Module) -> list[nn.Module]:
    """What transformers calls the output, the layers named as heads, or else the last one."""
    outputs = (getattr(m, "get_output_embeddings", lambda: None)() for m in model.modules())
    heads = [head for head in outputs if isinstance(head, nn.Module)]
    if heads or sum(math.prod(p.shape[1:]) > 1 for p in model.parameters()) < 2:
        return heads
    outside = _outside_blocks(model)
    names = {module: name for name, module in model.named_modules()}
    # A layer with an output per token is a head, wherever it stands.
    tables = (m.weight.shape for m in model.modules() if isinstance(m, nn.Embedding))
    vocabulary = max((tokens for tokens, width in tables if tokens != width), default=0)
    return [
        layer
        for layer in outside
        if _HEAD.search(names[layer]) or getattr(layer, "out_features", None) == vocabulary
    ] or outside[-1:]


def _outside_blocks(module: nn.Module) -> list[nn.Module]:
    """The layers that no repeated block holds."""
    if isinstance(module, _LAYERS):
        return [module]
    children = list(module.children())
    builds = [
        [type(c) for c in child] if type(child) is nn.Sequential else type(child)
        for child in children
    ]
    layers = []
    for child, build in zip(children, builds, strict=True):
        is_repeated = isinstance(module, nn.Sequential) and builds.count(build) > 1
        if isinstance(child, _LAYERS) or not (is_repeated or isinstance(module, nn.ModuleList)):
            layers += _outside_blocks(child)
    return layers
