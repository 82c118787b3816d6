"""The two ways in which `from_pretrained` gets packed weights: it reads them, or it makes them.

In both, the modules keep their classes while transformers fills them, and are packed afterwards.
"""

import re
import warnings
from collections import defaultdict
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)

from halfbyte import _private
from halfbyte._encoding import DTYPES, Encoding, Parts
from halfbyte.nn._checkpoint import Checkpoint
from halfbyte.nn._conversion import check_grid, encode, install
from halfbyte.nn._experts import EXPERT_NUMBER, EXPERT_PARTS, LooseExperts
from halfbyte.nn._places import Place, misfit, places
from halfbyte.nn._plan import Recipe, Target, plan
from halfbyte.nn._state_dict import STACKED, TAG, input_scale_key, join, key_of, split
from halfbyte.nn._weight import PackedWeight, largest_magnitude


class PackedLoader:
    """Swaps each parameter that the checkpoint has quantized for empty ones like its parts."""

    def __init__(self, model: Any, checkpoint: Checkpoint, compute: str) -> None:
        self.model, self.checkpoint, self.compute = model, checkpoint, compute
        self.places = {place.path: place for place in places(model)}
        self.experts = LooseExperts(checkpoint)
        # By path: the stem of a weight that is stored whole, or None if its experts are apart.
        self.stems: dict[str, str | None] = {}
        # Tied weights that are not stored, and the paths of the packed ones that they share.
        self.aliases: dict[str, str] = {}
        mapping = get_model_conversion_mapping(model)
        self.renamings = [step for step in mapping if isinstance(step, WeightRenaming)]
        self.converters = [step for step in mapping if isinstance(step, WeightConverter)]
        for stem in checkpoint.stems():
            self._expect(stem)
        self._take_over_ties()
        if self.experts.stems:
            _private.ignore_unexpected_keys(model, EXPERT_PARTS)
        # Experts that are read here go where their router is, so their bytes are planned with it.
        self.extra_bytes: dict[int, int] = defaultdict(int)
        for path in self.experts.stems:
            self.extra_bytes[id(self._beside(path))] += self.experts.nbytes(path)

    def element_size(self, name: str, parameter: torch.Tensor) -> float:
        extra = self.extra_bytes.get(id(parameter), 0)
        return parameter.element_size() + extra / max(parameter.numel(), 1)

    def finish(self) -> None:
        stacks = {path: self._join(self.places[path]).as_parameter() for path in self.stems}
        for path in [*stacks, *self.aliases]:
            install(self.places[path], stacks[self.aliases.get(path, path)])
        self.model.all_tied_weights_keys.update(self.aliases)

    def _path_of(self, key: str) -> tuple[str, Any, str]:
        """The parameter that an unquantized tensor would fill, with any converter and pattern."""
        converters = self.converters if EXPERT_NUMBER.search(key) else []
        path, pattern = rename_source_key(
            key, self.renamings, converters, self.model.base_model_prefix, self.places
        )
        converter = next((step for step in converters if pattern in step.source_patterns), None)
        return path, converter, pattern

    def _expect(self, stem: str) -> None:
        path, converter, pattern = self._path_of(stem.replace(f".{STACKED}", "."))
        place = self.places.get(path)
        if place is None and not self._lies_in_experts(path):
            # transformers reports it as it does any tensor that this class does not use.
            return
        if (
            place is None
            or misfit(place)
            or (converter and not self.experts.add(path, stem, converter, pattern))
        ):
            raise ValueError(
                f"{type(self.model).__name__} has no layer for the quantized tensor {stem}; load "
                "the original model with HalfbyteConfig instead"
            )
        self.stems[path] = None if converter else stem
        if converter is None:
            self._declare_parts(place, stem)
        _retire(place)

    def _lies_in_experts(self, path: str) -> bool:
        """Whether the model has this path's mixture, as it has not for a draft layer."""
        layer, experts, _ = path.partition(".experts.")
        return bool(experts) and any(layer + experts in known for known in self.places)

    def _take_over_ties(self) -> None:
        """transformers can tie only parameters."""
        ties: dict[str, str] = self.model.all_tied_weights_keys
        tied = defaultdict(list)
        for target, source in ties.items():
            tied[source].append(target)
        for source, targets in tied.items():
            members = [source, *targets]
            packed = [path for path in members if path in self.stems]
            if not packed:
                continue
            stored = {*packed, *(self._path_of(key)[0] for key in self.checkpoint.headers)}
            has_dense_source = source in stored and source not in packed
            for path in packed if has_dense_source else members:
                ties.pop(path, None)
                if path not in stored:
                    self.aliases[path] = packed[0]
                    _retire(self.places[path])

    def _declare_parts(self, place: Place, stem: str) -> None:
        ndim, headers = place.parameter.ndim, self.checkpoint.headers
        try:
            suffixes = self.checkpoint.encoding(stem).suffixes()
        except ValueError as error:
            raise ValueError(f"{error}; upgrade halfbyte, or export the model again") from None
        keys = {key_of(place.name, ndim, suffix): f"{stem}_{suffix}" for suffix in suffixes}
        scale = input_scale_key(place.name, ndim)
        optional = {
            key_of(place.name, ndim, TAG): f"{stem}_{TAG}",
            scale: f"{stem.rpartition('.')[0]}.{scale}",
        }
        keys |= {name: key for name, key in optional.items() if key in headers}
        for name, key in keys.items():
            dtype, shape = headers.get(key, ("", []))
            if dtype not in DTYPES:
                raise ValueError(f"{key} is missing or damaged; export the model again")
            empty = torch.empty(shape, dtype=DTYPES[dtype], device="meta")
            place.module.register_parameter(name, torch.nn.Parameter(empty, False))

    def _take_parts(self, place: Place, stem: str) -> tuple[Encoding, Parts, Any]:
        """The format, the loaded parts, and any input scale."""
        ndim = place.parameter.ndim
        loaded = _private.parameter_slots(place.module)
        encoding = self.checkpoint.encoding(stem)
        parts = {}
        for suffix in encoding.suffixes():
            part = loaded.pop(key_of(place.name, ndim, suffix))
            if part is None or not _private.is_initialized(part):
                raise ValueError(f"transformers did not load its `{suffix}` tensor")
            # transformers widens the tensors of layers that it keeps in f32.
            dtype, _ = self.checkpoint.headers[f"{stem}_{suffix}"]
            parts[suffix] = part.detach().to(DTYPES[dtype])
        loaded.pop(key_of(place.name, ndim, TAG), None)
        return encoding, parts, loaded.pop(input_scale_key(place.name, ndim), None)

    def _beside(self, path: str) -> torch.Tensor | None:
        """A parameter of the mixture that holds these experts."""
        return next(self.model.get_submodule(path.rsplit(".", 2)[0]).parameters(), None)

    def _join(self, place: Place) -> PackedWeight:
        dense = place.parameter
        is_conv1d = place.is_transposed and dense.ndim == 2
        kept = _private.dtype_plan(self.model, dense.dtype)
        planned = (kept[key] for key in kept if re.search(key.replace("*", ".*"), place.path))
        like = (dense.mT if is_conv1d else dense).to(next(planned, dense.dtype))
        is_transposed = place.is_transposed and not is_conv1d
        try:
            if stem := self.stems[place.path]:
                encoding, parts, scale = self._take_parts(place, stem)
                home = None
            else:
                encoding, parts, scale = self.experts.read(place.path, dense.shape)
                home = self._beside(place.path)
            device = (parts["packed"] if home is None else home).device
            return join(parts, encoding, like, is_transposed, self.compute, scale, device)
        except ValueError as error:
            raise ValueError(f"cannot load {place.path}: {error}; export the model again") from None


