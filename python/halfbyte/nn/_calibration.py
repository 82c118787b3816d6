"""Calibrates any model, a block at a time."""

import contextlib
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from halfbyte import _cpu, _native, _private, _tensors
from halfbyte.nn._blocks import Blocks
from halfbyte.nn._matrix import Matrix
from halfbyte.nn._original import Original
from halfbyte.nn._plan import Target, shared_magnitude
from halfbyte.nn._watcher import Layer, PartlyRounded, call, observable
from halfbyte.nn._weight import PackedWeight

# The statistics that are held at once. A block that needs more reads the batches several times.
PASS_BYTES = 1 << 30
# Layers that read one tensor, such as q, k and v.
Group = list[Layer]
# Tensors with a row per token, for each use of a layer.
Rows = dict[Layer, list[torch.Tensor]]


def calibrate(
    model: torch.nn.Module,
    fused: list[list[Target]],
    batches: Iterable[Any],
    compute: str,
    activations: bool,
    effort: str,
) -> dict[Target, PackedWeight]:
    """A calibrated stack for each target in the plan's groups. The model is left as it was."""
    whole = isinstance(batches, torch.Tensor | Mapping)
    batches = [batches] if whole else list(batches)
    if not batches or any(isinstance(batch, str) for batch in batches):
        raise ValueError("calibration must hold batches of model inputs, such as tokenized text")
    layers: dict[Target, list[Layer]] = {}
    for targets in fused:
        group_max = shared_magnitude(targets)
        layers |= {target: _layers_of(target, group_max, activations) for target in targets}
    watched = []
    for target, members in layers.items():
        if any(place.is_embedding for place in target.places):
            # A lookup reads each weight by itself, so no weight can make up for another's error.
            _encode(members[0], None)
        else:
            watched += members
    with observable(model), torch.no_grad(), contextlib.ExitStack() as stack:
        groups, tokens = _by_input(model, watched, batches[0])
        blocks = Blocks.find(model, lambda: call(model, batches[0]))
        original = None
        if effort == "high":
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="halfbyte-"))
            original = Original(model, batches, blocks, Path(folder))
        remarks = _Passes(model, batches, watched, blocks, original, activations).run(
            groups, tokens
        )
    for remark, (first, *others) in remarks.items():
        more = f" and {len(others)} more like it" if others else ""
        warnings.warn(f"{first}{more}: {remark}", stacklevel=3)
    stacks = {}
    for targets in fused:
        # Fused layers and experts share the largest input scale. It covers those that saw no token.
        scales = (layer.input_scale for target in targets for layer in layers[target])
        scale = max(filter(None, scales), default=1.0)
        for target in targets:
            is_w4a4 = layers[target][0].is_w4a4
            stacks[target] = _stack(target, layers[target], compute, scale if is_w4a4 else None)
    return stacks


@dataclass
class _Passes:
    model: torch.nn.Module
    batches: list[Any]
    watched: list[Layer]
    blocks: Blocks | None
    original: Original | None
    activations: bool

    @property
    def refits(self) -> bool:
        """Whether the weights are fitted to the inputs, for which their moments are not enough."""
        return self.activations or self.original is not None

    def run(self, groups: list[Group], tokens: Counter[Layer]) -> dict[str, list[str]]:
        """Encodes all layers. Returns what the user should know, with the layers concerned."""
        remarks = defaultdict(list)
        for index, share in self._shares(groups, tokens):
            found = self._refit(index, share) if self.refits else self._round(index, share)
            for group, remark in zip(share, found, strict=True):
                if remark:
                    remarks[remark].append(group[0].name)
        return remarks

    def _shares(
        self, groups: list[Group], tokens: Counter[Layer]
    ) -> Iterator[tuple[int | None, list[Group]]]:
        """The groups of each block with its index, and then all others."""
        by_block: dict[int | None, list[Group]] = defaultdict(list)
        for group in groups:
            by_block[self.blocks.index_of(group[0].name) if self.blocks else None].append(group)
        for index in sorted(by_block, key=lambda index: (index is None, index)):
            share: list[Group] = []
            filled = 0
            for group in by_block[index]:
                size = self._held_bytes(group, tokens[group[0]] * len(self.batches))
                if share and filled + size > PASS_BYTES:
                    yield index, share
                    share = []
                    filled = 0
                share.append(group)
                filled += size
            yield index, share

    def _held_bytes(self, group: Group, tokens: int) -> int:
        columns = group[0].weights.shape[1]
        if not self.refits:
            return 4 * columns**2
        of_original = columns + sum(layer.weights.shape[0] for layer in group)
        return 4 * tokens * (columns + (of_original if self.original else 0))

    def _read(
        self, index: int | None, share: list[Group], visit: Callable[[Layer, torch.Tensor], None]
    ) -> None:
        """Shows `visit` the inputs of each group's first layer."""
        firsts = {group[0] for group in share}
        for number, batch in enumerate(self.batches):

            def see(layer: Layer, input: torch.Tensor, batch: Any = batch) -> None:
                if layer in firsts:
                    visit(layer, layer.rows(input, batch))

            with contextlib.ExitStack() as stack:
                if self.blocks and index is not None:
                    stack.enter_context(self.blocks.up_to(index, number))
                stack.enter_context(PartlyRounded(self.watched, see))
                call(self.model, batch)

    def _round(self, index: int | None, share: list[Group]) -> Iterator[str | None]:
        moments = {group[0]: _native.Moments(group[0].weights.shape[1]) for group in share}

        def add(layer: Layer, rows: torch.Tensor) -> None:
            try:
                moments[layer].add(_cpu.current(), _tensors.lend_floats(rows))
            except ValueError as error:
                raise ValueError(f"cannot calibrate {layer.name} on its input: {error}") from None

        self._read(index, share, add)
        for group in share:
            yield _encode_readers(group, moments.pop(group[0]))

    def _refit(self, index: int | None, share: list[Group]) -> Iterator[str | None]:
        inputs: Rows = defaultdict(list)
        self._read(
            index, share, lambda layer, rows: inputs[layer].append(rows.to("cpu", copy=True))
        )
        originals, gradients = self._read_original(index, share)
        for group in share:
            quantized, original = inputs.pop(group[0], []), originals.pop(group[0], [])
            # An expert gets other tokens once the layers before its router are quantized.
            is_aligned = list(map(len, quantized)) == list(map(len, original))
            joined = _join(quantized), _join(original if is_aligned else [])
            del quantized, original
            remarks = [_refit(layer, *joined, _join(gradients.pop(layer, []))) for layer in group]
            yield next(filter(None, remarks), None)

    def _read_original(self, index: int | None, share: list[Group]) -> tuple[Rows, Rows]:
        """The inputs of each group's first layer, and every layer's gradients."""
        inputs: Rows = defaultdict(list)
        gradients: Rows = defaultdict(list)
        if self.original is None:
            return inputs, gradients
        layers = [layer for group in share for layer in group]
        firsts = {group[0] for group in share}
        for number, batch in enumerate(self.batches):
            for layer, input, gradient in self.original.uses(layers, index, number):
                if layer in firsts:
                    inputs[layer].append(layer.rows(input, batch).cpu())
                if gradient is not None:
                    gradients[layer].append(layer.rows(gradient, batch).cpu())
        return inputs, gradients


