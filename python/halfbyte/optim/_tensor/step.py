"""Takes every job through its phases, with one collective a phase for all of them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfbyte import _backend
from halfbyte.optim._method import Method
from halfbyte.optim._parameters import Member
from halfbyte.optim._shards import Shard, is_distributed, local
from halfbyte.optim._state import State
from halfbyte.optim._tensor import rounds, stacked
from halfbyte.optim._tensor.avalanche import Avalanche
from halfbyte.optim._tensor.job import AdamW, Batch, Job
from halfbyte.optim._tensor.muon import Muon

JOBS = {"avalanche": Avalanche, "muon": Muon, "adamw": AdamW}


class Empty(Job):
    """The step of a parameter without values."""

    def apply(self) -> None:
        pass


def job_for(shard: Shard, method: Method, state: State, number: int, scale: float) -> Job:
    kind = JOBS[method.rule] if shard.member.tensor.numel() else Empty
    return kind(shard, method, state, number, scale)


def batched(jobs: list[Job], replicas: Any) -> list[Batch]:
    """`replicas` is the group whose ranks all hold the unsharded parameters, if it is known."""
    by_device = defaultdict(list)
    for job in jobs:
        by_device[job.weights.device].append(job)
    alone = {job for job in jobs if rounds.group_of(job, replicas)}
    batches: list[Batch] = []
    for device, left in by_device.items():
        if _backend.of(device) == "triton":
            from halfbyte._triton import optimizers

            fused, left = optimizers.batched(left, alone)
            batches += fused
        for job in left:
            job.entry = None
        batches += stacked.batched(left, alone)
    return batches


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
def take(jobs: list[Job], batches: list[Batch], replicas: Any) -> None:
    """Ranks may batch differently, so whatever they exchange goes in the order of `jobs`."""
    for batch in batches:
        batch.measure()
    _add_up(jobs)
    for batch in batches:
        batch.prepare()
    _add_up(jobs)
    divided = {}
    for batch in batches:
        if rounds.group_of(batch.jobs[0], replicas):
            divided[batch.jobs[0]] = batch
        else:
            batch.apply()
            batch.has_moved = True
    rounds.take([divided[job] for job in jobs if job in divided], replicas)


def count(batches: list[Batch]) -> list[bool]:
    """Counts the steps that were due, and says which were."""
    by_device = defaultdict(list)
    for batch in batches:
        by_device[batch.is_due.device].append(batch)
    verdicts: dict[Job, bool] = {}
    for members in by_device.values():
        if uncounted := [batch for batch in members if not batch.counts_steps]:
            steps = [job.state["step"] for batch in uncounted for job in batch.jobs]
            torch._foreach_add_(steps, _flags(uncounted).long().unbind())
        jobs = [job for batch in members for job in batch.jobs]
        verdicts.update(zip(jobs, _verdicts(members), strict=True))
    return [verdicts[job] for batch in batches for job in batch.jobs]


def _verdicts(batches: list[Batch]) -> list[bool]:
    """Waits for their device, but not for the updates if every verdict was sent before them."""
    copies = [batch.early_verdicts for batch in batches if batch.early_verdicts]
    if len(copies) < len(batches):
        return _flags(batches).tolist()
    for _, arrival in copies:
        arrival.synchronize()
    return [verdict for flags, _ in copies for verdict in flags.tolist()]


def _flags(batches: list[Batch]) -> Tensor:
    return torch.cat([batch.is_due.view(-1) for batch in batches])


def _add_up(jobs: Sequence[Job]) -> None:
    by_group: dict[Any, list[Tensor]] = defaultdict(list)
    for job in jobs:
        if job.shard.group is not None:
            by_group[job.shard.group] += job.sums
            job.sums = ()
    for group, tensors in by_group.items():
        if tensors:
            joined = torch.cat([tensor.flatten() for tensor in tensors])
            dist.all_reduce(joined, group=group)
            sums = torch.split(joined, [tensor.numel() for tensor in tensors])
            torch._foreach_copy_(
                tensors, [s.view(t.shape) for s, t in zip(sums, tensors, strict=True)]
            )
