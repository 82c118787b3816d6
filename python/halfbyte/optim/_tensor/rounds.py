"""Divides Muon's matrices among ranks, so that each is orthogonalized on one."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Protocol, cast

import torch
import torch.distributed as dist
from torch import Tensor

from halfbyte.optim._tensor import iteration
from halfbyte.optim._tensor.job import Batch, Job
from halfbyte.optim._tensor.muon import Muon


class Matrix(Protocol):
    """A batch of one job, in PyTorch or in Triton."""

    jobs: Sequence[Muon]

    def advance(self) -> Tensor: ...

    def move(self, updates: Tensor) -> None: ...


def group_of(job: Job, replicas: Any) -> Any:
    """The ranks that take a round together for this job, if any."""
    if not isinstance(job, Muon):
        return None
    if job.shard.splits_matrix:
        return job.shard.group
    is_one_matrix = job.shard.group is None and len(job.local_range) == math.prod(job.sides)
    return replicas if is_one_matrix else None


def take(batches: list[Batch], replicas: Any) -> None:
    """Steps matrices in rounds of one for each rank. Like sizes share a round, so none waits."""
    by_group = defaultdict(list)
    for matrix in cast(list[Matrix], batches):
        [job] = matrix.jobs
        by_group[group_of(job, replicas), job.shard.splits_matrix].append(matrix)
    for (group, is_sharded), matrices in by_group.items():
        ranks = dist.get_world_size(group)
        take_round = _sharded_round if is_sharded else _replicated_round
        matrices.sort(key=_cost, reverse=True)
        for first in range(0, len(matrices), ranks):
            take_round(matrices[first : first + ranks], group, dist.get_rank(group), ranks)


def _cost(matrix: Matrix) -> int:
    sides = matrix.jobs[0].sides
    return math.prod(sides) * min(sides)


def _sharded_round(matrices: list[Matrix], group: Any, rank: int, ranks: int) -> None:
    """Matrix `i` goes to rank `i` in pieces, and its update comes back in the same pieces."""
    jobs = [matrix.jobs[0] for matrix in matrices]
    mine = jobs[rank] if rank < len(jobs) else None
    held = [len(job.local_range) for job in jobs] + [0] * (ranks - len(jobs))
    owned = [len(mine.shard.values(other)) if mine else 0 for other in range(ranks)]
    pieces = torch.cat([matrix.advance().flatten() for matrix in matrices])
    whole = pieces.new_empty(sum(owned))
    dist.all_to_all_single(whole, pieces, owned, held, group)
    if mine:
        whole = iteration.updates(whole.view(1, *mine.sides), mine.settings).flatten()
    dist.all_to_all_single(pieces, whole, held, owned, group)
    for matrix, update in zip(matrices, torch.split(pieces, held), strict=False):
        matrix.move(update)


def _replicated_round(matrices: list[Matrix], group: Any, rank: int, ranks: int) -> None:
    """Every rank has every direction, so only the updates travel."""
    directions = [matrix.advance() for matrix in matrices]
    # Without Nesterov's term, a direction may be the momentum itself.
    updates = [torch.empty_like(direction) for direction in directions]
    if rank < len(matrices):
        settings = matrices[rank].jobs[0].settings
        updates[rank] = iteration.updates(directions[rank], settings).contiguous()
    for owner, (matrix, update) in enumerate(zip(matrices, updates, strict=True)):
        dist.broadcast(update, dist.get_global_rank(group, owner), group)
        matrix.move(update)
