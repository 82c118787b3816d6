"""Has `save_pretrained` write the halfbyte layout, with whatever layers a model has by then."""

import functools
from typing import Any

import torch

from halfbyte._encoding import Encoding
from halfbyte.nn._places import is_transformers_model, output_head
from halfbyte.nn._stack import TAG, Stack, key_of, stacks_of

# The layout's versions: for Linear layers of one format, and for any mix of layers and tables.
UNIFORM_VERSION, MIXED_VERSION = 1, 2


def prepare_saving(owner: Any) -> None:
    """For a model whose config has a `HalfbyteConfig`, and the base model that shares it."""
    for model in owner.modules():
        if is_transformers_model(model) and model.config is owner.config:
            model.save_pretrained = functools.partial(_save_pretrained, model)
            model.get_expanded_tied_weights_keys = functools.partial(_dense_ties, model)
            model.register_state_dict_pre_hook(_mark_formats)
            model.register_state_dict_post_hook(_share_tied_parts)
    _mark_formats(owner)


def restore_saving(model: Any) -> None:
    """Undoes `prepare_saving`, but for hooks that do nothing without packed weights."""
    for name in ["save_pretrained", "get_expanded_tied_weights_keys"]:
        model.__dict__.pop(name, None)


def _save_pretrained(model: Any, *arguments: Any, **options: Any) -> Any:
    # transformers writes the config before it asks for the state dict.
    _mark_formats(model)
    return type(model).save_pretrained(model, *arguments, **options)


def _mark_formats(model: Any, *_: Any) -> None:
    """Tags the layers that depart from the config's format, and gives the config its version."""
    config = getattr(model.config, "quantization_config", None)
    if getattr(config, "quant_method", None) != "halfbyte":
        return
    main: Encoding = model.config.quantization_config.encoding()
    head = output_head(model)
    is_mixed = False
    for module in model.modules():
        is_table = module is head or isinstance(module, torch.nn.Embedding)
        for stack in stacks_of(module).values():
            stack.is_tagged = stack.encoding.config != main.config
            is_mixed |= stack.is_tagged or is_table
    model.config.quantization_config.format_version = MIXED_VERSION if is_mixed else UNIFORM_VERSION


def _share_tied_parts(model: Any, state: dict[str, Any], prefix: str, _: Any) -> None:
    """transformers stores a tied weight once if its places give the very same tensors."""
    for target, source in getattr(model, "all_tied_weights_keys", {}).items():
        stack = _stack_at(model, source)
        if stack is None or stack is not _stack_at(model, target):
            continue
        for copy, original in zip(_keys(target, stack), _keys(source, stack), strict=True):
            if prefix + copy in state and prefix + original in state:
                state[prefix + copy] = state[prefix + original]


def _dense_ties(model: Any, *arguments: Any, **options: Any) -> dict[str, str]:
    """Keeps `tie_weights` from packed weights, which are no parameters and stay tied anyway."""
    ties = type(model).get_expanded_tied_weights_keys(model, *arguments, **options)
    return {
        target: source
        for target, source in ties.items()
        if _stack_at(model, target) is None and _stack_at(model, source) is None
    }


def _stack_at(model: torch.nn.Module, path: str) -> Stack | None:
    module, _, name = path.rpartition(".")
    try:
        return stacks_of(model.get_submodule(module)).get(name)
    except AttributeError:
        return None


def _keys(path: str, stack: Stack) -> list[str]:
    """The keys that the stack at `path` may have in a state dict."""
    module, dot, name = path.rpartition(".")
    ndim = len(stack.shape)
    leaves = [key_of(name, ndim, suffix) for suffix in [*stack.encoding.suffixes(), TAG]]
    return [module + dot + leaf for leaf in leaves]
