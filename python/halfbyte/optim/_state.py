"""A parameter's state: its step count and the buffers that its method asks for."""

from collections.abc import Mapping
from typing import Any

import torch

from halfbyte.optim._method import Method
from halfbyte.optim._parameters import Member
from halfbyte.optim._shards import Shard, local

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


def _own_layout(method: Method, shard: Shard) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """The layout of this rank's part."""
    case = shard.member.sides, shard.rank, *shard.cuts
    if case not in method.layouts:
        method.layouts[case] = {
            key: (dtype, tuple(len(shard.window(method, key, n, shard.rank)) for n in shape))
            for key, (dtype, shape) in layout(method, shard.member).items()
        }
    known: dict[str, tuple[torch.dtype, tuple[int, ...]]] = method.layouts[case]
    return known


def _misfit(member: Member) -> ValueError:
    return ValueError(
        f"cannot step {member.name}: its state does not fit the group's settings; "
        "restore them, or call reset_states()"
    )


def fits(state: State, method: Method, member: Member) -> bool:
    """Whether the state has the method's buffers, on the parameter's device."""
    wanted = method.buffers(member.sides).keys() if len(state) > 1 else None
    return state.keys() - {"step"} == wanted and state["step"].device == member.tensor.device


def fitted(state: State, method: Method, shard: Shard) -> State:
    """The state to step from, on the parameter's device. New buffers are zeros, and `state` itself
    is left as it is."""
    member = shard.member
    device = local(shard.member.tensor).device
    if fits(state, method, member):
        return state
    wanted = _own_layout(method, shard)
    if state and not _only_momentum_differs(set(state), set(wanted)):
        raise _misfit(member)
    return {
        key: state[key].to(device)
        if key in state
        else torch.zeros(shape, dtype=dtype, device=device)
        for key, (dtype, shape) in wanted.items()
    }


def check_sizes(state: State, method: Method, shard: Shard) -> None:
    """Kernels take the buffers by their addresses, so nothing later would notice a misfit."""
    device = state["step"].device
    for key, (dtype, shape) in _own_layout(method, shard).items():
        buffer = state[key]
        if buffer.dtype is not dtype or buffer.shape != shape or buffer.device != device:
            raise _misfit(shard.member)


def published(state: State, method: Method, shard: Shard) -> State:
    """A sharded parameter's state, with the keys and shapes that it has on one process."""
    buffers = fitted(state, method, shard)
    return {
        key: shard.published(method, key, buffers[key], *shape) if shape else buffers[key]
        for key, (_, shape) in layout(method, shard.member).items()
    }


def restored(saved: Mapping[str, Any], method: Method, shard: Shard) -> State:
    """A checked copy of this rank's part of a saved state."""
    member = shard.member
    wanted = layout(method, shard.member)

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
        buffer = shard.taken(method, key, value) if shape else local(value)
        device = local(member.tensor).device
        state[key] = buffer.detach().to(device, copy=True, memory_format=torch.contiguous_format)
    is_sound = (
        buffer.isfinite().all() & (key in _SIGNED or (buffer >= 0).all())
        for key, buffer in state.items()
    )
    for key, verdict in zip(state, shard.agreed(torch.stack(list(is_sound))), strict=True):
        if not verdict:
            raise refuse(f"`{key}` holds negative, NaN or infinite values")
    return state
