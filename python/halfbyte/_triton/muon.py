"""Muon on matrices of one shape: a launch before their batched iteration, and one after it."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte._triton import factors
from halfbyte._triton.batch import Fused, Sides, flat_sides, settings_of
from halfbyte._triton.launching import aligned, kernel
from halfbyte._triton.primitives import narrow
from halfbyte._triton.rounding import (
    FOR_WEIGHTS,
    NEGLIGIBLE,
    descend,
    flush,
    noise_source,
    read_codes,
    write_codes,
)
from halfbyte._triton.table import (
    BUFFERS,
    FIRST_MATRIX,
    FIRST_VALUE,
    HEIGHT,
    STAGES,
    STRIP,
    WEIGHTS,
    WRITTEN_ROWS,
    locate,
    pointer,
    sides,
)
from halfbyte.optim._tensor import iteration
from halfbyte.optim._tensor.muon import Muon

# The factors' four buffers come first. Momentum in f32 has no others, and takes their place.
MOMENTUM = BUFFERS
CODES, SCALES, UNITS = (BUFFERS + n for n in range(4, 7))
KEEP, GAIN, DIRECTION_KEEP, DIRECTION_GAIN, DECAY = map(tl.constexpr, range(5))


@triton.jit
def _units(magnitudes):
    return tl.where(magnitudes > NEGLIGIBLE, magnitudes, 1.0)


@kernel()
def find_directions(
    table, entries: tl.int32, band_rows: tl.int32, gradients, settings, momenta, directions,
    DTYPE: tl.constexpr, BITS: tl.constexpr, HAS_FACTORS: tl.constexpr,
):  # fmt: skip
    """Changes no state. With low bits it leaves the new momentum in `momenta`, which comes with
    the product of any factors."""
    entry, number, matrix, band, strip = locate(table, entries, band_rows)
    rows, width = sides(entry)
    group = settings_of(entry, settings)
    keep, gain = tl.load(group + KEEP), tl.load(group + GAIN)
    direction_keep, direction_gain = (
        tl.load(group + DIRECTION_KEEP),
        tl.load(group + DIRECTION_GAIN),
    )
    gradient = pointer(gradients + number, DTYPE)
    offset = tl.load(entry + FIRST_MATRIX) * rows * width
    left = strip * STRIP
    column = left + tl.arange(0, STRIP)[None, :]
    if BITS == 32:
        momentum = pointer(entry + MOMENTUM, tl.float32)
    else:
        codes, scales = pointer(entry + CODES, tl.uint8), pointer(entry + SCALES, tl.float32)
        magnitudes = pointer(entry + UNITS, tl.float32) + matrix * width
        units = _units(tl.load(magnitudes + column, column < width, 0.0))
    bottom = tl.minimum((band + 1) * band_rows, rows)
    for top in tl.range(band * band_rows, bottom, WRITTEN_ROWS, num_stages=STAGES):
        row = top + tl.arange(0, WRITTEN_ROWS)[:, None]
        starts = (matrix * rows + row) * width + left
        place = starts + tl.arange(0, STRIP)[None, :]
        inside = (row < rows) & (column < width)
        if BITS == 32:
            old = tl.load(momentum + place, inside, 0.0)
        else:
            old = units * read_codes(codes, scales, starts, row < rows, left, width, BITS)
        if HAS_FACTORS:
            old += tl.load(momenta + offset + place, inside, 0.0)
        g = tl.load(gradient + place, inside, 0.0).to(tl.float32)
        m = flush(keep * old + gain * g)
        if BITS != 32:
            tl.store(momenta + offset + place, m, inside)
        direction = narrow(direction_keep * m + direction_gain * g, directions.dtype.element_ty)
        tl.store(directions + offset + place, direction, inside)


@kernel()
def apply_updates(
    table, entries: tl.int32, band_rows: tl.int32, gradients, settings, is_due, residuals,
    column_sums, updates, rate, DTYPE: tl.constexpr, BITS: tl.constexpr,
):  # fmt: skip
    """Stores the momentum and moves the weights. Low-bit codes are those of `residuals`, in units
    of their columns' mean magnitudes."""
    entry, number, matrix, band, strip = locate(table, entries, band_rows)
    if not tl.load(is_due + number):
        return
    rows, width = sides(entry)
    group = settings_of(entry, settings)
    keep, gain, decay = tl.load(group + KEEP), tl.load(group + GAIN), tl.load(group + DECAY)
    weights = pointer(entry + WEIGHTS, DTYPE)
    source = noise_source(entry, FOR_WEIGHTS)
    first = tl.load(entry + FIRST_VALUE)
    first_matrix = tl.load(entry + FIRST_MATRIX)
    offset = first_matrix * rows * width
    left = strip * STRIP
    column = left + tl.arange(0, STRIP)[None, :]
    if BITS == 32:
        momentum = pointer(entry + MOMENTUM, tl.float32)
        gradient = pointer(gradients + number, DTYPE)
    else:
        codes, scales = pointer(entry + CODES, tl.uint8), pointer(entry + SCALES, tl.float32)
        sums = tl.load(column_sums + (first_matrix + matrix) * width + column, column < width, 0.0)
        magnitudes = sums / tl.load(entry + HEIGHT)
        stored = pointer(entry + UNITS, tl.float32) + matrix * width
        tl.store(stored + column, magnitudes, column < tl.where(band == 0, width, 0))
        inverses = 1 / _units(magnitudes)
    bottom = tl.minimum((band + 1) * band_rows, rows)
    for top in tl.range(band * band_rows, bottom, WRITTEN_ROWS, num_stages=STAGES):
        row = top + tl.arange(0, WRITTEN_ROWS)[:, None]
        starts = (matrix * rows + row) * width + left
        place = starts + tl.arange(0, STRIP)[None, :]
        inside = (row < rows) & (column < width)
        if BITS == 32:
            # Computing it again is cheaper than holding it during the iteration.
            g = tl.load(gradient + place, inside, 0.0).to(tl.float32)
            m = flush(keep * tl.load(momentum + place, inside, 0.0) + gain * g)
            tl.store(momentum + place, m, inside)
        else:
            normalized = tl.load(residuals + offset + place, inside, 0.0) * inverses
            write_codes(codes, scales, normalized, None, starts, row < rows, left, width, BITS)
        update = tl.load(updates + offset + place, inside, 0.0).to(tl.float32) * rate
        descend(weights + place, inside, update, decay, source, first + starts)


