"""Quantizing a whole model in place, and undoing it."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from halfbyte.nn._calibration import calibrate
from halfbyte.nn._linear import Linear, is_conv1d
from halfbyte.nn._matrix import check_compute
from halfbyte.nn._places import Place, is_transformers_model, outermost_models
from halfbyte.nn._plan import Recipe, Target, plan, shared_magnitude
from halfbyte.nn._saving import prepare_saving, restore_saving
from halfbyte.nn._stack import Stack, attach, stacks_of
from halfbyte.nn._weight import Weight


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
        if is_foreign or any(map(stacks_of, owner.modules())):
            raise ValueError("the model is quantized already; start from the original")
    planned = plan(model, recipe)
    before = _nbytes(model)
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
        for place in target.places:
            install(place, stack)
    for owner, config in zip(owners, configs, strict=True):
        adopt(owner, config)
    _orient_adapters(model)
    outliers = sum(stack.outliers for stack in stacks.values())
    return Report(planned.quantized, planned.skipped, before, _nbytes(model), outliers)


def _config(recipe: Recipe, compute: str) -> Any:
    from halfbyte.nn._transformers import HalfbyteConfig

    return HalfbyteConfig(recipe.main.format, compute=compute, **recipe.main.options)


def encode(target: Target, weights: torch.Tensor, compute: str, group_max: float) -> Stack:
    place = target.place
    # A Conv1D becomes a Linear layer, whereas a stack keeps its shape.
    is_transposed_stack = place.is_transposed and place.is_stack
    oriented = weights.mT if place.is_transposed and not place.is_stack else weights
    try:
        return Stack.encode(oriented, target.encoding, compute, is_transposed_stack, group_max)
    except ValueError as error:
        raise ValueError(f"cannot quantize {place.path}: {error}") from None


def install(place: Place, stack: Stack) -> None:
    """Changes the module in place, so that its hooks and all references to it hold."""
    module: Any = place.module
    module._parameters.pop(place.name, None)
    module.__dict__.pop(place.name, None)
    attach(module, place.name, stack)
    if place.is_linear:
        module.__dict__.setdefault("_dense_class", type(module))
        module.__class__ = Linear
        module.out_features, module.in_features = stack.shape
        return
    module.__dict__[place.name] = Weight.of(stack)
    if place.is_stack and hasattr(getattr(module, "config", None), "_experts_implementation"):
        # Only this implementation multiplies by one expert at a time.
        module.config = copy.deepcopy(module.config)
        module.config._experts_implementation = "eager"


def dequantize_model(model: torch.nn.Module) -> None:
    """Decodes every packed weight into a frozen parameter, in place."""
    decoded: dict[int, torch.nn.Parameter] = {}
    dtypes = {parameter.dtype for parameter in model.parameters()}
    for module in model.modules():
        dense_class = module.__dict__.get("_dense_class", torch.nn.Linear)
        for stack in stacks_of(module).values():
            if dtypes == {torch.float32}:
                # peft widens a model's parameters one by one, which misses the packed ones.
                stack.dtype = torch.float32
            if id(stack) not in decoded:
                values = stack.decode().mT if dense_class.__name__ == "Conv1D" else stack.decode()
                decoded[id(stack)] = torch.nn.Parameter(values.contiguous(), requires_grad=False)
    for module in model.modules():
        if isinstance(module, Linear):
            module.__class__ = module.__dict__.pop("_dense_class", torch.nn.Linear)
        while stacks_of(module):
            name, stack = stacks_of(module).popitem()
            module.__dict__.pop(name, None)
            module.register_parameter(name, decoded[id(stack)])
        if is_transformers_model(module):
            restore_saving(module)
            for holder, key in [(module.config, "quantization_config"), (module, "hf_quantizer")]:
                holder.__dict__.pop(key, None)
            module.__dict__["is_quantized"] = False
    _orient_adapters(model)


def _orient_adapters(model: torch.nn.Module) -> None:
    """peft notes whether the layer under an adapter is a Conv1D, which may just have changed."""
    for module in model.modules():
        if hasattr(module, "fan_in_fan_out") and hasattr(module, "base_layer"):
            module.__dict__["fan_in_fan_out"] = is_conv1d(module.get_submodule("base_layer"))


def adopt(model: Any, config: Any) -> None:
    """Lets a transformers model with packed weights save itself, and count them."""
    model.config.quantization_config = config
    prepare_saving(model)
    # transformers counts only parameters and buffers, and packed weights are neither.
    model.get_memory_footprint = functools.partial(_footprint, model)


def _footprint(model: torch.nn.Module, return_buffers: bool = True) -> int:
    return _nbytes(model) + return_buffers * sum(one.nbytes for one in model.buffers())


def _nbytes(model: torch.nn.Module) -> int:
    stacks = {stack for module in model.modules() for stack in stacks_of(module).values()}
    return sum(one.nbytes for one in stacks) + sum(one.nbytes for one in model.parameters())
