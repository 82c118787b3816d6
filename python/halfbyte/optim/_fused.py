"""Finds fused query, key and value projections, and the sizes of their parts."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from halfbyte._arguments import flag, whole
from halfbyte.optim._parameters import UNNAMED, Member

SplitQkv = bool | Mapping[str, Sequence[int]]

_FUSED = re.compile(
    r"qkv|query_key_value|in_proj_weight|(?<!crossattention\.)c_attn", re.IGNORECASE
)
# The names that are known to mean plain attention's three projections.
_PLAIN = re.compile(r"(^|\.)((to_|W)?qkv(_proj|_linear)?\.weight|c_attn\.weight|in_proj_weight)$")
# These keep each head's q, k and v together, so no three runs of outputs are the parts.
_INTERLEAVED_LAYERS = re.compile(r"query_key_value|(^|\.)wqkv\.")
_INTERLEAVED_MODELS = ("codegen", "esm_fold", "phi3small")


def checked(setting: Any) -> bool | dict[str, list[int]]:
    """The `split_qkv` setting in plain types."""
    if not isinstance(setting, Mapping):
        return flag("split_qkv", setting)
    for pattern, sizes in setting.items():
        if not isinstance(pattern, str) or not isinstance(sizes, Sequence) or len(sizes) < 2:
            raise ValueError("split_qkv must be True or map name patterns to two or more sizes")
    return {
        key: [whole(f"a size in split_qkv[{key!r}]", n) for n in setting[key]] for key in setting
    }


def parts(setting: SplitQkv, member: Member, model: nn.Module | None) -> list[int] | None:
    """The outputs of each part of a matrix, if it is to be split."""
    if isinstance(setting, Mapping):
        matches = (
            list(setting[pattern]) for pattern in setting if fnmatchcase(member.name, pattern)
        )
        return next(matches, None)
    if not setting or isinstance(member.sides, int):
        return None
    outputs, inputs = member.sides[:0:-1] if member.kind == "transposed" else member.sides[1:]
    if member.name.startswith(UNNAMED):
        return [inputs] * 3 if outputs == 3 * inputs else None
    if not _FUSED.search(member.name) or "lora_" in member.name:
        return None
    config = _nearest_config(model, member.name)
    kind = getattr(config, "model_type", None)
    is_bigcode = kind == "gpt_bigcode" and not config.multi_query
    if _INTERLEAVED_LAYERS.search(member.name) or kind in _INTERLEAVED_MODELS or is_bigcode:
        raise ValueError(f"split_qkv cannot split {member.name}, whose heads are interleaved")
    heads, kv_heads = (
        getattr(config, f"num_{key}_heads", None) for key in ["attention", "key_value"]
    )
    if _PLAIN.search(member.name):
        size = getattr(config, "head_dim", None) or inputs // (heads or 1)
        if heads and kv_heads and outputs == (heads + 2 * kv_heads) * size:
            return [size * count for count in (heads, kv_heads, kv_heads)]
        if outputs == 3 * inputs:
            return [inputs] * 3
    raise ValueError(
        f"the parts of {member.name} are unknown; give their sizes, "
        f"as in split_qkv={{{member.name!r}: (q, k, v)}}"
    )


def _nearest_config(model: nn.Module | None, name: str) -> Any:
    """The config of the innermost module that has one and holds the parameter `name`."""
    config = getattr(model, "config", None)
    for part in name.split(".")[:-1]:
        model = getattr(model, part, None)
        config = getattr(model, "config", config)
    return config
