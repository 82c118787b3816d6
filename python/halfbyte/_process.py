"""Whether this process is a fork."""

import multiprocessing
import os

# The package imports this module first, so this is not a child that is the first to use a layer.
_FIRST_PROCESS = os.getpid()


def may_use_openmp() -> bool:
    """A forked child has none of its parent's threads, and OpenMP would wait for them for ever."""
    # A worker may also be the first to import the package.
    is_worker = multiprocessing.parent_process() is not None
    is_forked = is_worker and multiprocessing.get_start_method(allow_none=True) != "spawn"
    return os.getpid() == _FIRST_PROCESS and not is_forked
