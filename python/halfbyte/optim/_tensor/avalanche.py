"""Avalanche4Bit. A vector counts as one row, whose columns hold its variance."""

import functools

import torch
from torch import Tensor

from halfbyte.optim._tensor import job
from halfbyte.optim._tensor.job import LEAST_ROOT, Job
from halfbyte.optim._tensor.rounding import Momentum, put


def root(variance: Tensor) -> Tensor:
    return variance.sqrt().clamp(min=LEAST_ROOT)


class Avalanche(Job):
    @property
    def sides(self) -> tuple[int, int, int]:
        """The matrices that this rank has part of, its rows of each, and their columns."""
        sides = self.shard.member.sides
        if isinstance(sides, int):
            return 1, 1, len(self.local_range)
        if self.shard.group is None:
            return sides
        _, height, width = sides
        rows = len(self.local_range) // width
        return (1, rows, width) if self.shard.splits_matrix else (rows // height, height, width)

    @property
    def height(self) -> int:
        """The rows of a whole matrix."""
        sides = self.shard.member.sides
        return 1 if isinstance(sides, int) else sides[1]

    @property
    def is_vector(self) -> bool:
        return "variance" in self.state

    def measure(self) -> None:
        """Sums the squared gradient by row and by column, and averages the rows' old variances."""
        count, rows, _ = self.sides
        self.row_sums, self.column_sums = self.square_sums()
        self.total = self.column_sums.sum()[None]
        self.sums = [self.total]
        if not self.is_vector:
            self.old_means = (self.state["rows"].view(count, rows) / self.height).sum(1)
        if self.shard.splits_matrix:
            self.sums = [self.total, self.column_sums, self.old_means]

    def square_sums(self) -> tuple[Tensor, Tensor]:
        count, rows, width = self.sides
        row_sums, column_sums = self.zeros(count, rows), self.zeros(count, width)
        gradient = self.gradient.reshape(self.sides)
        step = max(1, job.CHUNK_VALUES // max(1, count * width))
        for top in range(0, rows, step):
            squares = gradient[:, top : top + step].float().square()
            row_sums[:, top : top + step] = squares.sum(2)
            column_sums += squares.sum(1)
        return row_sums, column_sums

    def prepare(self) -> None:
        """Finds the new variances, and the size of each matrix's update."""
        (count, rows, width), beta = self.sides, self.settings["betas"][1]
        self.old_columns = self.state["variance" if self.is_vector else "columns"].view(
            count, width
        )
        fresh = self.column_sums / self.height / self.scale**2
        self.columns = beta * self.old_columns + (1 - beta) * fresh
        self.row_factors = self.correction(beta).sqrt().expand(count, rows)
        if not self.is_vector:
            self.rows = beta * self.state["rows"].view(count, rows)
            self.rows += (1 - beta) * (self.row_sums / width / self.scale**2)
            mean = (fresh / width).sum(1)
            if self.settings["rule"] == "corrected":
                mean = beta * self.old_means + (1 - beta) * mean
            else:
                mean = mean.clamp(min=self.settings["eps"])
            self.row_factors = self.row_factors * root(mean)[:, None] / root(self.rows)
        flat = self.gradient.reshape(-1)
        row_energies = self.zeros(count * rows)
        for values in [] if self.is_vector else self.chunks():
            band, lead = self.band(values)
            squares = self.advance(flat, values)[1].square()
            whole_rows = torch.nn.functional.pad(squares, (lead, -(lead + len(values)) % width))
            row_energies[band] += whole_rows.view(-1, width).sum(1)
        self.energies = row_energies.view(count, rows).sum(1)
        edges = (
            self.share_edges(lambda values: self.advance(flat, values)[0]) if self.momentum else []
        )
        self.sums = [*edges, self.energies] if self.shard.splits_matrix else edges

    def apply(self) -> None:
        flat = self.gradient.reshape(-1)
        momentum = self.momentum
        sizes = (self.energies / max(1, self.height * self.sides[2])).sqrt()
        rates = self.settings["lr"] / sizes.maximum(self.correction(self.settings["betas"][0]))

        def update(values: range) -> Tensor:
            stored, direction = self.advance(flat, values)
            if momentum:
                self.store(momentum, values, stored, self.settings["stochastic_rounding"])
            if len(rates) > 1:
                return direction.mul_(self.spread(values, rates[:, None].expand(-1, self.sides[2])))
            return direction.mul_(rates)

        self.descend(update)
        put(self.old_columns, self.columns, self.is_due)
        if not self.is_vector:
            put(self.state["rows"], self.rows.flatten(), self.is_due)

    @functools.cached_property
    def momentum(self) -> Momentum | None:
        first = self.local_range.start // self.block * self.block
        return Momentum(self.state, self.block, first) if "codes" in self.state else None

    def advance(self, flat: Tensor, values: range) -> tuple[Tensor, Tensor]:
        """The new momentum in its stored units, and the update before its rate."""
        width = self.sides[2]
        beta = self.settings["betas"][0]
        eps = self.settings["eps"]
        spread = functools.partial(self.spread, values)
        g = self.part(flat, values).float() / self.scale
        inverses = 1 / root(self.columns)
        old = self.momentum.read(values) if self.momentum else torch.zeros_like(g)
        if self.settings["rule"] == "original":
            stored = m = torch.where(self.state["step"] == 0, g, beta * old + (1 - beta) * g)
        else:
            # Where a block can span rows, a loud row would otherwise drown a quiet one.
            by_rows = width % self.block and not self.is_vector
            old = old * spread(
                root(self.old_columns), root(self.state["rows"]) if by_rows else None
            )
            m = beta * old + (1 - beta) * g
            stored = (m * spread(inverses, 1 / root(self.rows) if by_rows else None)).clamp(
                -1e38, 1e38
            )
        inverse = spread(inverses, self.row_factors).clamp(max=1 / max(eps**0.5, LEAST_ROOT))
        return stored, m * inverse / (1 + eps * inverse)

    def band(self, values: range) -> tuple[slice, int]:
        """The rows that hold `values`, and the values that come before them there."""
        width = self.sides[2]
        top, lead = divmod(values.start - self.local_range.start, width)
        return slice(top, top + -(-(lead + len(values)) // width)), lead

    def spread(self, values: range, by_column: Tensor, by_row: Tensor | None = None) -> Tensor:
        """For each value, the factor of its column times any of its row."""
        band, lead = self.band(values)
        matrices = torch.arange(band.start, band.stop, device=by_column.device) // self.sides[1]
        table = by_column[matrices]
        if by_row is not None:
            table = table * by_row.reshape(-1, 1)[band]
        return table.flatten()[lead : lead + len(values)]
