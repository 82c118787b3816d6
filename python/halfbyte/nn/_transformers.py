"""`HalfbyteConfig`, and the quantizer through which transformers loads halfbyte's layout."""

import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    ConversionOps,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from halfbyte._encoding import DTYPES, Encoding, Parts
from halfbyte.nn._experts import EXPERT_NUMBER, EXPERT_PARTS, LooseExperts
from halfbyte.nn._matrix import check_compute
from halfbyte.nn._model import dequantize_model, encode, install, mend_footprint
from halfbyte.nn._plan import Place, misfit, places, plan
from halfbyte.nn._stack import STACKED, Stack, input_scale_key, key_of

OPTIONS = ["block_size", "clip", "scale_shift", "range", "scale"]


@register_quantization_config("halfbyte")
class HalfbyteConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Quantizes a model while `from_pretrained` loads it, with the options of `quantize_model`."""

    def __init__(
        self,
        format: str = "nvfp4",
        *,
        skip: Iterable[str] = (),
        compute: str = "int8",
        quant_method: str = "halfbyte",
        format_version: int = 1,
        **options: Any,
    ) -> None:
        if (quant_method, format_version) != ("halfbyte", 1):
            raise ValueError(f"format_version {format_version} needs a newer halfbyte; upgrade")
        encoding = Encoding(format, **options)
        chosen = {key: value for key, value in encoding.options.items() if value}
        self.__dict__.update(chosen | encoding.config)
        self.skip, self.compute = (
            [skip] if isinstance(skip, str) else list(skip),
            check_compute(compute),
        )

    def encoding(self) -> Encoding:
        options = {key: getattr(self, key) for key in OPTIONS if hasattr(self, key)}
        return Encoding(self.format, **options)


@register_quantizer("halfbyte")
class Quantizer(HfQuantizer):  # type: ignore[misc]
    """The modules keep their classes while transformers fills them, and are packed afterwards."""

    is_trainable = True

    def __init__(self, quantization_config: HalfbyteConfig, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.encoding, self.compute = quantization_config.encoding(), quantization_config.compute
        self.targets: dict[str, Place] = {}
        self.stacks: dict[str, Stack] = {}
        self.dtypes: dict[str, dict[str, torch.dtype]] = {}
        self.experts = LooseExperts(self.encoding, {})

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        devices = device_map.values() if isinstance(device_map, dict) else []
        places = set(map(str, devices))
        if "disk" in places or "cpu" in places and len(places) > 1:
            raise ValueError(
                "packed weights cannot be offloaded; keep `device_map` to the CPU or to GPUs"
            )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return not self.pre_quantized and param_name in self.targets

    def get_quantize_ops(self) -> "Quantize":
        return Quantize(self)

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **_: Any
    ) -> None:
        if self.pre_quantized:
            self._expect_parts(model, checkpoint_files or [])
            return
        groups, skipped = plan(model, self.encoding, self.quantization_config.skip)
        ties = getattr(model, "all_tied_weights_keys", {})
        tied = {*ties, *ties.values()}
        self.targets = {one.path: one for group in groups for one in group if one.path not in tied}
        surprises = {path: why for path, why in skipped.items() if "width" in why or "own" in why}
        surprises |= {
            one.path: "it is tied" for group in groups for one in group if one.path in tied
        }
        if surprises:
            path, why = next(iter(surprises.items()))
            warnings.warn(
                f"not quantizing {len(surprises)} weights, such as {path}: {why}", stacklevel=1
            )

    def _expect_parts(self, model: Any, files: Sequence[str]) -> None:
        """Swaps each parameter that the checkpoint has quantized for empty ones like its parts."""
        headers, homes = {}, {}
        for file in files:
            with safe_open(file, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118 (the file is no mapping)
                    header, homes[key] = tensors.get_slice(key), file
                    headers[key] = header.get_dtype(), header.get_shape()
        self.experts = LooseExperts(self.encoding, homes)
        mapping = get_model_conversion_mapping(model)
        renamings = [one for one in mapping if isinstance(one, WeightRenaming)]
        converters = [one for one in mapping if isinstance(one, WeightConverter)]
        candidates = {place.path: place for place in places(model)}
        for stem in (key.removesuffix("_packed") for key in headers if key.endswith("_packed")):
            dense = stem.replace(f".{STACKED}", ".")
            relevant = converters if EXPERT_NUMBER.search(dense) else []
            path, pattern = rename_source_key(
                dense, renamings, relevant, model.base_model_prefix, candidates
            )
            if path not in candidates and ".experts." not in path:
                # transformers reports it as it does any tensor that this class does not use.
                continue
            converter = next((one for one in relevant if pattern in one.source_patterns), None)
            fits = path in candidates and not misfit(candidates[path])
            if not fits or converter and not self.experts.add(path, stem, converter, pattern):
                raise ValueError(
                    f"{type(model).__name__} has no layer for the quantized tensor {stem}; load "
                    "the original model with HalfbyteConfig instead"
                )
            self.targets[path] = candidates[path]
            if converter is None:
                self._declare_parts(candidates[path], stem, headers)
            _retire(candidates[path])
        if self.experts.stems:
            known = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*known, EXPERT_PARTS}

    def _declare_parts(self, place: Place, stem: str, headers: dict[str, Any]) -> None:
        ndim, self.dtypes[place.path] = place.parameter.ndim, {}

        def declare(name: str, key: str) -> torch.dtype:
            dtype, shape = headers.get(key, (None, None))
            if dtype not in DTYPES:
                raise ValueError(f"{key} is missing or damaged; export the model again")
            empty = torch.empty(shape, dtype=DTYPES[dtype], device="meta")
            place.module.register_parameter(name, torch.nn.Parameter(empty, False))
            return empty.dtype

        scale = input_scale_key(place.name, ndim)
        if (key := f"{stem.rpartition('.')[0]}.{scale}") in headers:
            declare(scale, key)
        for suffix in self.encoding.suffixes():
            name = key_of(place.name, ndim, suffix)
            self.dtypes[place.path][suffix] = declare(name, f"{stem}_{suffix}")

    def _take_parts(self, place: Place) -> tuple[Parts, Any]:
        """The loaded parts, and any input scale."""
        ndim, parts = place.parameter.ndim, {}
        if place.path in self.experts.stems:
            return self.experts.read(place.path, place.parameter.shape)
        for suffix, dtype in self.dtypes[place.path].items():
            part = place.module._parameters.pop(key_of(place.name, ndim, suffix))
            if part is None or not getattr(part, "_is_hf_initialized", False):
                raise ValueError(f"transformers did not load its `{suffix}` tensor")
            # transformers widens the tensors of layers that it keeps in f32.
            parts[suffix] = part.detach().to(dtype)
        return parts, place.module._parameters.pop(input_scale_key(place.name, ndim), None)

    def _join(self, model: Any, place: Place) -> Stack:
        dense, kept = place.parameter, model._get_dtype_plan(place.parameter.dtype)
        is_conv1d = place.is_transposed and dense.ndim == 2
        shape = dense.mT.shape if is_conv1d else dense.shape
        planned = (kept[key] for key in kept if re.search(key.replace("*", ".*"), place.path))
        stack = Stack([], shape, next(planned, dense.dtype), place.is_transposed and not is_conv1d)
        try:
            parts, input_scale = self._take_parts(place)
            # Experts that were read here go where their router is.
            beside = model.get_submodule(place.path.rsplit(".", 2)[0]).parameters()
            home = (
                next(beside, parts["packed"])
                if place.path in self.experts.stems
                else parts["packed"]
            )
            stack.load(self.encoding, parts, self.compute, input_scale, home.device)
        except ValueError as error:
            raise ValueError(f"cannot load {place.path}: {error}; export the model again") from None
        return stack

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for path, place in self.targets.items():
            if self.pre_quantized:
                install(place, self._join(model, place))
            elif path in self.stacks:
                install(place, self.stacks[path])
        self.targets, self.stacks, self.dtypes = {}, {}, {}
        self.experts = LooseExperts(self.encoding, {})
        mend_footprint(model)
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | str) -> Any:
        dequantize_model(model)
        return model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)


class Quantize(ConversionOps):  # type: ignore[misc]
    """Packs each weight as it is read, so that only one is ever held in full."""

    def __init__(self, quantizer: Quantizer) -> None:
        self.quantizer = quantizer

    def convert(
        self, tensors: dict[str, Any], missing_keys: set[str] | None = None, **_: Any
    ) -> dict[str, Any]:
        own, others = self.quantizer, {}
        for path, value in tensors.items():
            weights, place = value[0] if isinstance(value, list) else value, own.targets.get(path)
            if place is None:
                others[path] = value
                continue
            if weights.shape != place.parameter.shape:
                raise ValueError(f"{path} has shape {list(weights.shape)}, against the config")
            own.stacks[path] = encode(place, weights, own.encoding, own.compute)
            _retire(place)
            if missing_keys is not None:
                missing_keys.discard(path)
        return others


def _retire(place: Place) -> None:
    """Leaves only an empty tensor of the parameter, which transformers neither loads nor fills."""
    empty: Any = torch.empty_like(place.parameter, device="meta", requires_grad=False)
    empty._is_hf_initialized = True
    place.module._parameters.pop(place.name, None)
    place.module.__dict__[place.name] = empty
