"""A layer's cache whose appends and attention run in kernels. PyTorch does the rest."""

import torch
from torch import Tensor

from halfbyte._triton import attention, checks, sealing
from halfbyte.kv._options import layer_options
from halfbyte.kv._tensor_codec import LANES
from halfbyte.kv._tensor_pages import TensorPages
from halfbyte.kv._tensor_view import TensorView

# Beyond this, a page no longer fits a program's registers.
LARGEST_HEAD = 256
# What selects the binaries: the bits of the keys and of the values, and the head size.
Geometry = tuple[int, int, int]


class FusedView(TensorView):
    def attend(
        self,
        query: Tensor,
        seen: Tensor | None,
        scale: float,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        if sinks is not None and sinks.numel() != query.shape[1]:
            raise ValueError(f"there are {sinks.numel()} sink scores for {query.shape[1]} heads")
        geometry = _geometry(self)
        sink_type = None if sinks is None else sinks.dtype
        case = geometry, query.dtype, seen is not None, cap is not None, sink_type
        if geometry is None or not checks.is_sound(
            "attention", _try_attention, query.device, *case
        ):
            return super().attend(query, seen, scale, cap, sinks)
        mask = None if seen is None else seen[:, 0]
        return attention.attend(self, query, mask, self.first_seen(seen), scale, cap, sinks)


class FusedPages(TensorPages):
    VIEW = FusedView

    def append(self, keys: Tensor, values: Tensor) -> TensorView:
        view = self._view
        geometry = _geometry(self._view)
        length = view.length + keys.shape[2]
        # Judging the keys takes the host, once.
        is_usual = geometry and keys.numel() and not self._judges_keys(length, self._expects_crops)
        case = geometry, keys.dtype, values.dtype
        if not is_usual or not checks.is_sound("the cache", _try_appending, self.device, *case):
            return super().append(keys, values)
        return self.append_fused(keys, values)

    def append_fused(self, keys: Tensor, values: Tensor) -> TensorView:
        view = self._view
        length = view.length + keys.shape[2]
        self._check_capacity(length)
        first = self._first_kept(length, self._expects_crops)
        change = self._due(length, self._expects_crops), first, self._has_sinks(view.length, length)
        grown_keys, settled_keys = sealing.append(view, view.keys, keys, *change)
        grown_values, settled_values = sealing.append(view, view.values, values, *change)
        rest = length, view.padding, view.head_size, view.window
        self._view = FusedView(settled_keys, settled_values, first, *rest)
        return FusedView(grown_keys, grown_values, view.first, *rest)


def _geometry(view: TensorView) -> Geometry | None:
    """Nothing, after a warning, if the kernels do not take this cache."""
    codecs = [track.codec for track in (view.keys, view.values) if track.codec]
    if not all(codec.is_default for codec in codecs):
        checks.decline("the cache", "takes only the default schemes")
        return None
    if view.head_size % LANES or view.head_size > LARGEST_HEAD:
        checks.decline("the cache", f"takes head sizes up to {LARGEST_HEAD} that divide by {LANES}")
        return None
    return view.keys.bits, view.values.bits, view.head_size


def _empty_pages(kind: type[TensorPages], device: torch.device, geometry: Geometry) -> TensorPages:
    key_bits, value_bits, size = geometry
    [options] = layer_options([None], (key_bits, value_bits), None, None, widen_keys=False)
    return kind((1, 1, size), options, device)


def _try_appending(
    device: torch.device, geometry: Geometry, key_type: torch.dtype, value_type: torch.dtype
) -> None:
    fused, plain = (_empty_pages(kind, device, geometry) for kind in (FusedPages, TensorPages))
    assert isinstance(fused, FusedPages)
    for tokens in [100, 70]:
        keys, values = checks.sample(device, 2, 1, 1, tokens, geometry[2], seed=tokens) ** 3
        fused.append_fused(keys.to(key_type), values.to(value_type))
        plain.append(keys.to(key_type), values.to(value_type))
    shape = 1, 1, plain.length(), geometry[2]
    found, expected = (
        torch.stack(pages.view().read(shape, torch.float32)) for pages in (fused, plain)
    )
    checks.check_close(found, expected, 0.01)


def _try_attention(
    device: torch.device,
    geometry: Geometry,
    dtype: torch.dtype,
    is_masked: bool,
    is_capped: bool,
    sink_type: torch.dtype | None,
) -> None:
    pages = _empty_pages(TensorPages, device, geometry)
    size = geometry[2]
    pages.append(*checks.sample(device, 2, 1, 1, 170, size) ** 3)
    query = checks.sample(device, 1, 2, 1, size, seed=1).to(dtype)
    seen = checks.sample(device, 1, 1, 170, seed=2) > 0 if is_masked else None
    sinks = None if sink_type is None else 4 + checks.sample(device, 2).to(sink_type)
    options = 0.02, 2.0 if is_capped else None, sinks
    found = attention.attend(pages.view(), query, None if seen is None else seen[:, 0], 0, *options)
    checks.check_close(found, pages.view().attend(query, seen, *options), 0.01)
