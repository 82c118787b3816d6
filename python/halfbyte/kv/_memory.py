"""What a cache takes, counted or predicted."""

from collections.abc import Sequence
from typing import Any, TypedDict

from halfbyte._arguments import whole
from halfbyte.kv._options import Bits, Schemes, layer_options


class MemoryUsage(TypedDict):
    """A cache's bytes beside those of plain fp16, and the widths of its attention layers."""

    nbytes: int
    fp16_nbytes: int
    ratio: float
    key_bits: list[int]
    value_bits: list[int]


def report(layers: Sequence[tuple[int, int, int, int]]) -> MemoryUsage:
    """Each layer gives its bytes, its bytes in fp16, and its two widths."""
    used, plain, key_bits, value_bits = ([layer[i] for layer in layers] for i in range(4))
    return {
        "nbytes": sum(used),
        "fp16_nbytes": sum(plain),
        "ratio": sum(plain) / sum(used) if any(used) else 1.0,
        "key_bits": key_bits,
        "value_bits": value_bits,
    }


def estimate(
    config: Any = None,
    tokens: int | None = None,
    *,
    batch: int = 1,
    bits: Bits = 4,
    keys: Schemes = None,
    values: Schemes = None,
    layers: int | None = None,
    heads: int | None = None,
    head_size: int | None = None,
) -> MemoryUsage:
    """What `KVCache.memory_usage` reports once `tokens` are appended, without allocating.

    Give a model's config, or else `layers`, key-value `heads` and `head_size`. If a cache has
    widened some keys, pass its widths: `bits=(usage["key_bits"], usage["value_bits"])`.
    """
    sizes = [layers, heads, head_size]
    if sizes.count(None) != (0 if config is None else len(sizes)):
        raise TypeError("give either a model's config, or all of `layers`, `heads` and `head_size`")
    windows: list[int | None]
    if config is None:
        windows = [None] * whole("layers", layers)
        shapes = [(whole("heads", heads), whole("head_size", head_size))] * len(windows)
    else:
        from halfbyte.kv import _config

        stock = _config.stock_layers(config)
        windows = _config.windows(stock)
        shapes = _config.heads_and_sizes(config, stock)
    batch, tokens = whole("batch", batch), whole("tokens", tokens)
    return report(
        [
            (*layer.native().estimate((batch, *shape), tokens), layer.keys[0], layer.values[0])
            for layer, shape in zip(layer_options(windows, bits, keys, values), shapes, strict=True)
        ]
    )
