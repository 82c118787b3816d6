"""Calibrates any model by watching which inputs its weights are multiplied with."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from halfbyte import _cpu, _native, _tensors
from halfbyte._encoding import Encoding
from halfbyte.nn._blocks import Blocks
from halfbyte.nn._matrix import Matrix
from halfbyte.nn._plan import Target, shared_magnitude
from halfbyte.nn._stack import Stack

# The statistics that are held at once. A block that needs more reads the batches several times.
PASS_BYTES = 1 << 30
# For each product, the names of its arguments up to the weights. The input comes just before.
PRODUCTS: dict[Any, tuple[str, ...]] = {
    torch.nn.functional.linear: ("input", "weight"),
    torch.addmm: ("input", "mat1", "mat2"),
    **dict.fromkeys([torch.matmul, torch.Tensor.matmul], ("input", "other")),
    **dict.fromkeys([torch.Tensor.__matmul__, torch.mm], ("input", "mat2")),
}


@dataclass(eq=False)
class Layer:
    """One matrix of a parameter, with a row per output."""

    name: str
    weights: torch.Tensor
    encoding: Encoding
    # The largest magnitude among the layers that share its global scale.
    group_max: float
    packed: _native.Packed | None = None
    outliers: int = 0
    input_scale: float | None = None

    def rounded(self, view: torch.Tensor) -> torch.Tensor:
        """What `view` of the weights becomes with the codes."""
        assert self.packed is not None
        if view.shape not in (self.weights.shape, self.weights.mT.shape):
            return view
        values = _tensors.from_bytes(self.packed.decode(_cpu.current()), torch.float32)
        values = _tensors.narrow(values.view(self.weights.shape), view.dtype).to(view.device)
        is_transposed = view.stride() != self.weights.stride() or view.shape != values.shape
        return values.mT if is_transposed else values


class Watcher(TorchFunctionMode):
    """Shows `visit` the input of every product with a layer that has no codes yet. The others
    multiply by their rounded weights."""

    def __init__(self, layers: Iterable[Layer], visit: Callable[[Layer, torch.Tensor], None]):
        self.layers, self.visit = {one.weights.data_ptr(): one for one in layers}, visit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if names := PRODUCTS.get(func):
            *_, input, weights = [*args, *map(kwargs.get, names[len(args) :])][: len(names)]
            layer = self.layers.get(weights.data_ptr()) if weights is not None else None
            if layer is not None and input.shape[-1] == layer.weights.shape[1]:
                if layer.packed is None:
                    self.visit(layer, input)
                elif len(args) < len(names):
                    kwargs = kwargs | {names[-1]: layer.rounded(weights)}
                else:
                    args = (*args[: len(names) - 1], layer.rounded(weights), *args[len(names) :])
        return func(*args, **kwargs)


def calibrate(
    model: torch.nn.Module,
    fused: list[list[Target]],
    batches: Iterable[Any],
    compute: str,
    activations: bool,
) -> dict[Target, Stack]:
    """A calibrated stack for each target in the plan's groups. The model is left as it was."""
    whole = isinstance(batches, torch.Tensor | Mapping)
    batches = [batches] if whole else list(batches)
    if not batches or any(isinstance(batch, str) for batch in batches):
        raise ValueError("calibration must hold batches of model inputs, such as tokenized text")
    layers: dict[Target, list[Layer]] = {}
    for targets in fused:
        group_max = shared_magnitude(targets)
        layers |= {target: _layers_of(target, group_max) for target in targets}
    watched, remarks = [], defaultdict(list)
    for target, members in layers.items():
        if any(place.is_embedding for place in target.places):
            # A lookup reads each weight by itself, so no weight can make up for another's error.
            _encode(members[0], None)
        else:
            watched += members
    with _observable(model), torch.no_grad():
        groups = _by_input(model, watched, batches[0])
        blocks = Blocks.find(model, lambda: _call(model, batches[0]))
        for index, share in _in_passes(groups, blocks):
            passes = [
                blocks.up_to(index, batch)
                if blocks and index is not None
                else contextlib.nullcontext()
                for batch in range(len(batches))
            ]
            moments = _gather(
                model, watched, [group[0] for group in share], zip(batches, passes, strict=True)
            )
            for group in share:
                if remark := _encode_readers(group, moments.pop(group[0])):
                    remarks[remark].append(group[0].name)
    for remark, (first, *others) in remarks.items():
        more = f" and {len(others)} more like it" if others else ""
        warnings.warn(f"{first}{more}: {remark}", stacklevel=3)
    stacks = {}
    for targets in fused:
        # Fused layers and experts share the largest input scale. It covers those that saw no token.
        scales = (layer.input_scale for target in targets for layer in layers[target])
        scale = max(filter(None, scales), default=1.0)
        for target in targets:
            is_w4a4 = activations and target.encoding.format == "nvfp4" and not target.is_table
            stacks[target] = _stack(target, layers[target], compute, scale if is_w4a4 else None)
    return stacks


def _layers_of(target: Target, group_max: float) -> list[Layer]:
    place, encoding = target.place, target.encoding
    weights = place.parameter.detach()
    _tensors.check_floats(place.path, weights)
    weights = weights.mT if place.is_transposed else weights
    if weights.ndim == 2:
        return [Layer(place.path, weights, encoding, group_max)]
    return [
        Layer(f"{place.path}[{index}]", expert, encoding, group_max)
        for index, expert in enumerate(weights)
    ]


