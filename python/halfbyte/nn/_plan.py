"""Decides which of a model's parameters are quantized, and says why the others are not."""

import fnmatch
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from halfbyte._encoding import Encoding
from halfbyte.nn._linear import is_conv1d

HEADS = {"lm_head", "embed_out", "classifier", "score"}
ROUTERS = {"gate", "router", "shared_expert_gate"}


@dataclass(frozen=True)
class Place:
    """One module's use of a parameter."""

    path: str
    module: torch.nn.Module
    name: str

    @property
    def parameter(self) -> torch.Tensor:
        parameter: torch.Tensor = getattr(self.module, self.name)
        return parameter

    @property
    def is_transposed(self) -> bool:
        return is_conv1d(self.module) or getattr(self.module, "is_transposed", False) is True


def places(model: torch.nn.Module) -> list[Place]:
    return [
        Place(f"{prefix}.{name}".removeprefix("."), module, name)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)
    ]


def plan(
    model: torch.nn.Module, encoding: Encoding, skip: Iterable[str] | str
) -> tuple[list[list[Place]], dict[str, str]]:
    """The places of each parameter to quantize, and the reason for every other place."""
    patterns, tied = [skip] if isinstance(skip, str) else list(skip), defaultdict(list)
    for place in places(model):
        tied[id(place.parameter)].append(place)
    for pattern in patterns:
        if not any(matches(pattern, place.path) for group in tied.values() for place in group):
            raise ValueError(f"skip={pattern!r} matches no parameter; check the pattern")
    targets = []
    skipped: dict[str, str] = {}
    for group in tied.values():
        reasons = {place.path: _obstacle(model, place, encoding, patterns) for place in group}
        if culprit := next((path for path in reasons if reasons[path]), None):
            skipped |= {
                path: reason or f"it is tied to {culprit}" for path, reason in reasons.items()
            }
        else:
            targets.append(group)
    if not targets:
        reasons_given = "; ".join(dict.fromkeys(skipped.values())) or "it has no dense parameters"
        raise ValueError(f"no weight of the model can become {encoding.format}: {reasons_given}")
    return targets, skipped


def matches(pattern: str, path: str) -> bool:
    """Whether a glob matches some run of whole parts of a dotted name."""
    parts = path.split(".")
    runs = (parts[start : end + 1] for end in range(len(parts)) for start in range(end + 1))
    return any(fnmatch.fnmatchcase(".".join(run), pattern) for run in runs)


def _obstacle(
    model: torch.nn.Module, place: Place, encoding: Encoding, patterns: list[str]
) -> str | None:
    weights = place.parameter
    if pattern := next((pattern for pattern in patterns if matches(pattern, place.path)), None):
        return f"it matches skip={pattern!r}"
    if weights.ndim < 2:
        return "a norm, bias or other vector"
    if reason := role(model, place) or misfit(place):
        return reason
    if not weights.is_floating_point() or weights.numel() == 0:
        return "it holds no floating-point values"
    width = weights.shape[-2 if place.is_transposed else -1]
    if width % encoding.width_multiple:
        return f"its width {width} does not divide by {encoding.width_multiple}"
    return None


def role(model: torch.nn.Module, place: Place) -> str | None:
    """What makes a matrix worth keeping exact, if anything does."""
    *outer, leaf, _ = ["", *place.path.split(".")]
    parent = model.get_submodule(".".join(outer[1:]))
    if isinstance(place.module, torch.nn.Embedding):
        return "an embedding table"
    if leaf in HEADS or place.module is getattr(model, "get_output_embeddings", lambda: None)():
        return "the output head"
    has_experts = any("expert" in name for name, _ in parent.named_children())
    if leaf in ROUTERS and has_experts or "router" in outer or "lora_" in place.path:
        return "an adapter" if "lora_" in place.path else "a router gate"
    return (
        "its parent reads it directly" if isinstance(parent, torch.nn.MultiheadAttention) else None
    )


def misfit(place: Place) -> str | None:
    """Why packed weights cannot take the parameter's place, if they cannot."""
    module, kind = place.module, type(place.module)
    if place.parameter.ndim == 3 and ("Expert" in kind.__name__ or hasattr(module, "num_experts")):
        return None
    if place.name != "weight" or not (isinstance(module, torch.nn.Linear) or is_conv1d(module)):
        return "not a Linear weight or a stack of experts"
    is_plain = kind.forward is torch.nn.Linear.forward or kind.__name__ in (
        "Conv1D",
        "FalconLinear",
    )
    return None if is_plain else f"{kind.__name__} has a forward pass of its own"
