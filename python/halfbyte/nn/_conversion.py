"""Puts packed weights into a model's modules, and takes them out again."""

import copy
import functools
from typing import Any, NamedTuple

import torch

from halfbyte import _private
from halfbyte.nn import _grouped
from halfbyte.nn._grid import warn_if_near_grid
from halfbyte.nn._linear import Linear, is_conv1d
from halfbyte.nn._places import Place, is_transformers_model
from halfbyte.nn._plan import Target
from halfbyte.nn._saving import mark_formats, prepare_saving
from halfbyte.nn._stack import migrate
from halfbyte.nn._state_dict import attach
from halfbyte.nn._weight import PackedWeight, as_matrices, packed_weights


class Origin(NamedTuple):
    """The unquantized checkpoint behind a model's packed weights. An unknown one has no name."""

    name: str
    revision: str | None


def check_grid(target: Target, weights: torch.Tensor) -> None:
    if not weights.is_meta:
        warn_if_near_grid(as_matrices(weights, target.place.is_transposed)[0])


def encode(target: Target, weights: torch.Tensor, compute: str, group_max: float) -> PackedWeight:
    place = target.place
    # A Conv1D becomes a Linear layer, whereas a stack keeps its shape.
    is_transposed_stack = place.is_transposed and place.is_stack
    oriented = weights.mT if place.is_transposed and not place.is_stack else weights
    try:
        return PackedWeight.encode(
            oriented, target.encoding, compute, is_transposed_stack, group_max
        )
    except ValueError as error:
        raise ValueError(f"cannot quantize {place.path}: {error}") from None


def install(place: Place, weight: torch.nn.Parameter) -> None:
    """Changes the module in place, so that its hooks and all references to it hold."""
    module: Any = place.module
    attach(module, place.name, weight)
    if place.is_linear:
        # Our class adds `nbytes`, `quantized` and encoded inputs.
        vars(module).setdefault("_dense_class", type(module))
        _private.change_class(module, Linear)
        module.out_features, module.in_features = weight.shape
    elif place.is_stack and hasattr(getattr(module, "config", None), "model_type"):
        # The model shares its config, and may set another implementation later.
        module.config = copy.deepcopy(module.config)
        _private.set_experts_implementation(module.config, "eager")
        _grouped.attach(module)


def dequantize_model(model: torch.nn.Module) -> None:
    """Decodes every packed weight into a frozen parameter, in place."""
    model.apply(migrate)
    decoded: dict[int, torch.nn.Parameter] = {}
    # Holding the packed weights keeps their ids apart.
    weights = {module: packed_weights(module) for module in model.modules()}
    for module, named in weights.items():
        dense_class = vars(module).pop("_dense_class", torch.nn.Linear)
        for name, weight in named.items():
            if id(weight) not in decoded:
                decoded[id(weight)] = torch.nn.Parameter(weight.decode(), requires_grad=False)
            module.register_parameter(name, decoded[id(weight)])
        if isinstance(module, Linear):
            _private.change_class(module, dense_class)
            if is_conv1d(module):
                module.weight = torch.nn.Parameter(module.weight.mT.contiguous(), False)
        if is_transformers_model(module):
            vars(module.config).pop("quantization_config", None)
            for name in ["hf_quantizer", "is_loaded_in_4bit", "get_memory_footprint"]:
                vars(module).pop(name, None)
            vars(module)["is_quantized"] = False
    orient_adapters(model)


def orient_adapters(model: torch.nn.Module) -> None:
    """peft notes whether the layer under an adapter is a Conv1D, which may just have changed."""
    for module in model.modules():
        if hasattr(module, "fan_in_fan_out") and hasattr(module, "base_layer"):
            module.__dict__["fan_in_fan_out"] = is_conv1d(module.get_submodule("base_layer"))


def adopt(owner: Any, quantizer: Any, origin: Origin) -> None:
    """Lets a transformers model with packed weights save itself, count them and be adapted."""
    owner.config.quantization_config = quantizer.quantization_config
    owner.is_loaded_in_4bit = _private.FourBitFlag()
    owner._halfbyte_origin = origin
    # transformers would count the bytes of the decoded values.
    owner.get_memory_footprint = functools.partial(_footprint, _private.stand_in_for(owner))
    for model in owner.modules():
        if is_transformers_model(model) and model.config is owner.config:
            model.hf_quantizer = copy.copy(quantizer)
            prepare_saving(model)
    mark_formats(owner)


def origin_of(model: torch.nn.Module) -> Origin | None:
    """None unless the model has, or once had, packed weights."""
    return vars(model).get("_halfbyte_origin")


def _footprint(model: torch.nn.Module, return_buffers: bool = True) -> int:
    return parameter_bytes(model) + return_buffers * sum(
        buffer.nbytes for buffer in model.buffers()
    )


def parameter_bytes(model: torch.nn.Module) -> int:
    sizes = (
        p.packed_nbytes if isinstance(p, PackedWeight) else p.nbytes for p in model.parameters()
    )
    return sum(sizes)
