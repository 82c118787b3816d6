"""Quantizing a whole model in place, and undoing it."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from halfbyte import _private
from halfbyte.nn import _grouped
from halfbyte.nn._calibration import calibrate
from halfbyte.nn._grid import warn_if_near_grid
from halfbyte.nn._linear import Linear, is_conv1d
from halfbyte.nn._places import Place, is_transformers_model, outermost_models
from halfbyte.nn._plan import Recipe, Target, plan, shared_magnitude
from halfbyte.nn._saving import mark_formats, prepare_saving
from halfbyte.nn._spec import check_compute
from halfbyte.nn._stack import migrate
from halfbyte.nn._state_dict import attach
from halfbyte.nn._weight import PackedWeight, as_matrices, packed_weights


class Origin(NamedTuple):
    """The unquantized checkpoint behind a model's packed weights. An unknown one has no name."""

    name: str
    revision: str | None


@dataclasses.dataclass(frozen=True)
class Report:
    """The parameters that were quantized, the reason for each that was not, and all their bytes."""

    quantized: list[str]
    skipped: dict[str, str]
    nbytes_before: int
    nbytes_after: int
    outliers: int


def quantize_model(
    model: torch.nn.Module,
    format: str = "nvfp4",
    *,
    calibration: Iterable[Any] | None = None,
    activations: bool = False,
    effort: str = "fast",
    skip: Iterable[str] = (),
    overrides: Mapping[str, str] | None = None,
    compute: str = "int8",
    **options: Any,
) -> Report:
    """Quantizes Linear and Conv1D layers and stacked experts, with the options of `quantize`.

    Embeddings, heads, router gates, towers and the layers that engines build unquantized stay as
    they are, and so does whatever a glob in `skip` matches. `overrides` maps globs to the formats
    of the layers and tables that they match, or to "none"; the last match decides. Tied weights
    stay tied. If anything fails, the model is unchanged.

    `calibration` holds batches of inputs, each a tensor, a tuple of arguments or a dict of them.
    The weights are then rounded so that each layer's output on them changes least. With
    `activations`, NVFP4 layers also get static input scales and compute in W4A4. With
    `effort="high"`, they are rounded so that the model's own output changes least.
    """
    recipe, compute = Recipe(format, skip, overrides, options), check_compute(compute)
    takes_input_scales = "nvfp4" in recipe.encodings and compute == "int8"
    if activations and (calibration is None or not takes_input_scales):
        raise ValueError('activations=True needs calibration, nvfp4 and compute="int8"')
    if effort not in ("fast", "high"):
        raise ValueError(f'effort is {effort!r}, but must be "fast" or "high"')
    if effort == "high" and calibration is None:
        raise ValueError('effort="high" needs calibration')
    owners = outermost_models(model).values()
    for owner in owners:
        is_foreign = getattr(owner, "hf_quantizer", None) is not None
        if is_foreign or any(map(packed_weights, owner.modules())):
            raise ValueError("the model is quantized already; start from the original")
    planned = plan(model, recipe)
    before = _nbytes(model)
    for target in (target for group in planned.groups for target in group):
        check_grid(target, target.place.parameter)
    if calibration is None:
        stacks = {}
        for group in planned.groups:
            group_max = shared_magnitude(group)
            for target in group:
                stacks[target] = encode(target, target.place.parameter, compute, group_max)
    else:
        stacks = calibrate(model, planned.groups, calibration, compute, activations, effort)
    if not owners and any(
        type(one).__module__.startswith("transformers.models") for one in model.modules()
    ):
        warnings.warn(
            "this is part of a transformers model, whose save_pretrained will not load again; "
            "to save it, quantize the whole model and choose layers with `skip`",
            stacklevel=2,
        )
    configs = [_config(recipe, compute) for _ in owners]
    for target, stack in stacks.items():
        parameter = stack.as_parameter()
        for place in target.places:
            install(place, parameter)
    for owner, config in zip(owners, configs, strict=True):
        adopt(owner, config, Origin("", None))
    _orient_adapters(model)
    outliers = sum(stack.outliers for stack in stacks.values())
    return Report(planned.quantized, planned.skipped, before, _nbytes(model), outliers)


def _config(recipe: Recipe, compute: str) -> Any:
    from halfbyte.nn._transformers import HalfbyteConfig

    return HalfbyteConfig(recipe.main.format, compute=compute, **recipe.main.options)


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
    _orient_adapters(model)


def _orient_adapters(model: torch.nn.Module) -> None:
    """peft notes whether the layer under an adapter is a Conv1D, which may just have changed."""
    for module in model.modules():
        if hasattr(module, "fan_in_fan_out") and hasattr(module, "base_layer"):
            module.__dict__["fan_in_fan_out"] = is_conv1d(module.get_submodule("base_layer"))


def adopt(owner: Any, config: Any, origin: Origin) -> None:
    """Lets a transformers model with packed weights save itself, count them and be adapted."""
    from halfbyte.nn._transformers import Quantizer

    owner.config.quantization_config = config
    owner.is_loaded_in_4bit = _private.FourBitFlag()
    owner._halfbyte_origin = origin
    # transformers would count the bytes of the decoded values.
    owner.get_memory_footprint = functools.partial(_footprint, _private.stand_in_for(owner))
    for model in owner.modules():
        if is_transformers_model(model) and model.config is owner.config:
            model.hf_quantizer = Quantizer(config)
            prepare_saving(model)
    mark_formats(owner)


def origin_of(model: torch.nn.Module) -> Origin | None:
    """None unless the model has, or once had, packed weights."""
    return vars(model).get("_halfbyte_origin")


def _footprint(model: torch.nn.Module, return_buffers: bool = True) -> int:
    return _nbytes(model) + return_buffers * sum(one.nbytes for one in model.buffers())


def _nbytes(model: torch.nn.Module) -> int:
    sizes = (
        p.packed_nbytes if isinstance(p, PackedWeight) else p.nbytes for p in model.parameters()
    )
    return sum(sizes)
