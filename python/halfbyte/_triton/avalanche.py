"""Avalanche4Bit on many parameters at once, in three passes over their gradients.

The first sums the squares, the second finds the size of each matrix's update, and the third applies
it. A vector counts as a matrix of one row, without a row's variance.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from halfbyte._triton.batch import (
    Fused,
    Sides,
    add_up,
    decay_numbers,
    parts_of,
    settings_of,
)
from halfbyte._triton.launching import kernel
from halfbyte._triton.rounding import (
    FOR_MOMENTUM,
    FOR_WEIGHTS,
    LEAST_ROOT,
    correction,
    descend,
    next_step,
    noise,
    noise_source,
    read_codes,
    write_codes,
)
from halfbyte._triton.table import (
    BLOCK,
    BUFFERS,
    FIRST_MATRIX,
    FIRST_VALUE,
    HEIGHT,
    READ_ROWS,
    STAGES,
    STEP,
    STRIP,
    WEIGHTS,
    WRITTEN_ROWS,
    line_sums,
    locate,
    pointer,
    sides,
    tile_counts,
)
from halfbyte.optim._tensor.avalanche import Avalanche

CODES, SCALES, ROW_VARIANCES, COLUMN_VARIANCES, VARIANCES = (BUFFERS + n for n in range(5))
BETA1, GAIN1, LOG1, BETA2, SHARE, LOG2, EPS, CEILING, LR, DECAY = map(tl.constexpr, range(10))
# What each matrix has among the figures: its sum of squares, its rows' mean old variance, and the
# sum of its squared updates.
SQUARES, OLD_MEAN, ENERGY, FIGURES = map(tl.constexpr, range(4))
MAX_STORED = tl.constexpr(1e38)


@triton.jit
def _root(variance):
    return tl.maximum(tl.sqrt_rn(variance), LEAST_ROOT)


@triton.jit
def _is_matrix(entry):
    return tl.load(entry + VARIANCES) == 0


@triton.jit
def _variances(entry, matrix):
    """Those of a matrix's rows and of its columns."""
    rows, width = sides(entry)
    by_column = pointer(
        entry + tl.where(_is_matrix(entry), COLUMN_VARIANCES, VARIANCES), tl.float32
    )
    return pointer(entry + ROW_VARIANCES, tl.float32) + matrix * rows, by_column + matrix * width


@triton.jit
def _figures(entry, figures, matrix):
    return figures + (tl.load(entry + FIRST_MATRIX) + matrix) * FIGURES


@triton.jit
def _add_parts(parts, sums, index, end, count, length):
    """Adds `count` runs of `length` partial sums at `index`."""
    total = tl.zeros(index.shape, tl.float32)
    for part in range(count):
        total += tl.load(parts + part * length + index, index < end, 0.0)
    tl.store(sums + index, total, index < end)


@kernel()
def add_lines(table, entries: tl.int32, band_rows: tl.int32, tile_sums, parts, lines, figures):
    """The first strip of a band adds up its rows, and the first band of a strip its columns."""
    entry, _, matrix, band, strip = locate(table, entries, band_rows)
    rows, width = sides(entry)
    bands, strips = tile_counts(entry, band_rows)
    row_parts, column_parts = parts_of(entry, parts, matrix, band_rows)
    row_sums, column_sums = line_sums(entry, lines, matrix)
    if strip == 0:
        end = tl.minimum((band + 1) * band_rows, rows)
        for top in range(band * band_rows, end, STRIP):
            _add_parts(row_parts, row_sums, top + tl.arange(0, STRIP), end, strips, rows)
    if band == 0:
        column = strip * STRIP + tl.arange(0, STRIP)
        _add_parts(column_parts, column_sums, column, width, bands, width)
    if (band == 0) & (strip == 0):
        matrix_figures = _figures(entry, figures, matrix)
        tl.store(
            matrix_figures + SQUARES, add_up(tile_sums + tl.program_id(0), bands * strips, 1.0)
        )
        row_variances = _variances(entry, matrix)[0]
        share = 1 / tl.load(entry + HEIGHT).to(tl.float32)
        tl.store(
            matrix_figures + OLD_MEAN,
            add_up(row_variances, tl.where(_is_matrix(entry), rows, 0), share),
        )


