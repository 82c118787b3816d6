"""Muon, with each matrix orthogonalized on one rank."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfbyte import _native
from halfbyte.optim._tensor.job import Job
from halfbyte.optim._tensor.rounding import Momentum, flush, put

NORM_EPSILON = 1e-7


def iteration_type(device: torch.device) -> torch.dtype:
    """Most CPUs only emulate bf16."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def orthogonalized(matrix: Tensor, steps: int, coefficients: str) -> Tensor:
    """The Newton-Schulz iteration on f32 matrices."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if is_tall else matrix
    # Dividing by the largest value first keeps the norm from overflowing.
    largest = x.abs().amax((-2, -1), keepdim=True).clamp(min=1.0)
    x = x / largest
    x = x / (torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True) + NORM_EPSILON / largest)
    x = x.to(iteration_type(x.device)).reshape(-1, *x.shape[-2:])
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        for a, b, c in _native.polynomials(coefficients, steps):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.mT if is_tall else x).float().reshape(matrix.shape)


class Muon(Job):
    @property
    def sides(self) -> tuple[int, int]:
        sides = self.shard.member.sides
        assert not isinstance(sides, int)
        return sides[1:]

    def prepare(self) -> list[Tensor]:
        self.edges = {}
        if "codes" not in self.state or not self.shard.splits_matrix:
            return []
        flat = self.gradient.reshape(-1)
        return self.share_edges(lambda values: self.advanced(flat, values, 0)[0])

    def apply(self) -> None:
        """Steps the matrices that this rank holds whole."""
        size = math.prod(self.sides)
        for start in range(self.own.start, self.own.stop, size):
            matrix = range(start, start + size)
            self.move(self.update(self.direction(matrix)), matrix)

    def packed(self, base: int) -> Momentum:
        """The momentum of the matrix that starts at `base`. Each starts a new block."""
        size = math.prod(self.sides)
        first = self.own.start // self.block * self.block
        if not self.shard.splits_matrix:
            first = (self.own.start - base) // size * (-(-size // self.block) * self.block)
        return Momentum(self.state, self.block, first, self.settings["momentum_bits"])

    def advanced(self, flat: Tensor, values: range, base: int) -> tuple[Tensor, Tensor]:
        """The new momentum, and the direction."""
        keep = self.settings["momentum"]
        fresh = self.part(flat, values).float() * ((1 - keep) / self.scale)
        if "codes" in self.state:
            old = self.packed(base).read(range(values.start - base, values.stop - base))
        else:
            old = self.part(self.state["momentum"], values)
        momentum = flush(keep * old + fresh)
        return momentum, keep * momentum + fresh if self.settings["nesterov"] else momentum

    def direction(self, own: range) -> Tensor:
        """Moves the momentum on, for this rank's part of one matrix."""
        base, flat = own.start - own.start % math.prod(self.sides), self.gradient.reshape(-1)
        direction = self.zeros(len(own))
        for inner in self.chunks(range(own.start - base, own.stop - base)):
            values = range(base + inner.start, base + inner.stop)
            momentum, direction[values.start - own.start : values.stop - own.start] = self.advanced(
                flat, values, base
            )
            if "codes" in self.state:
                self.store(self.packed(base), inner, momentum, is_random=False)
            else:
                put(self.part(self.state["momentum"], values), momentum, self.is_due)
        return direction

    def update(self, direction: Tensor) -> Tensor:
        """A whole matrix's step, from its direction."""
        settings, matrix = self.settings, direction.view(self.sides)
        matrix = matrix.mT if settings["transposed"] else matrix

        def adjusted(part: Tensor) -> Tensor:
            outputs, inputs = part.shape
            is_original = settings["adjust_lr"] == "original"
            factor = (
                max(1, outputs / inputs) ** 0.5 if is_original else 0.2 * max(part.shape) ** 0.5
            )
            result: Tensor = (
                orthogonalized(part, settings["ns_steps"], settings["coefficients"]) * factor
            )
            return result

        parts = settings["split"] or [len(matrix)]
        update = torch.cat([adjusted(part) for part in torch.split(matrix, parts)])
        if len(parts) > 1 and settings["match_joint_norm"]:
            update *= adjusted(matrix).norm() / update.norm().clamp(min=1e-30)
        update *= settings["lr"]
        return (update.mT if settings["transposed"] else update).flatten()

    def move(self, update: Tensor, own: range) -> None:
        self.descend(lambda chunk: update[chunk.start - own.start : chunk.stop - own.start], own)


def apply_together(jobs: list[Muon], group: Any) -> None:
    """Steps matrices in rounds of one for each rank. Like sizes share a round, so none waits."""
    ranks = dist.get_world_size(group)
    jobs = sorted(jobs, key=lambda job: math.prod(job.sides) * min(job.sides), reverse=True)
    for first in range(0, len(jobs), ranks):
        take_round = _sharded_round if jobs[0].shard.splits_matrix else _replicated_round
        take_round(jobs[first : first + ranks], group, dist.get_rank(group), ranks)


def _sharded_round(jobs: list[Muon], group: Any, rank: int, ranks: int) -> None:
    """Job `i` goes to rank `i` in pieces, and its update comes back in the same pieces."""
    mine = jobs[rank] if rank < len(jobs) else None
    held = [len(job.own) for job in jobs] + [0] * (ranks - len(jobs))
    owned = [len(mine.shard.values(other)) if mine else 0 for other in range(ranks)]
    dtype = iteration_type(jobs[0].weights.device)
    pieces = torch.cat([job.direction(job.own).to(dtype) for job in jobs])
    whole = pieces.new_empty(sum(owned))
    dist.all_to_all_single(whole, pieces, owned, held, group)
    whole = mine.update(whole.float()).to(dtype) if mine else whole
    dist.all_to_all_single(pieces, whole, held, owned, group)
    for job, update in zip(jobs, torch.split(pieces, held), strict=False):
        job.move(update, job.own)


def _replicated_round(jobs: list[Muon], group: Any, rank: int, ranks: int) -> None:
    """Every rank has every direction, so only the updates travel."""
    updates = [job.direction(job.own) for job in jobs]
    if rank < len(jobs):
        updates[rank] = jobs[rank].update(updates[rank])
    for owner, (job, update) in enumerate(zip(jobs, updates, strict=True)):
        dist.broadcast(update, dist.get_global_rank(group, owner), group)
        job.move(update, job.own)
