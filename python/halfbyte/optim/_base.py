"""What halfbyte's optimizers share: the native step, and exact saving and loading."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar, overload

import torch
from torch import nn

from halfbyte import _arguments, _cpu, _native
from halfbyte._tensors import lend
from halfbyte.optim import _parameters, _settings, _state
from halfbyte.optim._parameters import Member, Parameters, Sides
from halfbyte.optim._settings import Group
from halfbyte.optim._state import State

# The version of the saved state. Every earlier one must stay loadable.
FORMAT_VERSION = 1

Loss = TypeVar("Loss")
Rate = float | torch.Tensor


class Request(NamedTuple):
    """One parameter's part of a native step. Tensors are DLPack capsules."""

    name: str
    id: int
    method: _native.Method
    shape: Sides
    weights: object
    gradient: object
    state: list[tuple[str, object]]


class NativeOptimizer(torch.optim.Optimizer):
    """An optimizer whose step is one call into the core. A subclass supplies `_method`."""

    def __init__(self, params: Parameters, defaults: Group) -> None:
        defaults = defaults | {"kind": None, "format_version": FORMAT_VERSION}
        self._checked_method(defaults)
        groups: Any = [{"params": params}] if isinstance(params, nn.Module) else params
        if isinstance(groups, set):
            groups = [{"params": groups}]
        super().__init__(groups, defaults)
        if not any(group["params"] for group in self.param_groups):
            raise ValueError("the optimizer got no parameters")

    def _method(self, group: Group) -> _native.Method:
        """The update rule that a group's settings describe. Raises ValueError for bad ones."""
        raise NotImplementedError

    def _checked_method(self, group: Group) -> _native.Method:
        _settings.refuse_foreign(group)
        _arguments.choice("kind", group["kind"], _parameters.KINDS)
        return self._method(group)

    def _specialized(self, method: _native.Method, group: Group, member: Member) -> _native.Method:
        """The group's method, adjusted to one of its parameters."""
        return method

    def _members(self, groups: list[Group]) -> Iterator[tuple[Member, _native.Method]]:
        for position, group in enumerate(groups):
            method = self._checked_method(group)
            for member in _parameters.members(group, position):
                yield member, self._specialized(method, group, member)

    def _divided(self, group: Group, model: nn.Module | None) -> list[Group]:
        """The groups that a given one becomes."""
        return [group]

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group. Its `params` may be tensors, named tensors or a module."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a group must be a dict, not {type(param_group).__name__}")
        given, first = param_group["params"], len(self.param_groups)
        expanded = _parameters.expand(param_group, first)
        try:
            for group in self._divided(expanded, given if isinstance(given, nn.Module) else None):
                super().add_param_group(group)
            for member, method in self._members(self.param_groups[first:]):
                _state.layout(method, member)
        except Exception:
            del self.param_groups[first:]
            raise

    @overload
    def step(self, closure: None = None, lr: Rate | None = None, scale: Rate = 1.0) -> None: ...
    @overload
    def step(
        self, closure: Callable[[], Loss], lr: Rate | None = None, scale: Rate = 1.0
    ) -> Loss: ...
    def step(
        self, closure: Callable[[], Loss] | None = None, lr: Rate | None = None, scale: Rate = 1.0
    ) -> Loss | None:
        """Updates every parameter that has a gradient, and returns what `closure` does.

        `lr` replaces every group's rate for this step only. Gradients are divided by `scale` as
        they are read, and are never written. A parameter whose gradient is not finite is left
        alone, with a warning. Any error is raised before anything changes.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups = self.param_groups if lr is None else [g | {"lr": lr} for g in self.param_groups]
        requests, stepping = [], []
        for number, (member, method) in enumerate(self._members(groups)):
            tensor, gradient = member.tensor, member.tensor.grad
            if gradient is None:
                continue
            _parameters.check_steppable(member, gradient)
            state = _state.fitted(self.state.get(tensor, {}), method, member)
            buffers = [(key, lend(buffer)) for key, buffer in state.items()]
            capsules = lend(tensor), lend(gradient)
            requests.append(Request(member.name, number, method, member.sides, *capsules, buffers))
            stepping.append((member, state))

        moved = _native.step(
            _cpu.current(borrow=False), requests, _arguments.number("scale", scale)
        )
        self._record(stepping, moved)
        return loss

    def _record(self, stepping: list[tuple[Member, State]], moved: list[bool]) -> None:
        outcomes = list(zip(stepping, moved, strict=True))
        changed = {member.tensor: state for (member, state), has_moved in outcomes if has_moved}
        self.state.update(changed)
        # Autograd must notice if a graph that saved the old values is used again.
        torch.autograd.graph.increment_version(list(changed))
        if skipped := [member.name for (member, _), has_moved in outcomes if not has_moved]:
            warnings.warn(
                "skipped the step where the gradient is NaN, infinite or too large to square: "
                + ", ".join(skipped),
                RuntimeWarning,
                stacklevel=4,
            )

    def reset_states(self) -> None:
        """Forgets all moments and step counts, as if the optimizer were new."""
        self.state.clear()

    def state_nbytes(self) -> int:
        """The bytes of all tensors in the state, which a parameter gets at its first step."""
        return sum(tensor.nbytes for state in self.state.values() for tensor in state.values())

    def state_dict(self) -> dict[str, Any]:
        """The state and settings, in types that `torch.load(weights_only=True)` reads."""

        def describe(_: object, saved: dict[str, Any]) -> None:
            for group, own in zip(saved["param_groups"], self.param_groups, strict=True):
                group.update(_settings.plain(group), param_shapes=_parameters.shapes(own))

        with self.register_state_dict_post_hook(describe, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores a saved state exactly, or raises ValueError and changes nothing."""
        states: dict[torch.Tensor, State] = {}

        # torch would cast every buffer to its parameter's type, so the buffers go around it.
        def take(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            states.update(self._restored_states(saved))
            return saved | {"state": {}}

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(states), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    def _restored_states(self, saved: dict[str, Any]) -> dict[torch.Tensor, State]:
        groups = self._saved_groups(saved)
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        if strays := saved["state"].keys() - set(keys):
            raise ValueError(f"the saved state has entries for no parameter: {list(strays)}")
        return {
            member.tensor: _state.restored(saved["state"][key], method, member)
            for key, (member, method) in zip(keys, self._members(groups), strict=True)
            if saved["state"].get(key)
        }

    def _saved_groups(self, saved: dict[str, Any]) -> list[Group]:
        """The saved groups with this optimizer's tensors in them."""
        foreign = ValueError(f"this state was not saved by {type(self).__name__}")
        if not {"state", "param_groups"} <= saved.keys():
            raise foreign
        for group in saved["param_groups"]:
            if group.get("format_version", FORMAT_VERSION) not in range(1, FORMAT_VERSION + 1):
                version = group["format_version"]
                raise ValueError(f"the state has format version {version}; upgrade halfbyte")
            # torch adds `differentiable` to the defaults when it loads.
            if self.defaults.keys() - group.keys() - {"differentiable"}:
                raise foreign
        theirs, ours = (
            [len(g["params"]) for g in gs] for gs in [saved["param_groups"], self.param_groups]
        )
        if theirs != ours:
            raise ValueError(
                f"the saved groups have {theirs} parameters, but this optimizer's have {ours}; "
                "build it as the saved one was built"
            )
        pairs = list(zip(saved["param_groups"], self.param_groups, strict=True))
        for group, own in pairs:
            _parameters.check_same(group, own)
        return [group | {"params": own["params"]} for group, own in pairs]
