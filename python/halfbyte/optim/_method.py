"""An update rule with checked settings."""

import functools
from collections.abc import Hashable
from typing import Any

from halfbyte import _native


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
