"""The threads that native calls run on."""

import functools
import os

import torch

from halfbyte._native import Cpu


def current() -> Cpu:
    """As many threads as torch uses, unless HALFBYTE_THREADS says otherwise."""
    chosen = os.environ.get("HALFBYTE_THREADS"), os.environ.get("HALFBYTE_KERNELS")
    return _start(None if chosen[0] else torch.get_num_threads(), chosen, os.getpid())


@functools.lru_cache(maxsize=1)
def _start(threads: int | None, _environment: object, _process: int) -> Cpu:
    # The unused arguments are the cache's key. A forked child has none of its parent's threads.
    return Cpu(threads)
