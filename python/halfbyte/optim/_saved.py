"""Checks that a saved state is one of this optimizer's, for these parameters."""

from typing import Any

import torch

from halfbyte.optim import _parameters, _settings
from halfbyte.optim._method import Method
from halfbyte.optim._parameters import Member
from halfbyte.optim._settings import Group
from halfbyte.optim._state import State, layout

# The version of the saved state. Every earlier one must stay loadable.
FORMAT_VERSION = 2


def groups(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> list[Group]:
    """The saved groups, or ValueError if they do not fit."""
    if not {"state", "param_groups"} <= saved.keys():
        raise _foreign(optimizer)
    found = [_settings.unflattened(group, optimizer.defaults) for group in saved["param_groups"]]
    for group in found:
        version = group.get("format_version", FORMAT_VERSION)
        if version not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"the state has format version {version}; upgrade halfbyte")
        # torch adds `differentiable` to the defaults when it loads.
        if optimizer.defaults.keys() - group.keys() - {"differentiable"}:
            raise _foreign(optimizer)
    saved_counts = [len(group["params"]) for group in found]
    counts = [len(group["params"]) for group in optimizer.param_groups]
    if saved_counts != counts:
        raise ValueError(
            f"the saved groups have {saved_counts} parameters, but this optimizer's have {counts}; "
            "build it as the saved one was built"
        )
    for group, current in zip(found, optimizer.param_groups, strict=True):
        _parameters.check_same(group, current)
    return found


def upgraded(state: State, version: int, method: Method, member: Member) -> State:
    """A parameter's saved state in the current version."""
    if version > 1 or method.rule != "muon" or "codes" not in state:
        return state
    # Version 1 rounded Muon's momentum as it was, which is what zeros in the new buffers say.
    return state | {
        key: torch.zeros(shape, dtype=dtype)
        for key, (dtype, shape) in layout(method, member).items()
        if key not in ("step", "codes", "scales")
    }


def _foreign(optimizer: torch.optim.Optimizer) -> ValueError:
    return ValueError(
        f"this state was not saved by {type(optimizer).__name__}; import_state takes AdamW's"
    )
