"""Muon's step. The matrices of a stack go through it several at a time."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from halfbyte.optim._tensor import iteration, job
from halfbyte.optim._tensor.iteration import without_autocast
from halfbyte.optim._tensor.job import Job
from halfbyte.optim._tensor.outliers import Outliers
from halfbyte.optim._tensor.rounding import Momentum, flush, put


class Muon(Job):
    @property
    def sides(self) -> tuple[int, int]:
        """Those of a whole matrix."""
        sides = self.shard.member.sides
        assert not isinstance(sides, int)
        return sides[1:]

    def runs(self) -> Iterator[range]:
        """The matrices that this rank holds whole, as many at a time as make a batch."""
        size = math.prod(self.sides)
        step = max(1, job.BATCH_VALUES // size) * size
        for start in range(self.local_range.start, self.local_range.stop, step):
            yield range(start, min(start + step, self.local_range.stop))

    def apply(self) -> None:
        for values in self.runs():
            self.move(iteration.updates(self.advance(values), self.settings))

    def advance(self, values: range | None = None) -> Tensor:
        """The directions of whole matrices, or of this rank's rows. The momentum awaits `move`."""
        values = self.local_range if values is None else values
        keep = self.settings["momentum"]
        gain = (1 - keep) / self.scale
        fresh = self.as_matrices(self.part(self.gradient.reshape(-1), values)).float() * gain
        momentum = flush(keep * self.read(values) + fresh)
        self.pending = values, momentum
        directions = keep * momentum + fresh if self.settings["nesterov"] else momentum
        return directions.to(iteration.iteration_type(directions.device))

    def move(self, updates: Tensor) -> None:
        """Ranks that share a low-bit matrix must call this together."""
        # The iteration needs the most memory, so nothing has changed if that ran out.
        values, momentum = self.pending
        del self.pending
        self.write(values, momentum)
        self.has_moved = True
        flat = updates.flatten()
        rate = iteration.rate(self.settings, *self.sides)

        def update(chunk: range) -> Tensor:
            return flat[chunk.start - values.start : chunk.stop - values.start].float() * rate

        self.descend(update, values)

    def read(self, values: range) -> Tensor:
        if "codes" not in self.state:
            return self.as_matrices(self.part(self.state["momentum"], values))
        residual, within, outliers = self.packed(values)
        normalized = residual.read(within)
        if not self.shard.splits_matrix:
            normalized = normalized.view(-1, self.padded_size)[:, : math.prod(self.sides)]
        with without_autocast(self.weights):
            return outliers.join(self.as_matrices(normalized))

    def write(self, values: range, momentum: Tensor) -> None:
        if "codes" not in self.state:
            put(self.part(self.state["momentum"], values), momentum.flatten(), self.is_due)
            return
        residual, within, outliers = self.packed(values)
        with without_autocast(self.weights):
            normalized = outliers.separate(momentum, self.is_due).flatten(1)
        self.edges = {}
        if self.shard.splits_matrix:
            for edge in self.share_edges(lambda part: self.part(normalized[0], part)):
                self.add_up(edge)
        elif padding := self.padded_size - normalized.shape[1]:
            normalized = torch.nn.functional.pad(normalized, (0, padding))
        if within:
            self.store(residual, within, normalized.flatten(), is_random=False)

    @property
    def padded_size(self) -> int:
        """A matrix's codes. Each matrix starts a new block."""
        return -(-math.prod(self.sides) // self.block) * self.block

    def packed(self, values: range) -> tuple[Momentum, range, Outliers]:
        """The codes, where `values` lie among them, and what goes with them."""
        size = math.prod(self.sides)
        if self.shard.splits_matrix:
            matrices = slice(0, 1)
            count = 1
            within = values
            first = self.local_range.start // self.block * self.block
        else:
            start = (values.start - self.local_range.start) // size
            matrices = slice(start, start + len(values) // size)
            count = len(self.local_range) // size
            within = range(matrices.start * self.padded_size, matrices.stop * self.padded_size)
            first = 0
        residual = Momentum(self.state, self.block, first, self.settings["momentum_bits"])
        return residual, within, Outliers(self.state, matrices, count, self.sides[0], self.add_up)

    def as_matrices(self, values: Tensor) -> Tensor:
        if self.shard.splits_matrix:
            return values.reshape(1, len(self.local_range) // self.sides[1], self.sides[1])
        return values.reshape(-1, *self.sides)

    def add_up(self, sums: Tensor) -> Tensor:
        if self.shard.splits_matrix:
            dist.all_reduce(sums, group=self.shard.group)
        return sums
