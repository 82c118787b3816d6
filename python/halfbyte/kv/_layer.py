"""One layer of `KVCache`, as transformers expects it."""

import functools
from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin

from halfbyte import _backend, _tensors
from halfbyte.kv._native_pages import NativePages
from halfbyte.kv._options import LayerOptions
from halfbyte.kv._states import Pair, States, Step, View
from halfbyte.kv._tensor_pages import TensorPages

Pages = NativePages | TensorPages


class Layer(CacheLayerMixin):  # type: ignore[misc]
    is_croppable = True

    def __init__(self, options: LayerOptions) -> None:
        # The base class would store `keys` and `values`, which are decoded on request here.
        self.options, self.is_sliding = options, options.window is not None
        self.pages: Pages | None = None
        self.dtype = torch.float32
        self._record_past = False

    def __deepcopy__(self, _: object) -> "Layer":
        copy = Layer(self.options)
        copy.__dict__.update(self.__dict__, pages=self.snapshot())
        return copy

    def snapshot(self) -> Pages | None:
        return None if self.pages is None else self.pages.copy()

    @property
    def is_initialized(self) -> bool:
        return self.pages is not None

    @property
    def device(self) -> torch.device:
        return torch.device("cpu") if self.pages is None else self.pages.device

    @property
    def keys(self) -> torch.Tensor | None:
        return None if self.pages is None else self.read()[0]

    @property
    def values(self) -> torch.Tensor | None:
        return None if self.pages is None else self.read()[1]

    @property
    def record_past(self) -> bool:
        return self._record_past

    @record_past.setter
    def record_past(self, on: bool) -> None:
        self._record_past = on
        if self.pages is not None:
            self.pages.expect_crops(on)

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.pages, self.dtype = self._pages_for(key_states, value_states), key_states.dtype

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> Pair:
        return States.of(self.append(key_states, value_states))

    def append(self, key_states: torch.Tensor, value_states: torch.Tensor) -> Step:
        pages = self._pages_for(key_states, value_states)
        new = (key_states, value_states)
        batch, heads, tokens, head_size = key_states.shape
        shape = batch, heads, self.get_mask_sizes(tokens)[0], head_size
        declare_padding = None
        if max(pages.padding()) >= pages.length():
            declare_padding = functools.partial(self._append_padded, pages.copy(), new)
        view = pages.append(*new)
        self.pages, self.dtype = pages, key_states.dtype
        return Step(view, shape, new, declare_padding)

    def _append_padded(self, before: Pages, new: Pair, counts: list[int]) -> View:
        start = before.length()
        pairs = zip(before.padding(), counts, strict=True)
        before.set_padding([old if old < start else start + count for old, count in pairs])
        view = before.append(*new)
        if before.length() == self.get_seq_length():
            self.pages = before
        return view

    def overwrite(self, key_states: torch.Tensor, value_states: torch.Tensor, start: int) -> None:
        pages = self._pages_for(key_states, value_states)
        pages.overwrite(start, key_states, value_states)
        self.pages, self.dtype = pages, key_states.dtype

    def read(self) -> Pair:
        if self.pages is None:
            raise ValueError("it has no tokens yet; update it first")
        batch, heads, head_size = self.pages.shape()
        view = self.pages.view()
        first, end = view.positions()
        tokens = min(end - first, self.options.window or end)
        return view.read((batch, heads, tokens, head_size), self.dtype)

    def _pages_for(self, keys: torch.Tensor, values: torch.Tensor) -> Pages:
        _tensors.check_floats("the keys", keys)
        _tensors.check_floats("the values", values)
        if keys.ndim != 4 or keys.shape != values.shape:
            raise ValueError(
                f"keys have shape {list(keys.shape)} and values {list(values.shape)}, but both "
                "must be the same [batch, heads, tokens, head size]"
            )
        batch, heads, _, head_size = keys.shape
        if self.pages is None:
            pages = self._new_pages((batch, heads, head_size), keys.device)
            pages.expect_crops(self._record_past)
            return pages
        if self.pages.shape() != (batch, heads, head_size):
            raise ValueError(
                f"keys have shape {list(keys.shape)}, but the cache's batch, heads and head size "
                f"are {list(self.pages.shape())}; reset it, or use a new one"
            )
        if {keys.device, values.device} != {self.pages.device}:
            raise ValueError(
                f"it is on {self.pages.device}, not on {keys.device}; reset it, or use a new one"
            )
        return self.pages

    def _new_pages(self, shape: tuple[int, int, int], device: torch.device) -> Pages:
        if _backend.of(device) == "native":
            return NativePages(shape, self.options)
        if _backend.of(device) == "triton":
            from halfbyte._triton.cache import FusedPages

            return FusedPages(shape, self.options, device)
        return TensorPages(shape, self.options, device)

    def usage(self) -> tuple[int, int, int, int]:
        if self.pages is None:
            return 0, 0, self.options.keys[0], self.options.values[0]
        used, as_halves = self.pages.memory()
        return used, as_halves, self.pages.key_bits(), self.options.values[0]

    def get_seq_length(self) -> int:
        return 0 if self.pages is None else self.pages.length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        window = self.options.window
        offset = 0 if window is None else max(length - window + 1, 0)
        return length - offset + query_length, offset

    def get_max_length(self) -> int:
        return self.options.window or self.options.capacity or -1

    def reset(self) -> None:
        self.pages, self._record_past = None, False

    def crop(self, tokens: int) -> None:
        if self.pages is not None:
            length = tokens if tokens > 0 else max(self.pages.length() + tokens, 0)
            self.pages.crop(length)
            self.pages.set_padding([min(padding, length) for padding in self.pages.padding()])

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.pages is not None:
            self.pages.reorder(
                torch.arange(self.pages.shape()[0], device="cpu")[indices.cpu()].tolist()
            )

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.pages is not None:
            self.pages.reorder([i for i in range(self.pages.shape()[0]) for _ in range(repeats)])
