"""Optimizers for PyTorch whose state is packed in a few bits."""

from halfbyte._extras import require

require("halfbyte.optim", "torch")

from halfbyte.optim._avalanche import Avalanche4Bit
from halfbyte.optim._muon import Muon
from halfbyte.optim._newton_schulz import newton_schulz
from halfbyte.optim._trainer import from_training_arguments

__all__ = ["Avalanche4Bit", "Muon", "from_training_arguments", "newton_schulz"]
