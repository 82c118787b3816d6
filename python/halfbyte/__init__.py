"""Train, shrink and run language models in 4 bits."""

import importlib
from typing import TYPE_CHECKING

from halfbyte import _hooks
from halfbyte._native import __version__

__all__ = ["KVCache", "__version__", "kv", "optim"]

_hooks.install()

if TYPE_CHECKING:
    from halfbyte import kv, optim
    from halfbyte.kv._cache import KVCache
else:

    def __getattr__(name: str) -> object:
        # Importing on first use lets the package and the command line work without torch.
        if name in ("kv", "optim"):
            return importlib.import_module(f"halfbyte.{name}")
        if name == "KVCache":
            from halfbyte._extras import require

            require("halfbyte.KVCache", "transformers")
            return importlib.import_module("halfbyte.kv._cache").KVCache
        raise AttributeError(f"module 'halfbyte' has no attribute {name!r}")