def _layers_of(target: Target, group_max: float, activations: bool) -> list[Layer]:
    place, encoding = target.place, target.encoding
    weights = place.parameter.detach()
    _tensors.check_floats(place.path, weights)
    weights = weights.mT if place.is_transposed else weights
    is_w4a4 = activations and encoding.format == "nvfp4" and not target.is_table
    if weights.ndim == 2:
        return [Layer(place.path, weights, encoding, group_max, is_w4a4)]
    return [
        Layer(f"{place.path}[{index}]", expert, encoding, group_max, is_w4a4)
        for index, expert in enumerate(weights)
    ]


def _by_input(
    model: torch.nn.Module, layers: list[Layer], batch: Any
) -> tuple[list[Group], Counter[Layer]]:
    """The groups, and the number of tokens that each layer gets from the batch."""
    calls: dict[Layer, list[int]] = {layer: [] for layer in layers}
    recent: list[tuple[torch.Tensor, int, int]] = []
    tokens: Counter[Layer] = Counter()

    def visit(layer: Layer, input: torch.Tensor) -> None:
        version = _private.version(input)
        if not recent or recent[0][0] is not input or recent[0][1] != version:
            recent[:] = [(input, version, recent[0][2] + 1 if recent else 0)]
        calls[layer].append(recent[0][2])
        tokens[layer] += input.shape[:-1].numel()

    with PartlyRounded(layers, visit):
        call(model, batch)
    groups: dict[object, Group] = defaultdict(list)
    for layer, inputs in calls.items():
        groups[tuple(inputs) or layer].append(layer)
    return list(groups.values()), tokens


def _encode_readers(group: Group, moments: _native.Moments) -> str | None:
    """Returns what the user should know."""
    remark = None
    for encoding in dict.fromkeys(layer.encoding for layer in group):
        feedback = encoding.feedback(moments)
        remark = remark or feedback.shortfall()
        for layer in group:
            if layer.encoding is encoding:
                _encode(layer, feedback)
    return remark


def _encode(layer: Layer, feedback: _native.Feedback | None) -> None:
    try:
        encoded = layer.encoding.encode(layer.weights, layer.group_max, feedback)
    except ValueError as error:
        raise ValueError(f"cannot quantize {layer.name}: {error}") from None
    layer.packed, layer.outliers = encoded


def _refit(
    layer: Layer, inputs: torch.Tensor, original: torch.Tensor, gradients: torch.Tensor
) -> str | None:
    """Returns what the user should know."""
    observed = (inputs, original, gradients)
    try:
        found = layer.encoding.calibrate(layer.weights, layer.group_max, observed, layer.is_w4a4)
    except ValueError as error:
        raise ValueError(f"cannot calibrate {layer.name}: {error}") from None
    layer.packed, layer.outliers, layer.input_scale, remark = found
    return remark


def _join(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(parts).float() if parts else _tensors.empty(0)


def _stack(
    target: Target, layers: list[Layer], compute: str, input_scale: float | None
) -> PackedWeight:
    matrices = [
        Matrix.pack(layer.encoding, layer.packed, compute, input_scale, layer.weights.device)
        for layer in layers
        if layer.packed is not None
    ]
    dense = target.place.parameter
    is_stack = dense.ndim == 3
    weight = PackedWeight.of(
        matrices, is_stack, dense.dtype, is_stack and target.place.is_transposed
    )
    weight.outliers = sum(layer.outliers for layer in layers)
    return weight
