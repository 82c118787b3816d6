"""What replaces a parameter: one or more packed matrices, and their place in a state dict."""

import copy
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from halfbyte import _tensors
from halfbyte._encoding import Encoding, Parts
from halfbyte.nn._matrix import Matrix

# transformers would take a key that starts with the parameter's name for dense experts.
STACKED = "stacked_"
# The suffix of the tensor that names a format other than the config's.
TAG = "format"


class Stack:
    """`shape` is the parameter's. If `transposed`, its matrices have a row per input."""

    # Whether a state dict names its format, which departs from that of its model's config.
    is_tagged = False

    def __init__(
        self, matrices: Iterable[Matrix], shape: torch.Size, dtype: torch.dtype, transposed: bool
    ) -> None:
        self.matrices, self.shape, self.dtype = list(matrices), shape, dtype
        self.transposed, self.outliers = transposed, 0

    @classmethod
    def encode(
        cls,
        weights: torch.Tensor,
        encoding: Encoding,
        compute: str,
        transposed: bool = False,
        group_max: float = 0.0,
    ) -> "Stack":
        """`group_max` is the largest magnitude among the layers that share an NVFP4 scale."""
        _tensors.check_floats("the weights", weights)
        stack = cls([], weights.shape, weights.dtype, transposed)
        for dense in stack.orient(weights.detach()):
            packed, outliers = encoding.encode(dense, group_max)
            stack.matrices.append(Matrix(encoding, packed, compute, None, weights.device))
            stack.outliers += outliers
        return stack

    def orient(self, weights: torch.Tensor) -> torch.Tensor:
        """As [matrix, output, input]."""
        stacked = weights if weights.ndim == 3 else weights[None]
        return stacked.mT if self.transposed else stacked

    @property
    def nbytes(self) -> int:
        return sum(matrix.store.bytes() for matrix in self.matrices)

    @property
    def encoding(self) -> Encoding:
        return self.matrices[0].encoding

    @property
    def device(self) -> torch.device:
        return self.matrices[0].device

    def decode(self, index: int | None = None) -> torch.Tensor:
        """All matrices or one, shaped as in the parameter."""
        if index is None and len(self.shape) == 3:
            return torch.stack([self.decode(one) for one in range(len(self.matrices))])
        matrix = self.matrices[index or 0]
        values = _tensors.narrow(matrix.read(0, matrix.rows), self.dtype)
        return values.mT if self.transposed else values

    def write(self, weights: torch.Tensor, index: int | None) -> None:
        """Quantizes new values for all matrices or for one."""
        chosen = slice(None) if index is None else slice(index, index + 1)
        self.matrices[chosen] = [
            Matrix(
                old.encoding,
                old.encoding.encode(dense)[0],
                old.compute,
                old.input_scale,
                old.device,
            )
            for old, dense in zip(self.matrices[chosen], self.orient(weights), strict=True)
        ]
        warnings.warn(
            "the changed weights were quantized again, which rounds small changes away; to merge "
            "an adapter exactly, call halfbyte.nn.dequantize_model first",
            stacklevel=1,
        )

    def parts(self) -> Parts:
        each = [matrix.quantized().parts() for matrix in self.matrices]
        if self.is_tagged:
            each = [parts | {TAG: self.encoding.tag()} for parts in each]
        if len(self.shape) == 2:
            return each[0]
        return {suffix: torch.stack([parts[suffix] for parts in each]) for suffix in each[0]}

    def load(
        self,
        encoding: Encoding,
        parts: Mapping[str, torch.Tensor],
        compute: str,
        input_scale: float | None,
        device: torch.device,
    ) -> None:
        count, rows, columns = self.orient(torch.empty(self.shape, device="meta")).shape
        stacked = (
            parts if len(self.shape) == 3 else {key: part[None] for key, part in parts.items()}
        )
        if any(part.shape[:1] != (count,) for part in stacked.values()):
            raise ValueError(f"it must hold {count} matrices")
        each = ({suffix: part[index] for suffix, part in stacked.items()} for index in range(count))
        self.matrices = [
            Matrix(encoding, encoding.join((rows, columns), one), compute, input_scale, device)
            for one in each
        ]


