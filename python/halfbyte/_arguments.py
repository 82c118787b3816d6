"""Reads arguments as plain Python values. The core checks their ranges."""

import operator
from collections.abc import Sequence
from typing import Any

import torch


def number(name: str, value: Any) -> float:
    """A float, from any real number or a tensor that holds one."""
    try:
        if not isinstance(value, str | bytes | bool):
            return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise ValueError(f"{name} is {value!r}, but must be a number")


def pair(name: str, value: Any) -> tuple[float, float]:
    if not isinstance(value, Sequence) or len(value) != 2:
        raise ValueError(f"{name} is {value!r}, but must be two numbers")
    return number(f"{name}[0]", value[0]), number(f"{name}[1]", value[1])


def whole(name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool) and 0 <= operator.index(value) < 2**64:
            return operator.index(value)
    except TypeError:
        pass
    raise ValueError(f"{name} is {value!r}, but must be a whole number from 0 to 2**64 - 1")


def choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    if not isinstance(value, torch.Tensor) and value in choices:
        return choices[choices.index(value)]
    raise ValueError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")


def flag(name: str, value: Any) -> bool:
    return bool(choice(name, value, (False, True)))
