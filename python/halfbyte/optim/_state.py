"""A parameter's state: its step count and the buffers that its method asks for."""

from collections.abc import Mapping
from typing import Any

import torch

from halfbyte._native import Method
from halfbyte.optim._parameters import Member

State = dict[str, torch.Tensor]

_MOMENTUM = {"codes", "scales", "relative_scales", "residual"}
_SIGNED = {"momentum", "residual"}


def layout(method: Method, member: Member) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """Each buffer's type and shape."""
    try:
        buffers = method.buffers(member.sides).items()
    except ValueError as error:
        raise ValueError(f"{member.name} of shape {tuple(member.tensor.shape)}: {error}") from None
    return {"step": (torch.int64, ())} | {
        key: (getattr(torch, kind), (n,)) for key, (kind, n) in buffers
    }


def _only_momentum_differs(present: set[str], wanted: set[str]) -> bool:
    """Whether a scheduler has moved beta1 to or from zero, or nothing has changed."""
    fewer, more = sorted([present, wanted], key=len)
    is_avalanche = bool(fewer & {"rows", "variance"})
    return fewer == more or (is_avalanche and fewer == more - _MOMENTUM and len(more - fewer) > 1)


def fitted(state: State, method: Method, member: Member) -> State:
    """The state to step from. New buffers are zeros, and `state` itself is left as it is."""
    if len(state) > 1 and state.keys() - {"step"} == method.buffers(member.sides).keys():
        return state
    wanted = layout(method, member)
    if state and not _only_momentum_differs(set(state), set(wanted)):
        raise ValueError(
            f"cannot step {member.name}: its state does not fit the group's settings; "
            "restore them, or call reset_states()"
        )
    return {
        key: state[key] if key in state else torch.zeros(shape, dtype=dtype, device="cpu")
        for key, (dtype, shape) in wanted.items()
    }


def restored(saved: Mapping[str, Any], method: Method, member: Member) -> State:
    """A checked copy of a saved state."""
    wanted = layout(method, member)

    def refuse(problem: str) -> ValueError:
        return ValueError(
            f"the saved state does not fit {member.name} of shape {tuple(member.tensor.shape)}: "
            f"{problem}; load the state that was saved with this model"
        )

    if not _only_momentum_differs(set(saved), set(wanted)):
        raise refuse(f"it holds {sorted(saved)}, not {sorted(wanted)}")
    state = {}
    for key, (dtype, shape) in wanted.items():
        if key not in saved:
            continue
        value = saved[key]
        if not isinstance(value, torch.Tensor) or (value.dtype, value.shape) != (dtype, shape):
            raise refuse(f"`{key}` is not a {dtype} tensor of shape {shape}")
        if not value.isfinite().all() or (key not in _SIGNED and (value < 0).any()):
            raise refuse(f"`{key}` holds negative, NaN or infinite values")
        state[key] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return state