@contextlib.contextmanager
def _observable(model: torch.nn.Module) -> Iterator[None]:
    """Turns dropout off, and has experts multiply by one matrix at a time."""
    modes = {module: module.training for module in model.modules()}
    configs = [
        getattr(module, "config", None) for module in modes if hasattr(module, "num_experts")
    ]
    experts: list[Any] = [one for one in configs if hasattr(one, "_experts_implementation")]
    implementations = [config._experts_implementation for config in experts]
    try:
        model.eval()
        for config in experts:
            config._experts_implementation = "eager"
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for config, implementation in zip(experts, implementations, strict=True):
            config._experts_implementation = implementation


def _call(model: torch.nn.Module, batch: Any) -> None:
    if isinstance(batch, Mapping):
        model(**batch)
    else:
        model(*(batch if isinstance(batch, tuple | list) else [batch]))


def _by_input(model: torch.nn.Module, layers: list[Layer], batch: Any) -> list[list[Layer]]:
    """Groups layers that read one tensor, such as q, k and v. They share their statistics."""
    calls: dict[Layer, list[int]] = {layer: [] for layer in layers}
    recent: list[tuple[torch.Tensor, int, int]] = []

    def visit(layer: Layer, input: torch.Tensor) -> None:
        version = 0 if input.is_inference() else input._version
        if not recent or recent[0][0] is not input or recent[0][1] != version:
            recent[:] = [(input, version, recent[0][2] + 1 if recent else 0)]
        calls[layer].append(recent[0][2])

    with Watcher(layers, visit):
        _call(model, batch)
    groups: dict[object, list[Layer]] = defaultdict(list)
    for layer, inputs in calls.items():
        groups[tuple(inputs) or layer].append(layer)
    return list(groups.values())


def _in_passes(
    groups: list[list[Layer]], blocks: Blocks | None
) -> Iterator[tuple[int | None, list[list[Layer]]]]:
    """The groups of each block with its index, and then all others."""
    by_block: dict[int | None, list[list[Layer]]] = defaultdict(list)
    for group in groups:
        by_block[blocks.index_of(group[0].name) if blocks else None].append(group)
    for index in sorted(by_block, key=lambda index: (index is None, index)):
        share: list[list[Layer]] = []
        filled = 0
        for group in by_block[index]:
            size = 4 * group[0].weights.shape[1] ** 2
            if share and filled + size > PASS_BYTES:
                yield index, share
                share, filled = [], 0
            share.append(group)
            filled += size
        yield index, share


def _gather(
    model: torch.nn.Module,
    watched: list[Layer],
    layers: list[Layer],
    passes: Iterable[tuple[Any, contextlib.AbstractContextManager[None]]],
) -> dict[Layer, _native.Moments]:
    moments = {layer: _native.Moments(layer.weights.shape[1]) for layer in layers}

    def visit(layer: Layer, input: torch.Tensor) -> None:
        if layer not in moments:
            return
        # A decoder's tokens may number as many as the encoder's, but have a mask of their own.
        key = "decoder_attention_mask" if ".decoder." in f".{layer.name}" else "attention_mask"
        mask = batch.get(key) if isinstance(batch, Mapping) else None
        if isinstance(mask, torch.Tensor) and input.shape[:-1] in (mask.shape, (mask.numel(),)):
            input = input.reshape(-1, input.shape[-1])[mask.flatten().bool()]
        try:
            moments[layer].add(_cpu.current(), _tensors.lend_floats(input))
        except ValueError as error:
            raise ValueError(f"cannot calibrate {layer.name} on its input: {error}") from None

    for batch, context in passes:
        with context, Watcher(watched, visit):
            _call(model, batch)
    return moments


def _encode_readers(group: list[Layer], moments: _native.Moments) -> str | None:
    """Encodes the layers that read one input. Returns what the user should know."""
    remark = None
    for encoding in dict.fromkeys(layer.encoding for layer in group):
        feedback = encoding.feedback(moments)
        remark = remark or feedback.shortfall()
        for layer in group:
            if layer.encoding is encoding:
                _encode(layer, feedback)
                layer.input_scale = moments.input_scale()
    return remark


def _encode(layer: Layer, feedback: _native.Feedback | None) -> None:
    try:
        encoded = layer.encoding.encode(layer.weights, layer.group_max, feedback)
    except ValueError as error:
        raise ValueError(f"cannot quantize {layer.name}: {error}") from None
    layer.packed, layer.outliers = encoded


def _stack(target: Target, layers: list[Layer], compute: str, input_scale: float | None) -> Stack:
    matrices = [
        Matrix(layer.encoding, layer.packed, compute, input_scale, layer.weights.device)
        for layer in layers
        if layer.packed is not None
    ]
    dense = target.place.parameter
    shape = dense.shape if dense.ndim == 3 else layers[0].weights.shape
    stack = Stack(matrices, shape, dense.dtype, dense.ndim == 3 and target.place.is_transposed)
    stack.outliers = sum(layer.outliers for layer in layers)
    return stack
