"""Turns the state of `torch.optim.AdamW` into ours."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfbyte.optim import _state
from halfbyte.optim._method import Method
from halfbyte.optim._parameters import Member
from halfbyte.optim._shards import Shard, is_distributed
from halfbyte.optim._state import State
from halfbyte.optim._tensor.avalanche import root
from halfbyte.optim._tensor.muon import Muon
from halfbyte.optim._tensor.rounding import Momentum

_KEYS = {"step", "exp_avg", "exp_avg_sq"}


class Saved(NamedTuple):
    """One parameter's entry, which is empty if it never had a gradient, and its group's betas."""

    moments: Mapping[str, Any]
    betas: tuple[float, float]


def matched(state_dict: Mapping[str, Any], members: list[Member]) -> list[Saved | None]:
    """Each member's entry: by name where the state has our names, and else in order."""
    groups = state_dict.get("param_groups", [{}])
    is_adam = "state" in state_dict and all("betas" in group for group in groups)
    if not is_adam or not all(entry.keys() >= _KEYS for entry in state_dict["state"].values()):
        raise ValueError(
            "import_state takes the state_dict() of torch's Adam or AdamW; "
            "give one of halfbyte's to load_state_dict"
        )
    entries = [
        Saved(state_dict["state"].get(key, {}), group["betas"])
        for group in groups
        for key in group["params"]
    ]
    names = [name for group in groups for name in group.get("param_names", [])]
    our_names = [member.name for member in members]
    if names and len(set(our_names)) == len(members) and set(names) <= set(our_names):
        by_name = dict(zip(names, entries, strict=True))
        return [by_name.get(name) for name in our_names]
    if len(entries) == len(members):
        return list(entries)
    trained = [member.tensor for member in members if member.tensor.requires_grad]
    if len(entries) != len(trained):
        raise ValueError(
            f"the saved state has {len(entries)} parameters, but this optimizer trains "
            f"{len(trained)}; give it the parameters that AdamW had, in the same order"
        )
    by_tensor = dict(zip(trained, entries, strict=True))
    return [by_tensor.get(member.tensor) for member in members]


@torch.no_grad()
def converted(saved: Saved, method: Method, member: Member) -> State:
    """This rank's part of the state whose moments have the same means as AdamW's."""
    steps = int(saved.moments["step"])
    mean = _unbiased(saved.moments["exp_avg"], saved.betas[0], steps, member)
    square = _unbiased(saved.moments["exp_avg_sq"], saved.betas[1], steps, member)
    whole = Shard.of(member._replace(tensor=torch.empty_like(mean)))
    state = _state.fitted({}, method, whole)
    if method.rule == "muon":
        _fill_muon(state, method, whole, mean * (1 - method.settings["momentum"] ** steps))
    else:
        beta1, beta2 = method.settings["betas"]
        fill = _fill_adamw if method.rule == "adamw" else _fill_avalanche
        fill(state, method, member, mean * (1 - beta1**steps), square * (1 - beta2**steps))
    state["step"].fill_(steps)
    return _state.restored(state, method, Shard.of(member))


def _unbiased(average: Any, decay: float, steps: int, member: Member) -> Tensor:
    if average.shape != member.tensor.shape:
        raise ValueError(
            f"the saved state does not fit {member.name}: it is for shape {tuple(average.shape)}, "
            f"not {tuple(member.tensor.shape)}; give this optimizer the parameters that AdamW had, "
            "in the same order"
        )
    whole: Tensor = average.full_tensor() if is_distributed(average) else average
    if not whole.isfinite().all():
        raise ValueError(f"the saved moments of {member.name} are NaN or infinite; start afresh")
    return whole.float().contiguous() / ((1 - float(decay) ** steps) or 1.0)


def _fill_adamw(state: State, _: Method, __: Member, momentum: Tensor, variance: Tensor) -> None:
    state["momentum"].copy_(momentum.flatten())
    state["variance"].copy_(variance.flatten())


def _fill_avalanche(
    state: State, method: Method, member: Member, momentum: Tensor, variance: Tensor
) -> None:
    if "variance" in state:
        state["variance"].copy_(variance.flatten())
        units = root(variance)
    else:
        assert isinstance(member.sides, tuple)
        variance = variance.view(member.sides)
        rows, columns = variance.mean(2, keepdim=True), variance.mean(1, keepdim=True)
        state["rows"].copy_(rows.flatten())
        state["columns"].copy_(columns.flatten())
        momentum = momentum.view(member.sides)
        blocks_span_rows = member.sides[2] % method.block
        units = root(columns) * root(rows) if blocks_span_rows else root(columns)
    if "codes" not in state:
        return
    stored = momentum if method.settings["rule"] == "original" else momentum / units
    padded = torch.nn.functional.pad(stored.flatten(), (0, -stored.numel() % method.block))
    is_due = padded.new_ones((), dtype=torch.bool)
    Momentum(state, method.block, 0).write(range(len(padded)), padded, None, is_due)


def _fill_muon(state: State, method: Method, whole: Shard, momentum: Tensor) -> None:
    """Feeds zero momentum the gradient that makes it `momentum`, which also rounds it."""
    whole.member.tensor.grad = momentum / (1 - method.settings["momentum"])
    job = Muon(whole, method, state, number=0, scale=1.0)
    job.measure()
    for matrices in job.runs():
        job.advance(matrices)
        job.write(*job.pending)
