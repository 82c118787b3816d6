"""What halfbyte's optimizers share: the step, and exact saving and loading."""

import contextlib
import itertools
import math
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar, overload

import torch
from torch import nn

from halfbyte import _arguments, _backend, _cpu, _native
from halfbyte._tensors import lend
from halfbyte.optim import (
    _adamw_state,
    _backward,
    _foreign,
    _interrupts,
    _parameters,
    _saved,
    _settings,
    _shards,
    _state,
)
from halfbyte.optim._method import Method
from halfbyte.optim._parameters import Member, Parameters, Sides
from halfbyte.optim._settings import Group
from halfbyte.optim._shards import Shard
from halfbyte.optim._state import State
from halfbyte.optim._tensor import step as tensor_step
from halfbyte.optim._tensor.job import Job
from halfbyte.optim._tensor.known import KnownJobs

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
    keys: list[str]
    buffers: list[object]


class Optimizer(torch.optim.Optimizer):
    """An optimizer that steps all plain CPU tensors in one call to the core, and others in PyTorch.

    A subclass supplies `_method`.
    """

    # The process group whose ranks all take the same steps, if it is known.
    _replicas: Any = None
    _foreign_keys: ClassVar[dict[str, _foreign.Foreign]]
    # Only with `in_backward`. A copy has none, and takes the same steps in `step`.
    _hooks: _backward.Hooks | None = None

    def __init__(self, params: Parameters, defaults: Group, in_backward: bool) -> None:
        defaults = defaults | {"kind": None, "format_version": _saved.FORMAT_VERSION}
        self._checked_method(defaults)
        self._lock = threading.RLock()
        self._known_jobs = KnownJobs()
        # Muon regroups its parameters, but AdamW's state lists them as they were given.
        self._given: list[torch.Tensor] = []
        if _arguments.flag("in_backward", in_backward):
            self._hooks = _backward.Hooks(self._step_in_backward)
        groups: Any = [{"params": params}] if isinstance(params, nn.Module) else params
        if isinstance(groups, set):
            groups = [{"params": groups}]
        super().__init__(groups, defaults)
        if not any(group["params"] for group in self.param_groups):
            raise ValueError("the optimizer got no parameters")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_given": self._given}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_lock", threading.RLock())
        self._known_jobs = KnownJobs()
        vars(self).setdefault("_given", [p for group in self.param_groups for p in group["params"]])

    @contextlib.contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Keeps other threads and Ctrl-C out."""
        with self._lock, _interrupts.deferred():
            yield

    def _method(self, group: Group) -> Method:
        """The update rule that a group's settings describe. Raises ValueError for bad ones."""
        raise NotImplementedError

    def _checked_method(self, group: Group) -> Method:
        _foreign.refuse_switches(group)
        _arguments.choice("kind", group["kind"], _parameters.KINDS)
        return self._method(group)

    def _specialized(self, method: Method, group: Group, member: Member) -> Method:
        """The group's method, adjusted to one of its parameters."""
        return method

    def _members(self, groups: list[Group]) -> Iterator[tuple[Member, Method]]:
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
        given = param_group["params"]
        first = len(self.param_groups)
        _foreign.refuse_keys(param_group, self._foreign_keys)
        expanded = _parameters.expand(param_group, first)
        try:
            for group in self._divided(expanded, given if isinstance(given, nn.Module) else None):
                super().add_param_group(group)
            for member, method in self._members(self.param_groups[first:]):
                _shards.refuse_flat(member)
                _state.layout(method, member)
            _backward.release(expanded["params"])
            for position in range(first, len(self.param_groups)) if self._hooks else []:
                self._attach_hooks(position)
        except Exception:
            del self.param_groups[first:]
            raise
        self._given += expanded["params"]

    def _attach_hooks(self, position: int) -> None:
        assert self._hooks is not None
        for member in _parameters.members(self.param_groups[position], position):
            self._hooks.attach(member, position)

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
        alone, with a warning. Bad settings and tensors are refused before anything changes.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups = self.param_groups if lr is None else [g | {"lr": lr} for g in self.param_groups]
        scale = _arguments.number("scale", scale)
        if not 0 < scale < math.inf:
            raise ValueError(f"scale is {scale}, but must be finite and above 0")
        with self._exclusive():
            if self._hooks:
                if lr is not None or scale != 1:
                    raise ValueError(
                        "with in_backward=True the step is over before step() gets lr or scale; "
                        "set each group's lr before the backward pass, and do not scale the loss"
                    )
                self._hooks.end_step()
            members = list(self._members(groups))
            has_gradient = tensor_step.with_gradients([member for member, _ in members])
            self._take(dict(itertools.compress(enumerate(members), has_gradient)), scale)
        return loss

    def _step_in_backward(self, position: int, index: int) -> None:
        with self._exclusive():
            group = self.param_groups[position]
            member = _parameters.member(group, position, index)
            method = self._specialized(self._checked_method(group), group, member)
            number = index + sum(len(earlier["params"]) for earlier in self.param_groups[:position])
            self._take({number: (member, method)}, scale=1.0)

    def _take(self, members: dict[int, tuple[Member, Method]], scale: float) -> None:
        """Steps members, whose numbers among all decide their random bits."""
        requests, numbered_jobs, stepping = self._planned(members, scale)
        jobs = list(numbered_jobs.values())
        batches = tensor_step.batched(jobs, self._replicas)
        moved = _native.step(_cpu.current(borrow=False), requests, scale) if requests else []
        try:
            tensor_step.take(jobs, batches, self._replicas)
        finally:
            # A device may run out of memory after some parameters have moved.
            done = [batch for batch in batches if batch.has_moved]
            stepping += [(job.shard.member, job.state) for batch in done for job in batch.jobs]
            moved += tensor_step.count(done)
            self._known_jobs.keep(numbered_jobs, members)
            self._record(stepping, moved)

    def _planned(
        self, members: dict[int, tuple[Member, Method]], scale: float
    ) -> tuple[list[Request], dict[int, Job], list[tuple[Member, State]]]:
        """The steps for the core and for PyTorch, and the states of the former."""
        requests = []
        jobs = {}
        native_states = []
        is_native = _backend.is_cpu_native()
        for number, (member, method) in members.items():
            tensor = member.tensor
            state = self.state.get(member.tensor, {})
            is_shared_out = self._replicas and method.rule == "muon"
            takes_core = is_native and tensor.is_cpu and not is_shared_out
            # In a small model, the checks that this spares would cost a tenth of the step.
            is_usual = _shards.is_usual(tensor)
            if is_usual and not takes_core:
                known = self._known_jobs.find(number, member, method, state, scale)
                if known is not None:
                    jobs[number] = known
                    continue
            is_usual = is_usual and _state.fits(state, method, member)
            if not is_usual:
                shard = Shard.of(member)
                _shards.check_steppable(member)
                state = _state.fitted(state, method, shard)
            if not takes_core or not is_usual and _shards.is_distributed(tensor):
                shard = Shard.of(member)
                _state.check_sizes(state, method, shard)
                jobs[number] = tensor_step.job_for(shard, method, state, number, scale)
                continue
            assert tensor.grad is not None
            capsules = lend(tensor), lend(tensor.grad), list(state), list(map(lend, state.values()))
            requests.append(Request(member.name, number, method.native, member.sides, *capsules))
            native_states.append((member, state))
        return requests, jobs, native_states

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
                stacklevel=5,
            )

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if self._hooks:
            self._hooks.start_over()

    def reset_states(self) -> None:
        """Forgets all moments and step counts, as if the optimizer were new."""
        with self._exclusive():
            self.state.clear()

    def import_state(self, state_dict: Mapping[str, Any]) -> None:
        """Continues from the `state_dict()` of torch's Adam or AdamW, with our own settings.

        Parameters are matched by name if it has this optimizer's names, and else by their order.
        """
        with self._exclusive():
            members = {member.tensor: (member, m) for member, m in self._members(self.param_groups)}
            given = [members[tensor] for tensor in self._given]
            entries = _adamw_state.matched(state_dict, [member for member, _ in given])
            states = {
                member.tensor: _adamw_state.converted(saved, method, member)
                for (member, method), saved in zip(given, entries, strict=True)
                if saved and saved.moments and member.tensor.numel()
            }
            self.state.clear()
            self.state.update(states)

    def state_nbytes(self) -> int:
        """The bytes of this rank's state, which a parameter gets at its first step."""
        return sum(tensor.nbytes for state in self.state.values() for tensor in state.values())

    def state_dict(self) -> dict[str, Any]:
        """The state and settings, in types that `torch.load(weights_only=True)` reads.

        The buffers of sharded parameters are DTensors, and every rank must call this.
        """

        def describe(_: object, saved: dict[str, Any]) -> None:
            for group, current in zip(saved["param_groups"], self.param_groups, strict=True):
                group.update(_settings.plain(group), param_shapes=_parameters.shapes(current))
            keys = [key for group in saved["param_groups"] for key in group["params"]]
            for key, (member, method) in zip(keys, self._members(self.param_groups), strict=True):
                # A distributed checkpoint must list even the state of what has had no gradient.
                is_listed = member.tensor.requires_grad or key in saved["state"]
                if is_listed and _shards.is_distributed(member.tensor):
                    own_state = saved["state"].get(key, {})
                    saved["state"][key] = _state.published(own_state, method, Shard.of(member))

        with self._lock, self.register_state_dict_post_hook(describe, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores a saved state exactly, or raises ValueError and changes nothing."""
        states: dict[torch.Tensor, State] = {}

        # torch would cast every buffer to its parameter's type, so the buffers go around it.
        def take(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups = _saved.groups(saved, self)
            states.update(self._restored_states(saved["state"], groups))
            current = [group | {"format_version": _saved.FORMAT_VERSION} for group in groups]
            return saved | {"param_groups": current, "state": {}}

        with (
            self._exclusive(),
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(states), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    def _restored_states(
        self, saved: dict[Any, State], groups: list[Group]
    ) -> dict[torch.Tensor, State]:
        keys = [key for group in groups for key in group["params"]]
        if strays := saved.keys() - set(keys):
            raise ValueError(f"the saved state has entries for no parameter: {list(strays)}")
        pairs = zip(groups, self.param_groups, strict=True)
        members = self._members([group | {"params": current["params"]} for group, current in pairs])
        versions = [group["format_version"] for group in groups for _ in group["params"]]
        return {
            member.tensor: _state.restored(
                _saved.upgraded(saved[key], version, method, member), method, Shard.of(member)
            )
            for key, version, (member, method) in zip(keys, versions, members, strict=True)
            if saved.get(key)
        }
