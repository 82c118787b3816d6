"""Train, shrink and run language models in 4 bits."""

import importlib
from typing import TYPE_CHECKING

from halfbyte import _extras, _hooks, _process  # noqa: F401
from halfbyte._engine import Engine
from halfbyte._native import __version__

__all__ = [
    "Engine",
    "HalfbyteConfig",
    "KVCache",
    "QuantizedTensor",
    "__version__",
    "export",
    "kv",
    "nn",
    "nvfp4",
    "optim",
    "pack",
    "quantize",
    "quantize_model",
    "unpack",
]

# Each name's module, and the extra that it needs.
_HOMES = {
    "HalfbyteConfig": ("nn._transformers", "transformers"),
    "KVCache": ("kv._cache", "transformers"),
    "export": ("_export", "transformers"),
    "quantize_model": ("nn._model", "torch"),
    **dict.fromkeys(["QuantizedTensor", "pack", "quantize", "unpack"], ("_quantize", "torch")),
}

if TYPE_CHECKING:
    from halfbyte import kv, nn, nvfp4, optim
    from halfbyte._export import export
    from halfbyte._quantize import QuantizedTensor, pack, quantize, unpack
    from halfbyte.kv._cache import KVCache
    from halfbyte.nn._model import quantize_model
    from halfbyte.nn._transformers import HalfbyteConfig
else:

    def __getattr__(name: str) -> object:
        # Importing on first use lets the package and the command line work without torch.
        if name in _HOMES:
            home, extra = _HOMES[name]
            _extras.require(f"halfbyte.{name}", extra)
            return getattr(importlib.import_module(f"halfbyte.{home}"), name)
        if name in __all__:
            return importlib.import_module(f"halfbyte.{name}")
        raise AttributeError(f"module 'halfbyte' has no attribute {name!r}")


_hooks.install()
