"""Muon, with each matrix orthogonalized on one rank."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfbyte import _native
from halfbyte.optim._tensor.job import Job
from halfbyte.optim._tensor.outliers import Outliers
from halfbyte.optim._tensor.rounding import Momentum, flush, put

NORM_EPSILON = 1e-7


def iteration_type(device: torch.device) -> torch.dtype:
    """Most CPUs only emulate bf16."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def _without_autocast(tensor: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if tensor.is_meta else tensor.device.type, enabled=False)


def orthogonalized(matrix: Tensor, steps: int, coefficients: str) -> Tensor:
    """The Newton-Schulz iteration on f32 matrices."""
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    x = matrix.mT if is_tall else matrix
    # Dividing by the largest value first keeps the norm from overflowing.
    largest = x.abs().amax((-2, -1), keepdim=True).clamp(min=1.0)
    x = x / largest
    x = x / (torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True) + NORM_EPSILON / largest)
    x = x.to(iteration_type(x.device)).reshape(-1, *x.shape[-2:])
    with _without_autocast(x):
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

    def matrices(self) -> Iterator[range]:
        """The matrices that this rank holds whole."""
        size = math.prod(self.sides)
        return (range(start, start + size) for start in range(self.own.start, self.own.stop, size))

    def apply(self) -> None:
        for matrix in self.matrices():
            self.move(self.update(self.advance(matrix)), matrix)

    def advance(self, values: range) -> Tensor:
        """The direction for this rank's part of one matrix. The new momentum awaits `commit`."""
        keep = self.settings["momentum"]
        gain = (1 - keep) / self.scale
        fresh = self.part(self.gradient.reshape(-1), values).float() * gain
        momentum = flush(keep * self.read(values) + fresh)
        self.pending = values, momentum
        return keep * momentum + fresh if self.settings["nesterov"] else momentum

    def read(self, values: range) -> Tensor:
        if "codes" not in self.state:
            return self.part(self.state["momentum"], values)
        residual, within, outliers = self.packed(values)
        with _without_autocast(self.weights):
            return outliers.join(self.as_rows(residual.read(within))).flatten()

    def commit(self) -> None:
        """Stores the new momentum. Ranks that share a low-bit matrix must call this together."""
        values, momentum = self.pending
        del self.pending
        if "codes" not in self.state:
            put(self.part(self.state["momentum"], values), momentum, self.is_due)
            return
        residual, within, outliers = self.packed(values)
        with _without_autocast(self.weights):
            normalized = outliers.separate(self.as_rows(momentum), self.is_due).flatten()
        self.edges = {}
        if self.shard.splits_matrix:
            for edge in self.share_edges(lambda part: self.part(normalized, part)):
                self.add_up(edge)
        if within:
            self.store(residual, within, normalized, is_random=False)

    def packed(self, values: range) -> tuple[Momentum, range, Outliers]:
        """One matrix's codes, where `values` lie in the matrix, and what goes with the codes."""
        size = math.prod(self.sides)
        if self.shard.splits_matrix:
            index, count = 0, 1
            within = values
            first = self.own.start // self.block * self.block
        else:
            index, count = (values.start - self.own.start) // size, len(self.own) // size
            within = range(size)
            # Each matrix starts a new block.
            first = -index * (-(-size // self.block) * self.block)
        residual = Momentum(self.state, self.block, first, self.settings["momentum_bits"])
        return residual, within, Outliers(self.state, index, count, self.sides[0], self.add_up)

    def as_rows(self, values: Tensor) -> Tensor:
        return values.view(len(values) // self.sides[1], self.sides[1])

    def add_up(self, sums: Tensor) -> Tensor:
        if self.shard.splits_matrix:
            dist.all_reduce(sums, group=self.shard.group)
        return sums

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
        # The iteration needs the most memory, so nothing has changed if that ran out.
        self.commit()
        self.has_moved = True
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
    pieces = torch.cat([job.advance(job.own).to(dtype) for job in jobs])
    whole = pieces.new_empty(sum(owned))
    dist.all_to_all_single(whole, pieces, owned, held, group)
    whole = mine.update(whole.float()).to(dtype) if mine else whole
    dist.all_to_all_single(pieces, whole, held, owned, group)
    for job, update in zip(jobs, torch.split(pieces, held), strict=False):
        job.move(update, job.own)


def _replicated_round(jobs: list[Muon], group: Any, rank: int, ranks: int) -> None:
    """Every rank has every direction, so only the updates travel."""
    updates = [job.advance(job.own) for job in jobs]
    if rank < len(jobs):
        updates[rank] = jobs[rank].update(updates[rank])
    for owner, (job, update) in enumerate(zip(jobs, updates, strict=True)):
        dist.broadcast(update, dist.get_global_rank(group, owner), group)
        job.move(update, job.own)
