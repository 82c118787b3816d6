"""Quantizing a whole model in place."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from halfbyte.nn._calibration import calibrate
from halfbyte.nn._conversion import (
    Origin,
    adopt,
    check_grid,
    encode,
    install,
    orient_adapters,
    parameter_bytes,
)
from halfbyte.nn._places import outermost_models
from halfbyte.nn._plan import Recipe, plan, shared_magnitude
from halfbyte.nn._spec import check_compute
from halfbyte.nn._weight import packed_weights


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
    recipe = Recipe(format, skip, overrides, options)
    compute = check_compute(compute)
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
    before = parameter_bytes(model)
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
        type(module).__module__.startswith("transformers.models") for module in model.modules()
    ):
        warnings.warn(
            "this is part of a transformers model, whose save_pretrained will not load again; "
            "to save it, quantize the whole model and choose layers with `skip`",
            stacklevel=2,
        )
    quantizers = [_quantizer(recipe, compute) for _ in owners]
    for target, stack in stacks.items():
        parameter = stack.as_parameter()
        for place in target.places:
            install(place, parameter)
    for owner, quantizer in zip(owners, quantizers, strict=True):
        adopt(owner, quantizer, Origin("", None))
    orient_adapters(model)
    outliers = sum(stack.outliers for stack in stacks.values())
    return Report(planned.quantized, planned.skipped, before, parameter_bytes(model), outliers)


def _quantizer(recipe: Recipe, compute: str) -> Any:
    from halfbyte.nn._transformers import HalfbyteConfig, Quantizer

    return Quantizer(HalfbyteConfig(recipe.main.format, compute=compute, **recipe.main.options))
