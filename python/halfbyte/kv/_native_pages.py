"""One layer's cache in the core, with tensors for arguments."""

from typing import Any

import torch
from torch import Tensor

from halfbyte import _cpu, _native, _tensors
from halfbyte.kv._options import LayerOptions


class NativeView:
    def __init__(self, view: _native.View) -> None:
        self._view, self.positions = view, view.positions

    def read(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The latest tokens, as many as `shape` has, which is [batch, heads, tokens, head size]."""
        batch, heads, tokens, head_size = shape
        keys, values = (_tensors.empty(batch, tokens, heads, head_size) for _ in range(2))
        start = self.positions()[1] - tokens
        self._view.read(_cpu.current(), start, _tensors.lend(keys), _tensors.lend(values))
        return keys.transpose(1, 2).to(dtype), values.transpose(1, 2).to(dtype)

    def attend(
        self,
        query: Tensor,
        seen: Tensor | None,
        scale: float,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """`seen` is [batch, queries, latest tokens], the result [batch, queries, heads, size]."""
        batch, heads, tokens, head_size = query.shape
        mask = None if seen is None else _tensors.lend(seen.contiguous().view(torch.uint8))
        settings = heads, scale, cap, None if sinks is None else sinks.flatten().tolist(), mask
        output = _tensors.empty(batch, tokens, heads, head_size)
        self._view.attend(_cpu.current(), settings, _lend(query), _tensors.lend(output))
        return output


class NativePages:
    """What takes no tensors goes straight to the core."""

    device = torch.device("cpu")

    def __init__(self, shape: tuple[int, int, int], options: LayerOptions) -> None:
        self._pages = _native.LayerCache(shape, options.native())

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_pages"), name)

    def copy(self) -> "NativePages":
        twin = object.__new__(NativePages)
        twin._pages = self._pages.copy()
        return twin

    def view(self) -> NativeView:
        return NativeView(self._pages.view())

    def append(self, keys: Tensor, values: Tensor) -> NativeView:
        return NativeView(self._pages.append(_cpu.current(), _lend(keys), _lend(values)))

    def overwrite(self, start: int, keys: Tensor, values: Tensor) -> None:
        self._pages.overwrite(_cpu.current(), start, _lend(keys), _lend(values))

    def crop(self, length: int) -> None:
        self._pages.crop(_cpu.current(), length)


def _lend(states: Tensor) -> object:
    return _tensors.lend_floats(states.transpose(1, 2))
