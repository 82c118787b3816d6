"""Takes every job through its phases, with one collective a phase for all of them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfbyte import _backend
from halfbyte.optim._method import Method
from halfbyte.optim._parameters import Member
from halfbyte.optim._shards import Shard, is_distributed, local
from halfbyte.optim._state import State
from halfbyte.optim._tensor.avalanche import Avalanche
from halfbyte.optim._tensor.job import AdamW, Job
from halfbyte.optim._tensor.muon import Muon, apply_together

JOBS = {"avalanche": Avalanche, "muon": Muon, "adamw": AdamW}


class Empty(Job):
    """The step of a parameter without values."""

    def apply(self) -> None:
        pass


def job_for(shard: Shard, method: Method, state: State, number: int, scale: float) -> Job:
    kind = JOBS[method.rule] if shard.member.tensor.numel() else Empty
    job = kind(shard, method, state, number, scale)
    if isinstance(job, Avalanche) and _backend.of(job.weights.device) == "triton":
        from halfbyte._triton.avalanche import Fused

        return Fused(shard, method, state, number, scale) if Fused.suits(job) else job
    return job


def with_gradients(members: list[Member]) -> list[bool]:
    """Whether any rank has a gradient for each parameter. All must agree on what is stepped."""
    present = [member.tensor.grad is not None for member in members]
    by_group = defaultdict(list)
    for index, member in enumerate(members):
        if is_distributed(member.tensor):
            by_group[Shard.of(member).group].append(index)
    for group, indices in by_group.items():
        if group is not None:
            device = local(members[indices[0]].tensor).device
            counts = torch.tensor([float(present[index]) for index in indices], device=device)
            dist.all_reduce(counts, group=group)
            for index, count in zip(indices, counts.tolist(), strict=True):
                present[index] = count > 0
    return present


@torch.no_grad()
def take(jobs: list[Job], replicas: Any) -> None:
    """`replicas` is the group whose ranks all hold the unsharded parameters, if it is known."""
    _add_up(jobs, lambda job: job.measure())
    _add_up(jobs, lambda job: job.prepare())
    divided = defaultdict(list)
    for job in jobs:
        if isinstance(job, Muon) and job.shard.splits_matrix:
            divided[job.shard.group, True].append(job)
        elif (
            isinstance(job, Muon)
            and replicas
            and len(job.own) == job.sides[0] * job.sides[1]
            and job.shard.group is None
        ):
            divided[replicas, False].append(job)
        else:
            job.apply()
            job.has_moved = True
    for (group, _), matrices in divided.items():
        apply_together(matrices, group)


def count(jobs: list[Job]) -> list[bool]:
    """Counts the steps that were due, and says which were. This waits for the device, once."""
    if not jobs:
        return []
    torch._foreach_add_([job.state["step"] for job in jobs], [job.is_due for job in jobs])
    return torch.stack([job.is_due.to(jobs[0].weights.device) for job in jobs]).tolist()


def _add_up(jobs: list[Job], phase: Callable[[Job], list[Tensor]]) -> None:
    by_group: dict[Any, list[Tensor]] = defaultdict(list)
    for job in jobs:
        by_group[job.shard.group] += phase(job)
    for group, tensors in by_group.items():
        if group is not None and tensors:
            joined = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(joined, group=group)
            sums = torch.split(joined, [tensor.numel() for tensor in tensors])
            torch._foreach_copy_(
                tensors, [s.view(t.shape) for s, t in zip(sums, tensors, strict=True)]
            )
