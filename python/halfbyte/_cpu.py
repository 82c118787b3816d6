"""The threads that native calls run on."""

import functools
import os

import torch

from halfbyte._native import Cpu, surroundings

FIRST_PROCESS = os.getpid()


def current(*, borrow: bool = True) -> Cpu:
    """As many threads as torch uses, unless HALFBYTE_THREADS says otherwise.

    Short calls between torch's own `borrow` its threads, which are spinning anyway.
    """
    return _start(torch.get_num_threads(), borrow, surroundings())


@functools.lru_cache(maxsize=2)
def _start(threads: int, borrow: bool, around: tuple[str | None, str | None, int]) -> Cpu:
    chosen_threads, _, process = around
    if chosen_threads:
        return Cpu(None, None)
    # A forked child has none of its parent's threads, and OpenMP would wait for them for ever.
    return Cpu(threads, torch._C.__file__ if borrow and process == FIRST_PROCESS else None)