class FusedMuon(Fused):
    """All jobs have the same sides and settings."""

    NAME = "Muon"
    KEYS = (*factors.KEYS, "codes", "scales", "columns")
    jobs: list[Muon]

    @classmethod
    def keys(cls, job: Muon) -> tuple[str, ...]:
        return cls.KEYS if "codes" in job.state else ("momentum",)

    @classmethod
    def sides(cls, job: Muon) -> Sides:
        count, rows, width = _own_sides(job)
        return (count, rows, width) if "codes" in job.state else flat_sides(count, rows * width)

    @staticmethod
    def variant(job: Muon) -> tuple[Any, ...]:
        return job.settings["momentum_bits"], "right_codes" in job.state

    @staticmethod
    def numbers(settings: dict[str, Any], scale: float) -> list[float]:
        keep = settings["momentum"]
        gain = (1 - keep) / scale
        direction = [keep, gain] if settings["nesterov"] else [1.0, 0.0]
        return [keep, gain, *direction, settings["lr"] * settings["weight_decay"]]

    def apply(self) -> None:
        self.move(iteration.updates(self.advance(), self.jobs[0].settings))

    def advance(self) -> Tensor:
        """The directions, as [matrix, row, column]."""
        bits, has_factors = self.variant(self.jobs[0])
        shape = self.table.matrices, *_own_sides(self.jobs[0])[1:]
        directions = self.empty(*shape, dtype=iteration.iteration_type(self.device))
        self.momenta = None
        if has_factors:
            self.factors = factors.Factors(self, shape)
            self.momenta = self.factors.product()
        elif bits != 32:
            self.momenta = self.empty(*shape)
        buffers = self.gradients, self.settings, self.momenta, directions
        self.launch(find_directions, *buffers, DTYPE=self.dtype, BITS=bits, HAS_FACTORS=has_factors)
        return directions

    def move(self, updates: Tensor) -> None:
        job = self.jobs[0]
        bits, has_factors = self.variant(job)
        residuals, self.momenta = self.momenta, None
        updates = aligned(updates)
        column_sums = None
        if residuals is not None:
            if has_factors:
                vars(self).pop("factors").separate(residuals)
            column_sums = job.add_up(torch.linalg.vector_norm(residuals, 1, 1))
        rate = float(iteration.rate(job.settings, *job.sides))
        buffers = self.gradients, self.settings, self.is_due, residuals, column_sums, updates
        self.launch(apply_updates, *buffers, rate, DTYPE=self.dtype, BITS=bits)
        self.has_moved = True


def _own_sides(job: Muon) -> Sides:
    """The matrices that this rank has part of, its rows of each, and their columns."""
    height, width = job.sides
    if job.shard.splits_matrix:
        return 1, len(job.local_range) // width, width
    return len(job.local_range) // math.prod(job.sides), height, width
