"""Where a model's parameters are, and what their modules say of them."""

from dataclasses import dataclass
from typing import Any, Literal

import torch

from halfbyte.nn._linear import is_conv1d
from halfbyte.nn._weight import PackedWeight

HEADS = {"lm_head", "embed_out", "classifier", "score"}
ROUTERS = {"gate", "router", "shared_expert_gate"}
# Classes whose forward pass is a plain product, though not `nn.Linear`'s own.
PLAIN_LAYERS = ("Conv1D", "FalconLinear")

Kind = Literal["linear", "embedding", "head", "router", "other"]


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

    @property
    def is_linear(self) -> bool:
        is_layer = isinstance(self.module, torch.nn.Linear) or is_conv1d(self.module)
        return is_layer and self.name == "weight"

    @property
    def is_embedding(self) -> bool:
        return isinstance(self.module, torch.nn.Embedding) and self.name == "weight"

    @property
    def is_stack(self) -> bool:
        has_experts = "Expert" in type(self.module).__name__ or hasattr(self.module, "num_experts")
        return has_experts and self.parameter.ndim == 3

    @property
    def is_adapter(self) -> bool:
        return "lora_" in self.path


def places(model: torch.nn.Module) -> list[Place]:
    """Those of the dense parameters."""
    return [
        Place(f"{prefix}.{name}".removeprefix("."), module, name)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        if not isinstance(parameter, PackedWeight)
    ]


def kind_of(model: torch.nn.Module, place: Place) -> Kind:
    *outer, leaf, _ = ["", *place.path.replace(".base_layer.", ".").split(".")]
    if place.is_adapter:
        return "other"
    if place.is_embedding:
        return "embedding"
    if place.is_linear and (leaf in HEADS or place.module is output_head(model)):
        return "head"
    is_gate = leaf in ROUTERS and any(
        "expert" in name for name, _ in _parent(model, place).named_children()
    )
    if is_gate or "router" in outer:
        return "router"
    return "linear" if place.is_linear or place.is_stack else "other"


def obstacle(model: torch.nn.Module, place: Place) -> str | None:
    """Why the parameter must stay as it is, whatever is asked."""
    if place.is_adapter:
        return "an adapter"
    if reason := misfit(place):
        return reason
    if isinstance(_parent(model, place), torch.nn.MultiheadAttention):
        return "its parent reads it directly"
    if not place.parameter.is_floating_point() or place.parameter.numel() == 0:
        return "it holds no floating-point values"
    return None


def misfit(place: Place) -> str | None:
    """Why packed weights cannot take the parameter's place, if they cannot."""
    if place.is_stack:
        return None
    if place.is_embedding:
        return None if place.module.max_norm is None else "its `max_norm` rewrites its rows"
    if not place.is_linear:
        return "not a Linear weight, a table or a stack of experts"
    layer = type(place.module)
    if layer.forward is torch.nn.Linear.forward or layer.__name__ in PLAIN_LAYERS:
        return None
    return f"{layer.__name__} has a forward pass of its own"


def output_head(model: torch.nn.Module) -> torch.nn.Module | None:
    return getattr(model, "get_output_embeddings", lambda: None)()


def is_transformers_model(module: torch.nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def outermost_models(module: torch.nn.Module, prefix: str = "") -> dict[str, Any]:
    """The transformers models, by what the paths of their parameters start with."""
    if is_transformers_model(module):
        return {prefix: module}
    found: dict[str, Any] = {}
    for name, child in module.named_children():
        found |= outermost_models(child, f"{prefix}{name}.")
    return found


def _parent(model: torch.nn.Module, place: Place) -> torch.nn.Module:
    outer = place.path.replace(".base_layer.", ".").split(".")[:-2]
    return model.get_submodule(".".join(outer))
