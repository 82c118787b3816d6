"""The cache for transformers."""

import contextlib
import copy
import operator
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from transformers.cache_utils import Cache

from halfbyte._arguments import whole
from halfbyte.kv import _config
from halfbyte.kv._layer import Layer
from halfbyte.kv._memory import MemoryUsage, report
from halfbyte.kv._options import Bits, Schemes, layer_options
from halfbyte.kv._states import Pair, States, Step
from halfbyte.kv._turn import Turn


class KVCache(Cache):  # type: ignore[misc]
    """A key-value cache in 4, 8 or 16 bits. Pass it to a model or to `generate` as its cache.

    With `attn_implementation="halfbyte"`, attention reads the packed pages. Any other attention
    decodes one layer at a time.

    `bits` is one width, or a pair for keys and values. `keys` and `values` replace the default
    `halfbyte.kv.Scheme`. Each half of the pair, and each scheme, may be a list with an entry for
    each attention layer. `capacity` limits the tokens. `widen_keys` lets a layer keep its keys in
    more bits if large offsets would drown them; `memory_usage` tells which did.
    """

    def __init__(
        self,
        config: Any,
        bits: Bits = 4,
        *,
        keys: Schemes = None,
        values: Schemes = None,
        capacity: int | None = None,
        widen_keys: bool = True,
    ) -> None:
        stock = _config.stock_layers(config)
        options = layer_options(_config.windows(stock), bits, keys, values, capacity, widen_keys)
        for layer, shape in zip(options, _config.heads_and_sizes(config, stock), strict=True):
            # This refuses now what the first update would.
            layer.native().estimate((1, *shape), 0)
        ours = map(Layer, options)
        super().__init__(
            layers=[next(ours) if _config.is_attention(layer) else layer for layer in stock]
        )
        self._own = [layer for layer in self.layers if isinstance(layer, Layer)]
        # The layers that the forward pass under way has changed, as they were before it.
        self._undo: dict[int, Any] | None = None
        self._turn = Turn()

    @property
    def nbytes(self) -> int:
        """The bytes of all codes, ranges and 16-bit tokens."""
        return self.memory_usage()["nbytes"]

    def memory_usage(self) -> MemoryUsage:
        """The size beside fp16's, and each attention layer's widths."""
        return report([layer.usage() for layer in self._own])

    def get_mask_sizes(self, *arguments: Any, **options: Any) -> Any:
        # A model asks this at the start of a forward pass, unless it was given a whole mask.
        self._start_pass()
        return super().get_mask_sizes(*arguments, **options)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _start_pass(self) -> None:
        self._turn.take()
        others = ((i, layer) for i, layer in enumerate(self.layers) if not isinstance(layer, Layer))
        self._undo = {index: copy.deepcopy(layer) for index, layer in others}
        self._turn.end()

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *extras: Any,
        **named_extras: Any,
    ) -> Pair:
        """Appends [batch, heads, tokens, head size] tensors, and returns what attention needs.

        If a layer refuses them in the middle of a forward pass, the earlier layers are put back.
        """
        is_model = bool(extras or named_extras)
        is_compiling = torch.compiler.is_compiling()
        pair: Pair = self._update(key_states, value_states, layer_idx, is_model, is_compiling)
        return pair

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _update(
        self, keys: torch.Tensor, values: torch.Tensor, index: int, is_model: bool, decodes: bool
    ) -> Pair:
        with self._changing():
            step = self._append(keys, values, index, is_model)
        if decodes:
            warnings.warn("under torch.compile, KVCache decodes each layer", stacklevel=2)
        return step.decoded if decodes else States.of(step)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """The caller keeps the cache until any forward pass that is under way has ended."""
        self._turn.take()
        try:
            yield
        finally:
            if self._undo is None:
                self._turn.end()

    def _append(self, keys: torch.Tensor, values: torch.Tensor, index: int, is_model: bool) -> Step:
        layer, undo, self._undo = self._layer(index), self._undo, None
        if undo is None or index in undo:
            undo = {} if is_model and layer is self._own[0] else None
        if undo is not None:
            undo[index] = layer.snapshot()
        try:
            step = layer.append(keys, values)
        except ValueError as error:
            self._restore(undo or {})
            raise ValueError(f"layer {index} of the cache: {error}") from None
        self._undo = None if layer is self._own[-1] else undo
        return step

    def _restore(self, snapshots: dict[int, Any]) -> None:
        for index, snapshot in snapshots.items():
            if isinstance(self.layers[index], Layer):
                self.layers[index].pages = snapshot
            else:
                self.layers[index] = snapshot

    def overwrite(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, start: int
    ) -> None:
        """Replaces a layer's tokens from position `start` on. Later ones stay."""
        with self._changing(), _naming(layer_idx):
            start = whole("start", start)
            self._layer(layer_idx).overwrite(key_states, value_states, start)
            self._undo = None

    def read(self, layer_idx: int) -> Pair:
        """A layer's decoded keys and values; those in its window, if it has one."""
        with _naming(layer_idx):
            return self._layer(layer_idx).read()

    def crop(self, tokens_to_remove: int) -> None:
        """A negative number removes that many tokens, and a positive one keeps that many."""
        with self._changing():
            self._undo = None
            self._crop(operator.index(tokens_to_remove))

    def _crop(self, tokens: int) -> None:
        snapshots = {
            index: layer.snapshot() if isinstance(layer, Layer) else copy.deepcopy(layer)
            for index, layer in enumerate(self.layers)
        }
        try:
            super().crop(tokens)
        except ValueError:
            self._restore(snapshots)
            raise

    def reset(self) -> None:
        """Forgets every token and frees the memory."""
        self._undo = None
        self._turn.end()
        super().reset()

    def __iter__(self) -> Iterator[tuple[torch.Tensor | None, torch.Tensor | None, None]]:
        for layer in self._own:
            keys, values = layer.read() if layer.is_initialized else (None, None)
            yield keys, values, None

    def _layer(self, index: int) -> Layer:
        layer = self.layers[index] if 0 <= index < len(self.layers) else None
        if not isinstance(layer, Layer):
            raise IndexError(
                f"the cache has no attention layer {index}; make it from this model's config"
            )
        return layer


@contextlib.contextmanager
def _naming(layer: int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"layer {layer} of the cache: {error}") from None
