"""Turns the cache's arguments into each layer's native options."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch

from halfbyte import _native
from halfbyte._arguments import choice, flag, whole

Numbers = torch.Tensor | Sequence[float] | float
Widths = int | Sequence[int]
Bits = int | tuple[Widths, Widths]
NativeScheme = tuple[int, str, bool, list[float] | None, list[float] | None]


@dataclass(frozen=True, eq=False)
class Scheme:
    """How a cache rounds its keys or its values.

    `per` is "channel", "token" or "tensor"; within it, each page and head has its own scales. A
    `scale`, with a `zero_point` unless `symmetric`, fixes them instead: one number, or one for each
    channel.
    """

    per: str
    _: KW_ONLY
    symmetric: bool = False
    scale: Numbers | None = None
    zero_point: Numbers | None = None


Schemes = Scheme | Sequence[Scheme] | None


def native_scheme(bits: int, scheme: Scheme, widths: Sequence[int] = (4, 8, 16)) -> NativeScheme:
    if not isinstance(scheme, Scheme):
        raise TypeError(f"`keys` and `values` must be a halfbyte.kv.Scheme, not {scheme!r}")
    scale, zero_point = (
        None if given is None else torch.as_tensor(given, dtype=torch.float32).flatten().tolist()
        for given in (scheme.scale, scheme.zero_point)
    )
    symmetric = flag("symmetric", scheme.symmetric)
    return choice("bits", bits, widths), str(scheme.per), symmetric, scale, zero_point


@dataclass(frozen=True)
class LayerOptions:
    keys: NativeScheme
    values: NativeScheme
    widen_keys: bool
    window: int | None
    capacity: int | None

    def native(self) -> _native.CacheOptions:
        return _native.CacheOptions(
            self.keys, self.values, self.widen_keys, self.window, self.capacity
        )


def layer_options(
    windows: Sequence[int | None],
    bits: Bits,
    keys: Schemes,
    values: Schemes,
    capacity: int | None = None,
    widen_keys: bool = True,
) -> list[LayerOptions]:
    pair = bits if isinstance(bits, tuple | list) else (bits, bits)
    if len(pair) != 2:
        raise ValueError(f"`bits` must be 4, 8 or 16, or a pair for keys and values, not {bits!r}")
    key_schemes, value_schemes = (
        map(native_scheme, _each("bits", widths, windows), _each(name, schemes, windows))
        for name, widths, schemes in [
            ("keys", pair[0], Scheme("channel") if keys is None else keys),
            ("values", pair[1], Scheme("token") if values is None else values),
        ]
    )
    limit = None if capacity is None else whole("capacity", capacity)
    return [
        LayerOptions(key, value, flag("widen_keys", widen_keys), window, limit)
        for key, value, window in zip(key_schemes, value_schemes, windows, strict=True)
    ]


def _each(name: str, given: Any, layers: Sequence[object]) -> list[Any]:
    if not isinstance(given, tuple | list):
        return [given] * len(layers)
    if len(given) != len(layers):
        raise ValueError(f"`{name}` lists {len(given)} layers, but there are {len(layers)}")
    return list(given)
