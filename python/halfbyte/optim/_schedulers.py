"""Moves running schedules to a group's new learning rate."""

import gc
from collections.abc import Iterable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from halfbyte.optim._settings import Group


def with_rate(group: Group, lr: float) -> Group:
    """The keys that set a group's rate to `lr`, and scale the rest of its schedule along."""
    current = float(group["lr"]) or float(group.get("initial_lr", 0))
    scheduled = [key for key in ("initial_lr", "max_lr", "min_lr", "swa_lr") if key in group]
    return {"lr": lr} | {
        key: float(group[key]) * lr / current if current else lr for key in scheduled
    }


def follow(groups: list[Group], positions: Iterable[int]) -> None:
    """Gives some groups' `initial_lr` to their schedulers, which keep copies of the old one."""
    scheduled = [position for position in positions if "initial_lr" in groups[position]]
    # An optimizer holds no reference to its schedulers, so they are looked for.
    for scheduler in gc.get_objects() if scheduled else []:
        if not issubclass(type(scheduler), LRScheduler):
            continue
        if getattr(getattr(scheduler, "optimizer", None), "param_groups", None) is not groups:
            continue
        for position in scheduled:
            _rebase(vars(scheduler), position, groups[position])


def _rebase(scheduler: dict[str, Any], position: int, group: Group) -> None:
    if position < len(scheduler.get("_last_lr", [])):
        scheduler["_last_lr"][position] = group["lr"]
    if position < len(scheduler.get("base_lrs", [])):
        old, scheduler["base_lrs"][position] = scheduler["base_lrs"][position], group["initial_lr"]
        # All groups share this floor, so it moves only if it would pull the rate back up.
        if old and scheduler.get("eta_min", 0) > group["lr"]:
            scheduler["eta_min"] = scheduler["eta_min"] * group["initial_lr"] / old
        if "max_lrs" in scheduler and old:
            scheduler["max_lrs"][position] = (
                scheduler["max_lrs"][position] * group["initial_lr"] / old
            )
