"""Packed weights in a state dict, where they have the keys and bytes of the halfbyte layout."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from halfbyte import _private
from halfbyte._encoding import Encoding, Parts
from halfbyte.nn._matrix import Matrix
from halfbyte.nn._weight import PackedWeight, as_matrices, packed_weights

# transformers would take a key that starts with the parameter's name for dense experts.
STACKED = "stacked_"
# The suffix of the tensor that names a format other than the config's.
TAG = "format"


def key_of(name: str, ndim: int, suffix: str) -> str:
    return f"{STACKED if ndim == 3 else ''}{name}_{suffix}"


def input_scale_key(name: str, ndim: int) -> str:
    return key_of(name, ndim, "input_scale") if ndim == 3 else "input_scale"


def read_tag(key: str, tag: torch.Tensor) -> Encoding:
    """The format in a layer's tag, or in a stack's, which has a row for each expert."""
    rows = tag[None] if tag.ndim == 1 else tag
    if tag.dtype != torch.uint8 or rows.ndim != 2 or not tag.numel():
        raise ValueError(f"{key} is {tag.dtype} {list(tag.shape)}, but must hold bytes of JSON")
    if not rows.eq(rows[0]).all():
        raise ValueError(f"{key} gives the experts of one stack several formats")
    try:
        return Encoding.from_tag(rows[0])
    except ValueError as error:
        raise ValueError(f"{key} {error}") from None


def split(weight: PackedWeight) -> Parts:
    each = [matrix.quantized().parts() for matrix in weight.matrices]
    if weight.is_tagged:
        each = [parts | {TAG: weight.spec.encoding.tag()} for parts in each]
    if not weight.is_stack:
        return each[0]
    return {suffix: torch.stack([parts[suffix] for parts in each]) for suffix in each[0]}


def join(
    parts: Mapping[str, torch.Tensor],
    encoding: Encoding,
    like: torch.Tensor,
    is_transposed: bool,
    compute: str,
    input_scale: float | None,
    device: torch.device,
) -> PackedWeight:
    """The inverse of `split`, with the shape and type of `like`."""
    is_stack = like.ndim == 3
    count, rows, columns = as_matrices(torch.empty(like.shape, device="meta"), is_transposed).shape
    stacked = parts if is_stack else {key: part[None] for key, part in parts.items()}
    if any(part.shape[:1] != (count,) for part in stacked.values()):
        raise ValueError(f"it must hold {count} matrices")
    each = ({suffix: part[index] for suffix, part in stacked.items()} for index in range(count))
    matrices = [
        Matrix.pack(encoding, encoding.join((rows, columns), member), compute, input_scale, device)
        for member in each
    ]
    return PackedWeight.of(matrices, is_stack, like.dtype, is_transposed)


def attach(module: torch.nn.Module, name: str, weight: torch.nn.Parameter) -> None:
    """Makes a packed weight the module's parameter."""
    if not vars(module).get("_stores_parts"):
        vars(module)["_stores_parts"] = True
        module.register_state_dict_post_hook(_save)  # type: ignore[no-untyped-call]
        module.register_load_state_dict_pre_hook(_load)  # type: ignore[no-untyped-call]
    vars(module).pop(name, None)
    _private.parameter_slots(module)[name] = weight


def _save(
    module: torch.nn.Module, state: dict[str, Any], prefix: str, notes: dict[str, Any]
) -> None:
    for name, weight in packed_weights(module).items():
        # With `keep_vars`, tracers ask for the parameters themselves.
        if state.get(prefix + name) is weight:
            continue
        state.pop(prefix + name, None)
        notes[f"halfbyte_{name}"] = copy.copy(weight.spec.encoding.config)
        for suffix, part in split(weight).items():
            state[prefix + key_of(name, weight.ndim, suffix)] = part
        if weight.spec.input_scale is not None:
            key = prefix + input_scale_key(name, weight.ndim)
            state[key] = torch.tensor(weight.spec.input_scale, dtype=torch.float32)


def _load(
    module: torch.nn.Module,
    state: dict[str, Any],
    prefix: str,
    notes: dict[str, Any],
    _strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    for name, weight in packed_weights(module).items():
        given = state.get(prefix + name)
        # torch then copies the weight to itself, which does nothing.
        state[prefix + name] = weight
        if isinstance(given, PackedWeight) and given.shape == weight.shape:
            weight.become(given.converted(weight.dtype, weight.device))
            continue
        if given is not None:
            unexpected.append(prefix + name)
        try:
            missing.extend(_load_parts(weight, name, state, prefix, notes))
        except ValueError as error:
            errors.append(f"cannot load {prefix}{name}: {error}")


def _load_parts(
    weight: PackedWeight, name: str, state: dict[str, Any], prefix: str, notes: dict[str, Any]
) -> list[str]:
    """Takes the weight's tensors out of `state`. Returns their keys if it has none."""
    spec, encoding = weight.spec, weight.spec.encoding
    keys = {suffix: prefix + key_of(name, weight.ndim, suffix) for suffix in encoding.suffixes()}
    parts = {suffix: state.pop(key) for suffix, key in keys.items() if key in state}
    tag_key = prefix + key_of(name, weight.ndim, TAG)
    tag = state.pop(tag_key, None)
    if not parts:
        return list(keys.values())
    if len(parts) < len(keys):
        raise ValueError(f"it has only some of {', '.join(keys.values())}")
    tagged = encoding if tag is None else read_tag(tag_key, tag)
    if (stored := notes.get(f"halfbyte_{name}", tagged.config)) != encoding.config:
        raise ValueError(f"it was saved as {stored}; quantize the model the same way first")
    scale = state.pop(prefix + input_scale_key(name, weight.ndim), None)
    orientation = weight.is_transposed
    weight.become(join(parts, encoding, weight, orientation, spec.compute, scale, weight.device))
    return []
