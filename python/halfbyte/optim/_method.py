"""An update rule with checked settings."""

import functools
from collections.abc import Hashable
from typing import Any

from halfbyte import _native

_SCHEDULED = ("lr", "betas", "momentum", "eps", "weight_decay")


class Method:
    """`rule` is "avalanche", "muon" or "adamw". Raises ValueError for a setting out of range."""

    def __init__(self, rule: str, settings: dict[str, Any]) -> None:
        self.rule, self.settings = rule, settings
        self.native: _native.Method = getattr(_native.Method, rule)(settings)
        self.buffers = functools.cache(self.native.buffers)
        # The types and shapes of a rank's state, which `_state` works out once for each shape.
        self.layouts: dict[Hashable, Any] = {}
        # The values of momentum that share a scale.
        self.block: int = settings.get("block_size", 32)

    @functools.cached_property
    def structure(self) -> str:
        """Equal for methods that differ only in rates and decays, as a scheduler makes them."""
        fixed = {key: value for key, value in self.settings.items() if key not in _SCHEDULED}
        has_momentum = self.settings.get("betas", [1])[0] > 0
        return repr((self.rule, fixed, has_momentum))
