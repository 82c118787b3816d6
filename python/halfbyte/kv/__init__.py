"""The key-value cache's quantizer, its options, and its size. The cache is `halfbyte.KVCache`."""

from halfbyte._extras import require

require("halfbyte.kv", "torch")

from halfbyte.kv._memory import MemoryUsage, estimate
from halfbyte.kv._options import Scheme
from halfbyte.kv._quantizer import Quantized, quantize

__all__ = ["MemoryUsage", "Quantized", "Scheme", "estimate", "quantize"]
