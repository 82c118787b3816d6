"""`HalfbyteConfig`, and the quantizer through which transformers loads halfbyte's layout."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from halfbyte._encoding import Encoding
from halfbyte.nn._checkpoint import Checkpoint
from halfbyte.nn._loading import DenseLoader, PackedLoader
from halfbyte.nn._matrix import check_compute
from halfbyte.nn._model import adopt, dequantize_model
from halfbyte.nn._plan import Recipe
from halfbyte.nn._saving import MIXED_VERSION, UNIFORM_VERSION

OPTIONS = ["block_size", "clip", "scale_shift", "range", "scale"]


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
    is_trainable = True
    loader: DenseLoader | PackedLoader | None = None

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
        return isinstance(self.loader, DenseLoader) and param_name in self.loader.targets

    def get_quantize_ops(self) -> Any:
        return self.loader

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **_: Any
    ) -> None:
        config = self.quantization_config
        if self.pre_quantized:
            checkpoint = Checkpoint(checkpoint_files or [], config.encoding())
            self.loader = PackedLoader(model, checkpoint, config.compute)
        else:
            self.loader = DenseLoader(model, config._recipe(), config.compute)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self.loader is not None:
            self.loader.finish()
        self.loader = None
        # Each layer now knows its format, so the model's config needs only the main one.
        given = self.quantization_config
        main = given.encoding()
        config = HalfbyteConfig(main.format, skip=given.skip, compute=given.compute, **main.options)
        adopt(model, config)
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | str) -> Any:
        dequantize_model(model)
        return model.to(getattr(torch, dtype) if isinstance(dtype, str) else dtype)
