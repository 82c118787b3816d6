"""Has `save_pretrained` write the halfbyte layout, with whatever layers a model has by then."""

from typing import Any

import torch

from halfbyte._encoding import Encoding
from halfbyte.nn._places import output_head
from halfbyte.nn._state_dict import TAG, key_of
from halfbyte.nn._weight import PackedWeight, packed_weights

# The layout's versions: for Linear layers of one format, and for any mix of layers and tables.
UNIFORM_VERSION, MIXED_VERSION = 1, 2


def prepare_saving(model: Any) -> None:
    """For a model whose config has a `HalfbyteConfig`. Without packed weights it does nothing."""
    model.register_state_dict_pre_hook(mark_formats)
    model.register_state_dict_post_hook(_share_tied_parts)


def mark_formats(model: Any, *_: Any) -> None:
    """Tags the layers that depart from the config's format, and gives the config its version."""
    config = getattr(model.config, "quantization_config", None)
    if getattr(config, "quant_method", None) != "halfbyte":
        return
    main: Encoding = model.config.quantization_config.encoding()
    head = output_head(model)
    is_mixed = False
    for module in model.modules():
        is_table = module is head or isinstance(module, torch.nn.Embedding)
        for weight in packed_weights(module).values():
            weight.is_tagged = weight.spec.encoding.config != main.config
            is_mixed |= weight.is_tagged or is_table
    model.config.quantization_config.format_version = MIXED_VERSION if is_mixed else UNIFORM_VERSION


def _share_tied_parts(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """transformers stores a tied weight once if its places give the very same tensors."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        weight = parameters.get(source)
        is_tied = weight is parameters.get(target)
        if not is_tied or not isinstance(weight, PackedWeight):
            continue
        for copy, original in zip(_keys(target, weight), _keys(source, weight), strict=True):
            if prefix + copy in state and prefix + original in state:
                state[prefix + copy] = state[prefix + original]


def _keys(path: str, weight: PackedWeight) -> list[str]:
    """The keys that the weight at `path` may have in a state dict."""
    module, dot, name = path.rpartition(".")
    suffixes = [*weight.spec.encoding.suffixes(), TAG]
    return [module + dot + key_of(name, weight.ndim, suffix) for suffix in suffixes]