@kernel()
def find_row_factors(
    table, entries: tl.int32, band_rows: tl.int32, settings, totals, lines, figures, factors
):
    """Each row's part of its inverse root variance. `factors` is laid out as `lines` is."""
    entry, number, matrix, band, strip = locate(table, entries, band_rows)
    if strip != 0:
        return
    rows, width = sides(entry)
    height = tl.load(entry + HEIGHT)
    is_matrix = _is_matrix(entry)
    group = settings_of(entry, settings)
    matrix_figures = _figures(entry, figures, matrix)
    keep, share = tl.load(group + BETA2), tl.load(group + SHARE)
    # Of a matrix that spans ranks, only the total has been added up.
    squares = tl.where(rows == height, tl.load(matrix_figures + SQUARES), tl.load(totals + number))
    mean_root = _root(keep * tl.load(matrix_figures + OLD_MEAN) + squares / height / width * share)
    corrected = tl.sqrt_rn(correction(next_step(entry), tl.load(group + LOG2)))
    variances = _variances(entry, matrix)[0]
    sums, factors = line_sums(entry, lines, matrix)[0], line_sums(entry, factors, matrix)[0]
    end = tl.minimum((band + 1) * band_rows, rows)
    for top in range(band * band_rows, end, STRIP):
        row = top + tl.arange(0, STRIP)
        variance = keep * tl.load(variances + row, row < tl.where(is_matrix, end, 0), 0.0)
        variance += tl.load(sums + row, row < end, 0.0) / width * share
        relative = tl.where(is_matrix, mean_root / _root(variance), 1.0)
        tl.store(factors + row, corrected * relative, row < end)


@kernel()
def advance(
    table, entries: tl.int32, band_rows: tl.int32, gradients, settings, is_due, lines, figures,
    row_factors, tile_sums, DTYPE: tl.constexpr, RANDOM: tl.constexpr, APPLY: tl.constexpr,
):  # fmt: skip
    """Without APPLY, it only leaves each tile's sum of squared updates in `tile_sums`."""
    entry, number, matrix, band, strip = locate(table, entries, band_rows)
    if not tl.load(is_due + number):
        return
    rows, width = sides(entry)
    height = tl.load(entry + HEIGHT).to(tl.float32)
    is_matrix = _is_matrix(entry)
    group = settings_of(entry, settings)
    matrix_figures = _figures(entry, figures, matrix)
    beta2, share = tl.load(group + BETA2), tl.load(group + SHARE)
    gain, eps, ceiling = tl.load(group + GAIN1), tl.load(group + EPS), tl.load(group + CEILING)
    step = next_step(entry)
    column_variances = _variances(entry, matrix)[1]
    column_sums = line_sums(entry, lines, matrix)[1]
    row_factors = line_sums(entry, row_factors, matrix)[0]

    left = strip * STRIP
    column = left + tl.arange(0, STRIP)[None, :]
    old = tl.load(column_variances + column, column < width, 0.0)
    fresh = tl.load(column_sums + column, column < width, 0.0) / height
    keep = tl.load(group + BETA1) * _root(old)
    column_factors = 1 / _root(beta2 * old + fresh * share)

    codes, scales = pointer(entry + CODES, tl.uint8), pointer(entry + SCALES, tl.float32)
    weights, gradient = pointer(entry + WEIGHTS, DTYPE), pointer(gradients + number, DTYPE)
    if APPLY:
        size = tl.where(
            is_matrix, tl.sqrt_rn(tl.load(matrix_figures + ENERGY) / height / width), 0.0
        )
        rate = tl.load(group + LR) / tl.maximum(size, correction(step, tl.load(group + LOG1)))
        decay, first = tl.load(group + DECAY), tl.load(entry + FIRST_VALUE)
        weight_noise = noise_source(entry, FOR_WEIGHTS)
        momentum_noise = noise_source(entry, FOR_MOMENTUM)
    ROWS: tl.constexpr = WRITTEN_ROWS if APPLY else READ_ROWS
    energies = tl.zeros((ROWS, STRIP), tl.float32)
    bottom = tl.minimum((band + 1) * band_rows, rows)
    for top in tl.range(band * band_rows, bottom, ROWS, num_stages=STAGES):
        row = top + tl.arange(0, ROWS)[:, None]
        has_row = row < rows
        factors = tl.minimum(column_factors * tl.load(row_factors + row, has_row, 0.0), ceiling)
        starts = (matrix * rows + row) * width + left
        place = starts + tl.arange(0, STRIP)[None, :]
        inside = has_row & (column < width)
        m = gain * tl.load(gradient + place, inside, 0.0).to(tl.float32)
        m += keep * read_codes(codes, scales, starts, has_row, left, width, 4)
        # A division would take three times the instructions.
        damping = tl.rsqrt(1 + eps * factors)
        update = m * factors * damping * damping
        if APPLY:
            descend(weights + place, inside, update * rate, decay, weight_noise, first + starts)
            stored = tl.clamp(m * column_factors, -MAX_STORED, MAX_STORED)
            numbers = noise(momentum_noise, first + starts) if RANDOM else None
            write_codes(codes, scales, stored, numbers, starts, has_row, left, width, 4)
        else:
            energies += update * update
    if not APPLY:
        tl.store(tile_sums + tl.program_id(0), tl.sum(energies))


