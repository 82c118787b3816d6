"""Moves running schedules to a group's new learning rate."""

import gc
from collections.abc import Iterable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from halfbyte import _private
from halfbyte.optim._settings import Group

# The keys in which torch's schedulers keep a group's rates.
_RATES = ("initial_lr", "max_lr", "min_lr", "swa_lr")


def with_rate(group: Group, lr: float) -> Group:
    """The keys that set a group's rate to `lr`, and scale the rest of its schedule along."""
    current = float(group["lr"]) or float(group.get("initial_lr", 0))
    scaled = {
        key: float(group[key]) * lr / current if current else lr for key in _RATES if key in group
    }
    # The original's schedule multiplies `base_lr` by a factor, and its handoff sets it outright.
    return scaled | {key: lr for key in ("lr", "base_lr") if key in group}


def unwrapped(schedulers: Iterable[Any], groups: list[Group]) -> list[LRScheduler]:
    """The given schedulers and those inside them, each once. All must drive `groups`."""
    if not isinstance(schedulers, Iterable):
        raise TypeError("schedulers must be a list; put a single scheduler in brackets")
    found: list[LRScheduler] = []
    for given in schedulers:
        # accelerate wraps a scheduler, and SequentialLR and ChainedScheduler hold several.
        scheduler = getattr(given, "scheduler", given)
        if not _drives(scheduler, groups):
            raise ValueError(
                f"schedulers holds a {type(given).__name__} that is not a torch scheduler of this "
                "optimizer; leave it out, and set its rates yourself"
            )
        found += [scheduler, *unwrapped(_private.inner_schedulers(scheduler), groups)]
    return list(dict.fromkeys(found))


def follow(
    groups: list[Group], positions: Iterable[int], schedulers: Iterable[Any] | None = None
) -> None:
    """Gives some groups' `initial_lr` to their schedulers, which keep copies of the old one."""
    scheduled = [position for position in positions if "initial_lr" in groups[position]]
    if scheduled and schedulers is None:
        # An optimizer holds no reference to its schedulers, so they are looked for.
        schedulers = [found for found in gc.get_objects() if _drives(found, groups)]
    for scheduler in schedulers or []:
        for position in scheduled:
            if position < len(rates := _private.last_rates(scheduler)):
                rates[position] = groups[position]["lr"]
            _rebase(vars(scheduler), position, groups[position])


def _drives(candidate: Any, groups: list[Group]) -> bool:
    if not issubclass(type(candidate), LRScheduler):
        return False
    return getattr(getattr(candidate, "optimizer", None), "param_groups", None) is groups


def _rebase(scheduler: dict[str, Any], position: int, group: Group) -> None:
    if position < len(scheduler.get("base_lrs", [])):
        old, scheduler["base_lrs"][position] = scheduler["base_lrs"][position], group["initial_lr"]
        # All groups share this floor, so it moves only if it would pull the rate back up.
        if old and scheduler.get("eta_min", 0) > group["lr"]:
            scheduler["eta_min"] = scheduler["eta_min"] * group["initial_lr"] / old
        if "max_lrs" in scheduler and old:
            scheduler["max_lrs"][position] = (
                scheduler["max_lrs"][position] * group["initial_lr"] / old
            )
