"""Opens modules that were pickled when packed weights were attributes, and not parameters.

The pickles name this module and its members, so none of them may be renamed.
"""

import functools
from typing import Any

import torch

from halfbyte.nn import _state_dict
from halfbyte.nn._matrix import Matrix
from halfbyte.nn._weight import PackedWeight


class Stack:
    """The packed matrices of one weight."""

    matrices: list[Matrix]
    shape: torch.Size
    dtype: torch.dtype
    transposed: bool

    @functools.cached_property
    def parameter(self) -> torch.nn.Parameter:
        is_stack = len(self.shape) == 3
        return PackedWeight.of(self.matrices, is_stack, self.dtype, self.transposed).as_parameter()


def migrate(module: torch.nn.Module) -> None:
    """Makes the module's packed weights parameters, if they are not."""
    for name, stack in vars(module).pop("_stacks", {}).items():
        vars(module).pop("_apply", None)
        # It has the hooks below.
        vars(module)["_stores_parts"] = True
        _state_dict.attach(module, name, stack.parameter)


# A module of experts has another library's class, so it migrates when one of these first runs.


def _apply(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    migrate(module)
    return module._apply(*args, **kwargs)  # type: ignore[no-untyped-call]


def _save(module: torch.nn.Module, *args: Any) -> None:
    migrate(module)
    _state_dict._save(module, *args)


def _load(module: torch.nn.Module, *args: Any) -> None:
    migrate(module)
    _state_dict._load(module, *args)