@kernel()
def add_energies(table, entries: tl.int32, band_rows: tl.int32, tile_sums, figures):
    entry, _, matrix, band, strip = locate(table, entries, band_rows)
    if (band == 0) & (strip == 0):
        bands, strips = tile_counts(entry, band_rows)
        energy = add_up(tile_sums + tl.program_id(0), bands * strips, 1.0)
        tl.store(_figures(entry, figures, matrix) + ENERGY, energy)


@triton.jit
def _average(variances, sums, index, end, keep, length, share):
    old = tl.load(variances + index, index < end)
    fresh = tl.load(sums + index, index < end) / length
    tl.store(variances + index, keep * old + fresh * share, index < end)


@kernel()
def store_variances(table, entries: tl.int32, band_rows: tl.int32, settings, is_due, lines):
    """It also counts the step."""
    entry, number, matrix, band, strip = locate(table, entries, band_rows)
    if not tl.load(is_due + number):
        return
    if (matrix == 0) & (band == 0) & (strip == 0):
        step = next_step(entry)
        # Every thread must have read the count before one writes it.
        tl.debug_barrier()
        tl.store(pointer(entry + STEP, tl.int64), step)
    rows, width = sides(entry)
    group = settings_of(entry, settings)
    keep, share = tl.load(group + BETA2), tl.load(group + SHARE)
    row_variances, column_variances = _variances(entry, matrix)
    row_sums, column_sums = line_sums(entry, lines, matrix)
    if (strip == 0) & _is_matrix(entry):
        end = tl.minimum((band + 1) * band_rows, rows)
        for top in range(band * band_rows, end, STRIP):
            _average(row_variances, row_sums, top + tl.arange(0, STRIP), end, keep, width, share)
    if band == 0:
        column = strip * STRIP + tl.arange(0, STRIP)
        height = tl.load(entry + HEIGHT)
        _average(column_variances, column_sums, column, width, keep, height, share)


class FusedAvalanche(Fused):
    NAME = "Avalanche4Bit"
    KEYS = ("codes", "relative_scales", "rows", "columns", "variance")
    counts_steps = True

    @classmethod
    def sides(cls, job: Avalanche) -> Sides | str:
        if (
            job.block != BLOCK.value
            or "relative_scales" not in job.state
            or "residual" in job.state
        ):
            return f"takes only the corrected rule, with plain momentum in blocks of {BLOCK.value}"
        if job.shard.group is not None and job.shard.shared_blocks(job.block):
            return f"takes only rows and shards that divide into blocks of {BLOCK.value}"
        return job.sides

    @staticmethod
    def variant(job: Avalanche) -> tuple[Any, ...]:
        return (job.settings["stochastic_rounding"],)

    @staticmethod
    def numbers(settings: dict[str, Any], scale: float) -> list[float]:
        beta1, gain1, log1 = decay_numbers(settings["betas"][0])
        beta2, gain2, log2 = decay_numbers(settings["betas"][1])
        eps, lr = settings["eps"], settings["lr"]
        ceiling = 1 / max(eps**0.5, LEAST_ROOT.value)
        moments = [beta1, gain1 / scale, log1, beta2, gain2 / scale**2, log2]
        return [*moments, eps, ceiling, lr, lr * settings["weight_decay"]]

    def measure(self, parts: Tensor | None = None) -> None:
        parts = self.empty(self.table.parts)
        self.lines = self.empty(self.table.lines)
        self.figures = self.empty(self.table.matrices, FIGURES.value)
        super().measure(parts)
        self.launch(add_lines, self.tile_sums, parts, self.lines, self.figures, num_warps=4)
        for number, job in self.sharded:
            if job.shard.splits_matrix:
                matrix, line = self.table.starts[number]
                _, rows, width = job.sides
                columns = self.lines[line + rows : line + rows + width]
                job.sums = [*job.sums, columns, self.figures[matrix, OLD_MEAN.value]]

    def prepare(self) -> None:
        super().prepare()
        self.row_factors = self.empty(self.table.lines)
        sums = self.totals, self.lines, self.figures
        self.launch(find_row_factors, self.settings, *sums, self.row_factors)
        self._advance(applies=False)
        self.launch(add_energies, self.tile_sums, self.figures)
        for number, job in self.sharded:
            if job.shard.splits_matrix:
                matrix, _ = self.table.starts[number]
                job.sums = [self.figures[matrix, ENERGY.value]]

    def apply(self) -> None:
        self._advance(applies=True)
        self.launch(store_variances, self.settings, self.is_due, self.lines)

    def _advance(self, applies: bool) -> None:
        sums = self.lines, self.figures, self.row_factors, self.tile_sums
        is_random = applies and self.jobs[0].settings["stochastic_rounding"]
        constants = {"DTYPE": self.dtype, "RANDOM": is_random, "APPLY": applies}
        self.launch(
            advance,
            self.gradients,
            self.settings,
            self.is_due,
            *sums,
            **constants,
            maxnreg=128 if applies else 168,
        )