class DenseLoader(ConversionOps):  # type: ignore[misc]
    """Packs weights as they are read. Only those of one fused group are ever held in full."""

    def __init__(self, model: Any, recipe: Recipe, compute: str) -> None:
        self.model, self.compute = model, compute
        self.ties: dict[str, str] = dict(model.all_tied_weights_keys)
        planned = plan(model, recipe, self.ties)
        self.groups = {target: group for group in planned.groups for target in group}
        self.targets = {place.path: target for target in self.groups for place in target.places}
        # The largest magnitude of each target that has been read.
        self.peaks: dict[Target, float] = {}
        # Weights that wait for the rest of their group.
        self.waiting: dict[str, torch.Tensor] = {}
        self.stacks: dict[str, torch.nn.Parameter] = {}
        if planned.surprises:
            first = planned.surprises[0]
            warnings.warn(
                f"not quantizing {len(planned.surprises)} weights, such as {first}: "
                f"{planned.skipped[first]}",
                stacklevel=1,
            )

    def element_size(self, name: str, parameter: torch.Tensor) -> float:
        if name not in self.targets:
            return parameter.element_size()
        place = self.targets[name].place
        *_, rows, columns = (parameter.mT if place.is_transposed else parameter).shape
        return self.targets[name].encoding.nbytes((rows, columns), parameter.dtype) / (
            rows * columns
        )

    def convert(
        self, tensors: dict[str, Any], missing_keys: set[str] | None = None, **_: Any
    ) -> dict[str, Any]:
        """transformers calls this with what it has read, and loads what is returned."""
        for path in tensors.keys() & self.targets.keys():
            value = tensors[path]
            self._receive(path, value[0] if isinstance(value, list) else value)
            for place in self.targets[path].places:
                _retire(place)
                # transformers can tie only parameters.
                self.model.all_tied_weights_keys.pop(place.path, None)
                if missing_keys is not None:
                    missing_keys.discard(place.path)
        return {path: value for path, value in tensors.items() if path not in self.targets}

    def finish(self) -> None:
        while self.waiting:
            # The checkpoint lacks part of this group.
            self._encode(self.groups[self.targets[next(iter(self.waiting))]])
        for target in self.peaks:
            paths = [place.path for place in target.places if place.path in self.stacks]
            source = self.ties.get(paths[0], paths[0])
            shared = self.stacks[source if source in paths else paths[0]]
            for place in target.places:
                stack = self.stacks.get(place.path, shared)
                # As in transformers, a weight that is stored with values of its own is not tied.
                is_tied = stack is shared or _are_equal(stack, shared)
                install(place, shared if is_tied else stack)
                if is_tied and place.path in self.ties:
                    self.model.all_tied_weights_keys[place.path] = self.ties[place.path]

    def _receive(self, path: str, weights: torch.Tensor) -> None:
        target = self.targets[path]
        if weights.shape != target.place.parameter.shape:
            raise ValueError(f"{path} has shape {list(weights.shape)}, against the config")
        check_grid(target, weights)
        group = self.groups[target]
        self.peaks[target] = largest_magnitude([weights]) if len(group) > 1 else 0.0
        self.waiting[path] = weights
        if all(member in self.peaks for member in group):
            self._encode(group)

    def _encode(self, group: list[Target]) -> None:
        group_max = max(self.peaks.get(target, 0.0) for target in group)
        for path in [path for path in self.waiting if self.targets[path] in group]:
            weights = self.waiting.pop(path)
            packed = encode(self.targets[path], weights, self.compute, group_max)
            self.stacks[path] = packed.as_parameter()


def _are_equal(first: Any, second: Any) -> bool:
    pairs = zip(split(first).values(), split(second).values(), strict=True)
    return all(ours.view(torch.uint8).equal(theirs.view(torch.uint8)) for ours, theirs in pairs)


def _retire(place: Place) -> None:
    """Leaves only an empty tensor of the parameter, which transformers neither loads nor fills."""
    empty = torch.empty_like(place.parameter, device="meta", requires_grad=False)
    _private.mark_initialized(empty)
    # The empty slot keeps the parameters' order, by which peft nests its layers around experts.
    _private.parameter_slots(place.module)[place.name] = None
    place.module.__dict__[place.name] = empty