def largest_magnitude(tensors: Iterable[torch.Tensor]) -> float:
    """Values that are absent or not finite do not count. The encoder says what is wrong there."""
    floats = (tensor.detach().float() for tensor in tensors if not tensor.is_meta)
    peaks = (max(-low.item(), high.item()) for low, high in map(torch.aminmax, floats))
    return max(filter(math.isfinite, peaks), default=0.0)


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


def stacks_of(module: torch.nn.Module) -> dict[str, Stack]:
    stacks: dict[str, Stack] = module.__dict__.get("_stacks", {})
    return stacks


def attach(module: torch.nn.Module, name: str, stack: Stack) -> None:
    """Makes `stack` part of the module's state."""
    if "_stacks" not in module.__dict__:
        module.__dict__["_stacks"] = {}
        module.__dict__["_apply"] = functools.partial(_apply, module)
        module.register_state_dict_post_hook(_save)  # type: ignore[no-untyped-call]
        module.register_load_state_dict_pre_hook(_load)  # type: ignore[no-untyped-call]
    stacks_of(module)[name] = stack


def _apply(
    module: torch.nn.Module, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
) -> Any:
    """Lets `to`, `cuda` and their like reach the stacks."""
    for name, stack in stacks_of(module).items():
        probe = fn(torch.empty(0, dtype=stack.dtype, device=stack.device))
        stack.matrices, stack.dtype = [one.to(probe.device) for one in stack.matrices], probe.dtype
        if (stand_in := module.__dict__.get(name)) is not None:
            module.__dict__[name] = stand_in.of(stack)
    return type(module)._apply(module, fn, recurse)  # type: ignore[no-untyped-call]


def _save(
    module: torch.nn.Module, state: dict[str, Any], prefix: str, notes: dict[str, Any]
) -> None:
    for name, stack in stacks_of(module).items():
        first = stack.matrices[0]
        notes[f"halfbyte_{name}"] = copy.copy(first.encoding.config)
        for suffix, part in stack.parts().items():
            state[prefix + key_of(name, len(stack.shape), suffix)] = part
        if first.input_scale is not None:
            key = prefix + input_scale_key(name, len(stack.shape))
            state[key] = torch.tensor(first.input_scale, dtype=torch.float32)


def _load(
    module: torch.nn.Module,
    state: dict[str, Any],
    prefix: str,
    notes: dict[str, Any],
    _strict: bool,
    missing: list[str],
    _unexpected: list[str],
    errors: list[str],
) -> None:
    for name, stack in stacks_of(module).items():
        first = stack.matrices[0]
        encoding, suffixes = first.encoding, first.encoding.suffixes()
        keys = {suffix: prefix + key_of(name, len(stack.shape), suffix) for suffix in suffixes}
        parts = {suffix: state.pop(key) for suffix, key in keys.items() if key in state}
        tag_key = prefix + key_of(name, len(stack.shape), TAG)
        tag = state.pop(tag_key, None)
        if len(parts) < len(keys):
            missing.extend(key for suffix, key in keys.items() if suffix not in parts)
            if parts:
                errors.append(f"{prefix}{name} has only some of {', '.join(keys.values())}")
            continue
        try:
            tagged = encoding if tag is None else read_tag(tag_key, tag)
            if (stored := notes.get(f"halfbyte_{name}", tagged.config)) != encoding.config:
                raise ValueError(f"it was saved as {stored}; quantize the model the same way first")
            input_scale = state.pop(prefix + input_scale_key(name, len(stack.shape)), None)
            stack.load(encoding, parts, first.compute, input_scale, first.device)
        except ValueError as error:
            errors.append(f"cannot load {prefix}{name}: {error}")
