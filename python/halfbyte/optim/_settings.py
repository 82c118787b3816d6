"""A group's settings."""

from typing import Any

Group = dict[str, Any]


def plain(value: Any) -> Any:
    """`value` with Python's numbers in place of NumPy's."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(plain(item) for item in value)
    return value.tolist() if type(value).__module__ == "numpy" else value


def unflattened(group: Group, defaults: Group) -> Group:
    """Undoes what torch's distributed checkpoints do to a group: they drop empty dictionaries,
    and turn keys into strings."""
    dropped: Group = {"overrides": {}} if "overrides" in defaults else {}
    by_index = {
        key: {int(index): value for index, value in group[key].items()}
        for key in ("param_kinds", "param_splits")
        if key in group
    }
    return dropped | group | by_index
