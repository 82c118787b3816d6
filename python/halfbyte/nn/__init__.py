"""Layers on packed weights."""

from halfbyte._extras import require

require("halfbyte.nn", "torch")

# This tells packed weights what torch's functions do with them.
from halfbyte.nn import _functions  # noqa: F401
from halfbyte.nn._chunked_loss import chunk_loss
from halfbyte.nn._conversion import dequantize_model
from halfbyte.nn._linear import Linear
from halfbyte.nn._model import Report

__all__ = ["Linear", "Report", "chunk_loss", "dequantize_model"]
