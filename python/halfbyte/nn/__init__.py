"""Layers on packed weights."""

from halfbyte._extras import require

require("halfbyte.nn", "torch")

from halfbyte.nn._linear import Linear
from halfbyte.nn._model import Report, dequantize_model

__all__ = ["Linear", "Report", "dequantize_model"]
