"""The threads that native calls run on."""

import functools

import torch

from halfbyte import _private
from halfbyte._native import Cpu, surroundings
from halfbyte._process import may_use_openmp


def current(*, borrow: bool = True) -> Cpu:
    """As many threads as torch uses, unless HALFBYTE_THREADS says otherwise.

    Short calls between torch's own `borrow` its threads, which are spinning anyway.
    """
    return _start(torch.get_num_threads(), borrow, surroundings())


@functools.lru_cache(maxsize=2)
def _start(threads: int, borrow: bool, around: tuple[str | None, str | None, int]) -> Cpu:
    chosen_threads, _, _ = around
    if chosen_threads:
        return Cpu(None, None)
    return Cpu(threads, _private.TORCH_LIBRARY if borrow and may_use_openmp() else None)
