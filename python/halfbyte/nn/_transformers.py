"""`HalfbyteConfig`, and the quantizer through which transformers loads halfbyte's layout."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from halfbyte import _private
from halfbyte._encoding import Encoding
from halfbyte.nn._conversion import Origin, adopt, dequantize_model
from halfbyte.nn._other_layouts import METHODS, Converted
from halfbyte.nn._plan import Recipe
from halfbyte.nn._saving import MIXED_VERSION, UNIFORM_VERSION, mark_formats
from halfbyte.nn._spec import check_compute

if TYPE_CHECKING:
    from halfbyte.nn._loading import DenseLoader, PackedLoader

OPTIONS = ["block_size", "clip", "scale_shift", "range", "scale"]
# What replaces each argument of `BitsAndBytesConfig`.
REPLACEMENTS = {
    "load_in_4bit": 'name a format, as in HalfbyteConfig("nf4")',
    "load_in_8bit": 'use HalfbyteConfig("int8")',
    "bnb_4bit_quant_type": 'name a format: "nf4", or "nvfp4" in place of "fp4"',
    "bnb_4bit_compute_dtype": "give from_pretrained a dtype, in which layers then answer",
    "bnb_4bit_use_double_quant": 'leave it out, or use "nvfp4", whose scales have 8 bits',
    "bnb_4bit_quant_storage": "leave it out, as packed weights are not sharded",
    "llm_int8_skip_modules": "use skip",
    "llm_int8_threshold": "leave it out",
    "llm_int8_has_fp16_weight": "leave it out",
    "llm_int8_enable_fp32_cpu_offload": "leave it out, as packed weights are not offloaded",
}


@register_quantization_config("halfbyte")
class HalfbyteConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """Quantizes a model while `from_pretrained` loads it, with the options of `quantize_model`."""

    overrides: Mapping[str, str] | None = None

    def __init__(
        self,
        format: str = "nvfp4",
        *,
        skip: Iterable[str] = (),
        overrides: Mapping[str, str] | None = None,
        compute: str = "int8",
        quant_method: str = "halfbyte",
        format_version: int = UNIFORM_VERSION,
        **options: Any,
    ) -> None:
        if quant_method != "halfbyte" or format_version not in (UNIFORM_VERSION, MIXED_VERSION):
            raise ValueError(f"format_version {format_version} needs a newer halfbyte; upgrade")
        for key in (key for key in options if key in REPLACEMENTS):
            raise TypeError(f"{key} is an argument of BitsAndBytesConfig; {REPLACEMENTS[key]}")
        recipe = Recipe(format, skip, overrides, options)
        self.__dict__.update({key: value for key, value in recipe.options.items() if value})
        if recipe.overrides:
            # The main format's defaults are left out, as they would apply to the others too.
            self.quant_method, self.format, self.overrides = quant_method, format, recipe.overrides
        else:
            self.__dict__.update(recipe.main.config)
        self.format_version = format_version
        self.skip = recipe.skip
        self.compute = check_compute(compute)

    def encoding(self) -> Encoding:
        return self._recipe().main

    def _recipe(self) -> Recipe:
        options = {key: getattr(self, key) for key in OPTIONS if hasattr(self, key)}
        return Recipe(self.format, self.skip, self.overrides, options)


@register_quantizer("halfbyte")
class Quantizer(HfQuantizer):  # type: ignore[misc]
    quantization_config: HalfbyteConfig
    is_trainable = True
    loader: "DenseLoader | PackedLoader | None" = None
    converted: Converted | None = None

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
        return param_name in getattr(self.loader, "targets", ())

    def get_quantize_ops(self) -> Any:
        return self.loader

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        """The bytes of a value, by which `device_map="auto"` plans."""
        return self.loader.element_size(param_name, param) if self.loader else param.element_size()

    def get_state_dict_and_metadata(self, model: Any, *_: Any, **__: Any) -> tuple[None, Any]:
        # `save_pretrained` calls this first, and writes the config before it asks for the state.
        mark_formats(model)
        return None, {}

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: list[str] | None = None, **_: Any
    ) -> None:
        # These import transformers' models, which may be what is importing this module.
        from halfbyte.nn._checkpoint import Checkpoint
        from halfbyte.nn._loading import DenseLoader, PackedLoader

        files = checkpoint_files or []
        self.converted = Converted.if_foreign(files)
        if self.converted:
            self._take_config(self.converted.quantization_config)
            files[:] = self.converted.files
        config = self.quantization_config
        if self.pre_quantized:
            self.loader = PackedLoader(model, Checkpoint(files, config.encoding()), config.compute)
        else:
            self.loader = DenseLoader(model, config._recipe(), config.compute)

    def _take_config(self, stored: dict[str, Any]) -> None:
        given = self.quantization_config
        found = HalfbyteConfig(**stored)
        if given.format != found.format or given.skip or given.overrides:
            raise ValueError(
                f"the checkpoint is {found.format} already; pass HalfbyteConfig({found.format!r}) "
                "alone to keep it packed, or start from the original model"
            )
        found.compute = given.compute
        self.quantization_config, self.pre_quantized = found, True

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self.loader is not None:
            self.loader.finish()
        if self.converted:
            self.converted.remove()
        self.loader = self.converted = None
        # Each layer now knows its format, so the model's config needs only the main one.
        given = self.quantization_config
        main = given.encoding()
        config = HalfbyteConfig(main.format, skip=given.skip, compute=given.compute, **main.options)
        name = "" if self.pre_quantized else model.name_or_path
        if os.path.isdir(name):
            name = os.path.abspath(name)
        adopt(model, Quantizer(config), Origin(name, _private.hub_commit(model.config)))
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | str) -> Any:
        dequantize_model(model)
        return model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)


def _keeps_packed(stored: Any, given: Any) -> bool:
    method = stored.get("quant_method") if isinstance(stored, dict) else None
    return isinstance(given, HalfbyteConfig) and method in METHODS


_private.prefer_given_config(_keeps_packed)
