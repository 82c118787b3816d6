"""Quantizing a whole model in place, and undoing it."""

import copy
import dataclasses
import functools
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from halfbyte._encoding import Encoding
from halfbyte.nn._calibration import calibrate
from halfbyte.nn._linear import Linear, is_conv1d
from halfbyte.nn._matrix import check_compute
from halfbyte.nn._plan import Place, plan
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
    skip: Iterable[str] = (),
    compute: str = "int8",
    **options: Any,
) -> Report:
    """Quantizes Linear and Conv1D layers and stacked experts, with the options of `quantize`.

    Embeddings, heads and router gates stay as they are, and so does whatever a glob in `skip`
    matches. Tied weights stay tied. If anything fails, the model is unchanged.

    `calibration` holds batches of inputs, each a tensor, a tuple of arguments or a dict of them.
    The weights are then rounded so that each layer's output on them changes least. With
    `activations`, NVFP4 layers also get static input scales and compute in W4A4.
    """
    encoding, compute = Encoding(format, **options), check_compute(compute)
    if activations and (calibration is None or (format, compute) != ("nvfp4", "int8")):
        raise ValueError('activations=True needs calibration, nvfp4 and compute="int8"')
    owners = _outermost_models(model)
    for owner in owners:
        is_foreign = getattr(owner, "hf_quantizer", None) is not None
        if is_foreign or any(map(stacks_of, owner.modules())):
            raise ValueError("the model is quantized already; start from the original")
    targets, skipped = plan(model, encoding, skip)
    before = _nbytes(model)
    firsts = [group[0] for group in targets]
    if calibration is None:
        stacks = [encode(place, place.parameter, encoding, compute) for place in firsts]
    else:
        stacks = calibrate(model, firsts, calibration, encoding, compute, activations)
    if not owners and any(
        type(one).__module__.startswith("transformers.models") for one in model.modules()
    ):
        warnings.warn(
            "this is part of a transformers model, whose save_pretrained will not load again; "
            "to save it, quantize the whole model and choose layers with `skip`",
            stacklevel=2,
        )
    for owner in owners:
        from halfbyte.nn._transformers import HalfbyteConfig

        # With this, `save_pretrained` writes a checkpoint that loads again.
        owner.config.quantization_config = HalfbyteConfig(format, compute=compute, **options)
        mend_footprint(owner)
    for group, stack in zip(targets, stacks, strict=True):
        for place in group:
            install(place, stack)
    _orient_adapters(model)
    quantized = [place.path for group in targets for place in group]
    return Report(quantized, skipped, before, _nbytes(model), sum(one.outliers for one in stacks))


def encode(place: Place, weights: torch.Tensor, encoding: Encoding, compute: str) -> Stack:
    try:
        if weights.ndim == 2:
            return Stack.encode(weights.mT if place.is_transposed else weights, encoding, compute)
        return Stack.encode(weights, encoding, compute, place.is_transposed)
    except ValueError as error:
        raise ValueError(f"cannot quantize {place.path}: {error}") from None


def install(place: Place, stack: Stack) -> None:
    """Changes the module in place, so that its hooks and all references to it hold."""
    module: Any = place.module
    module._parameters.pop(place.name, None)
    module.__dict__.pop(place.name, None)
    attach(module, place.name, stack)
    if len(stack.shape) == 2:
        module.__dict__.setdefault("_dense_class", type(module))
        module.__class__ = Linear
        module.out_features, module.in_features = stack.shape
        return
    module.__dict__[place.name] = Weight.of(stack)
    if hasattr(getattr(module, "config", None), "_experts_implementation"):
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
        if _is_transformers_model(module):
            for holder, key in [(module.config, "quantization_config"), (module, "hf_quantizer")]:
                holder.__dict__.pop(key, None)
            module.__dict__["is_quantized"] = False
    _orient_adapters(model)


def _orient_adapters(model: torch.nn.Module) -> None:
    """peft notes whether the layer under an adapter is a Conv1D, which may just have changed."""
    for module in model.modules():
        if hasattr(module, "fan_in_fan_out") and hasattr(module, "base_layer"):
            module.__dict__["fan_in_fan_out"] = is_conv1d(module.get_submodule("base_layer"))


def _is_transformers_model(module: torch.nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def _outermost_models(module: torch.nn.Module) -> list[Any]:
    if _is_transformers_model(module):
        return [module]
    return [found for child in module.children() for found in _outermost_models(child)]


def mend_footprint(model: Any) -> None:
    """transformers counts only parameters and buffers, and packed weights are neither."""
    model.get_memory_footprint = functools.partial(_footprint, model)


def _footprint(model: torch.nn.Module, return_buffers: bool = True) -> int:
    return _nbytes(model) + return_buffers * sum(one.nbytes for one in model.buffers())


def _nbytes(model: torch.nn.Module) -> int:
    stacks = {stack for module in model.modules() for stack in stacks_of(module).values()}
    return sum(one.nbytes for one in stacks) + sum(one.nbytes for one in model.parameters())
