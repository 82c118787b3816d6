"""Train, shrink and run language models in 4 bits."""

import importlib
from typing import TYPE_CHECKING

from halfbyte._native import __version__

__all__ = ["__version__", "optim"]

if TYPE_CHECKING:
    from halfbyte import optim
else:

    def __getattr__(name: str) -> object:
        # Importing on first use lets the package and the command line work without torch.
        if name == "optim":
            return importlib.import_module("halfbyte.optim")
        raise AttributeError(f"module 'halfbyte' has no attribute {name!r}")
