"""Optimizers for PyTorch whose state is packed in a few bits."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError(
        'halfbyte.optim needs PyTorch; install the extra: pip install "halfbyte[torch]"',
        name="torch",
    )

from halfbyte.optim._avalanche import Avalanche4Bit
from halfbyte.optim._muon import Muon
from halfbyte.optim._newton_schulz import newton_schulz

__all__ = ["Avalanche4Bit", "Muon", "newton_schulz"]
