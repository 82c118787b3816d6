"""Steps small parameters of one shape as one, so that each of PyTorch's launches serves all."""

import copy
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from halfbyte.optim._state import State
from halfbyte.optim._tensor import job as job_module
from halfbyte.optim._tensor.job import Batch, Job

Item = TypeVar("Item")


class Stacked(Batch):
    """Runs the first job's code under `vmap`, on stacked copies of every job's tensors."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs

    def apply(self) -> None:
        jobs = self.jobs
        weights = torch.stack([job.weights for job in jobs])
        gradients = torch.stack([job.gradient for job in jobs])
        states = {key: torch.stack([job.state[key] for job in jobs]) for key in jobs[0].state}
        origins = torch.tensor([job.origin for job in jobs], device="cpu")
        origins = origins.to(weights.device, non_blocking=True)
        self.is_due = torch.vmap(self._step)(weights, gradients, states, origins)
        torch._foreach_copy_([job.weights for job in jobs], weights.unbind())
        for key in states.keys() - {"step"}:
            torch._foreach_copy_([job.state[key] for job in jobs], states[key].unbind())

    def _step(self, weights: Tensor, gradient: Tensor, state: State, origin: Tensor) -> Tensor:
        job = copy.copy(self.jobs[0])
        job.weights = weights
        job.gradient = gradient
        job.state = state
        job.origin = origin
        job.measure()
        job.prepare()
        job.apply()
        return job.is_due


def batched(jobs: list[Job], alone: Container[Job]) -> list[Batch]:
    """Jobs that exchange anything with other ranks stay as they are."""
    batches: list[Batch] = []
    alike = defaultdict(list)
    for job in jobs:
        if job in alone or job.shard.group is not None or not job.local_range:
            batches.append(job)
        else:
            alike[likeness(job), job.weights.shape].append(job)
    for members in alike.values():
        for run in runs(members, job_module.BATCH_VALUES // len(members[0].local_range)):
            batches.append(Stacked(run) if len(run) > 1 else run[0])
    return batches


def likeness(job: Job) -> Hashable:
    """Equal for jobs that do the same to tensors of the same sides and types."""
    types = job.weights.dtype, job.gradient.dtype
    return job.rule, job.shard.member.sides, types, repr(job.settings)


def runs(items: list[Item], longest: int) -> Iterator[list[Item]]:
    longest = max(1, longest)
    return (items[start : start + longest] for start in range(0, len(items), longest))
