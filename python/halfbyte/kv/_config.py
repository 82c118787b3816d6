"""What a transformers config says about a model's cache."""

from typing import Any

from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
)


def stock_layers(config: Any) -> list[Any]:
    """The layers of the cache that transformers would use."""
    if not hasattr(config, "get_text_config"):
        raise TypeError(
            f"expected a model's config, not {type(config).__name__}; pass model.config"
        )
    layers: list[Any] = DynamicCache(config=config).layers
    for index, layer in enumerate(layers):
        if is_attention(layer) and type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise ValueError(
                f"layer {index} of this model needs a {type(layer).__name__}, which holds more "
                "than keys and values; use transformers' own cache"
            )
    return layers


def is_attention(layer: object) -> bool:
    """False for the layers that keep a recurrent state, or nothing."""
    return isinstance(layer, CacheLayerMixin)


def windows(layers: list[Any]) -> list[int | None]:
    return [getattr(layer, "sliding_window", None) for layer in layers if is_attention(layer)]


def heads_and_sizes(config: Any, layers: list[Any]) -> list[tuple[int, int]]:
    text = config.get_text_config(decoder=True)
    configs = getattr(text, "per_layer_config", [text] * len(layers))
    return [_heads_and_size(configs[i]) for i, layer in enumerate(layers) if is_attention(layer)]


def _heads_and_size(config: Any) -> tuple[int, int]:
    query_heads = config.num_attention_heads
    is_shared = getattr(config, "multi_query", False)
    heads = getattr(config, "num_key_value_heads", None) or (1 if is_shared else query_heads)
    return heads, getattr(config, "head_dim", None) or config.hidden_size // query_heads
