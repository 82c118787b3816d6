"""The threads that native calls run on."""

import functools
import os

import torch

from halfbyte._native import Cpu

FIRST_PROCESS = os.getpid()


def current(*, borrow: bool = True) -> Cpu:
    """As many threads as torch uses, unless HALFBYTE_THREADS says otherwise.

    Short calls between torch's own `borrow` its threads, which are spinning anyway.
    """
    chosen = os.environ.get("HALFBYTE_THREADS"), os.environ.get("HALFBYTE_KERNELS")
    return _start(None if chosen[0] else torch.get_num_threads(), borrow, chosen, os.getpid())


@functools.lru_cache(maxsize=2)
def _start(threads: int | None, borrow: bool, _environment: object, process: int) -> Cpu:
    # A forked child has none of its parent's threads, and OpenMP would wait for them for ever.
    borrows = borrow and threads is not None and process == FIRST_PROCESS
    return Cpu(threads, torch._C.__file__ if borrows else None)
