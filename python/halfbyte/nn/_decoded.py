"""Tensors that torch's operators read by decoding them, and views that refuse writes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from halfbyte import _private
from halfbyte._private import tree_leaves, tree_map_only

# These read a tensor's memory themselves, without an operator.
DIRECT_READERS = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__)


class Encoded(Tensor):
    """A tensor whose values `decode` gives, and `write` replaces."""

    def decode(self) -> Tensor:
        raise NotImplementedError

    def write(self, values: Tensor) -> None:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with _private.without_subclass_functions():
            if func in DIRECT_READERS:
                args = args[0].decode(), *args[1:]
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return run_decoded(func, args, kwargs or {})


class ReadOnly(Encoded):
    """A view of decoded weights, to which a write would be lost."""

    decoded: Tensor

    def __new__(cls, decoded: Tensor) -> "ReadOnly":
        view = _private.wrapper(cls, decoded.shape, decoded.dtype, decoded.device, decoded.stride())
        view.decoded = decoded
        return view

    def decode(self) -> Tensor:
        return self.decoded

    def write(self, values: Tensor) -> None:
        raise RuntimeError("cannot write to a view of quantized weights; copy_ to all of them")

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.decoded)

    def __deepcopy__(self, _: object) -> Tensor:
        return self.decoded.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.decoded.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["decoded"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: object) -> "ReadOnly":
        return ReadOnly(inner["decoded"])


def run_decoded(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Runs an ATen operator on decoded values, and stores what it writes."""
    written = _private.written_arguments(operator, args, kwargs)
    targets = [tensor for tensor in written if isinstance(tensor, Encoded)]
    if targets and torch.Tag.inplace_view in operator.tags:
        raise RuntimeError(f"{operator} cannot reshape quantized weights; apply it to a clone")
    for view in (target for target in targets if isinstance(target, ReadOnly)):
        view.write(view)
    encoded = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Encoded))
    decoded = {id(tensor): tensor.decode() for tensor in encoded}
    args, kwargs = tree_map_only(Encoded, lambda tensor: decoded[id(tensor)], (args, kwargs))
    result = operator(*args, **kwargs)
    for target in targets:
        target.write(decoded[id(target)])
    if _private.is_view_operator(operator):
        return tree_map_only(Tensor, ReadOnly, result)
    originals = {id(decoded[id(target)]): target for target in targets}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)
