"""Avalanche4Bit in three passes over the gradient. No sum uses atomics, so replicas agree."""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte import _backend
from halfbyte._triton import on
from halfbyte.optim import _state
from halfbyte.optim._avalanche import Avalanche4Bit
from halfbyte.optim._shards import Shard
from halfbyte.optim._tensor import job
from halfbyte.optim._tensor.avalanche import Avalanche
from halfbyte.optim._tensor.step import take

BLOCK, TILE_ROWS, TILE_COLUMNS = tl.constexpr(32), 32, 128
SPAN, LEAST_ROOT = tl.constexpr(job.SPAN_VALUES), tl.constexpr(job.LEAST_ROOT)


@triton.jit
def _place(rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """This program's matrix, band of rows, strip of columns, rows and columns."""
    strips, bands = tl.cdiv(width, COLUMNS), tl.cdiv(rows, ROWS)
    tile = tl.program_id(0).to(tl.int64)
    matrix, band, strip = tile // (strips * bands), tile // strips % bands, tile % strips
    row = band * ROWS + tl.arange(0, ROWS)[:, None]
    return matrix, band, strip, row, strip * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def sum_squares(
    gradient, row_parts, column_parts, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr
):
    matrix, band, strip, row, column = _place(rows, width, ROWS, COLUMNS)
    inside = (row < rows) & (column < width)
    g = tl.load(gradient + (matrix * rows + row) * width + column, inside, 0.0).to(tl.float32)
    row_place = (matrix * tl.cdiv(width, COLUMNS) + strip) * rows + row
    column_place = (matrix * tl.cdiv(rows, ROWS) + band) * width + column
    tl.store(row_parts + row_place, tl.sum(g * g, 1)[:, None], row < rows)
    tl.store(column_parts + column_place, tl.sum(g * g, 0)[None, :], column < width)


@triton.jit
def _root(variance):
    return tl.maximum(tl.sqrt_rn(variance), LEAST_ROOT)


@triton.jit
def _correction(step, log_decay):
    """1 − decay^step. Near zero a series keeps the digits that the subtraction would lose."""
    x = step.to(tl.float32) * log_decay
    return tl.where(x > -0.05, -x * (1 + x * (1 / 2 + x * (1 / 6 + x / 24))), 1 - tl.exp(x))


@triton.jit
def _branch(source, key):
    x = source + (key + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def _noise(source, starts):
    """The core's random numbers for the blocks at `starts`, as [row, block, value]."""
    draw = _branch(source, starts // SPAN * SPAN)
    place = (starts % SPAN).to(tl.int32)[:, :, None] + tl.arange(0, BLOCK)[None, None, :]
    offset, stride = (draw & 0xFFFF).to(tl.int32), ((draw >> 32) & 0xFFFF).to(tl.int32)
    return (offset[:, :, None] + stride[:, :, None] * place) & 0xFFFF


@triton.jit
def _narrow(values, noise, dtype: tl.constexpr):
    """Rounds stochastically, so that the conversion itself is exact."""
    if dtype == tl.bfloat16:
        bits = (values.to(tl.int32, bitcast=True) + noise) >> 16
        return bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        magnitude = tl.minimum(tl.abs(values), 65504.0)
        lift = tl.where(magnitude < 2.0**-14, 2.0**-14, 0.0)
        bits = ((magnitude + lift).to(tl.int32, bitcast=True) + (noise >> 3)) & -8192
        rounded = bits.to(tl.float32, bitcast=True) - lift
        return tl.where(values < 0, -rounded, rounded).to(tl.float16)


@triton.jit(do_not_specialize=["origin", "first"])
def advance(
    weights, gradient, codes, scales, old_rows, old_columns, steps, row_sums, column_sums,
    old_means, totals, energies, is_due, rows, width, height, first: tl.int64, origin: tl.int64,
    beta1, gain1, log1, beta2, gain2, log2, eps, ceiling, unscale, lr, decay,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, VECTOR: tl.constexpr, RANDOM: tl.constexpr,
    APPLY: tl.constexpr,
):  # fmt: skip
    """Without APPLY, it only leaves each tile's sum of squared updates in `energies`."""
    matrix, _, strip, row, column = _place(rows, width, ROWS, COLUMNS)
    has_row, has_column, step = row < rows, column < width, tl.load(steps) + 1
    share, start = gain2 * unscale * unscale, (matrix * rows + row) * width
    before = tl.load(old_columns + matrix * width + column, has_column, 0.0)
    fresh = tl.load(column_sums + matrix * width + column, has_column, 0.0)
    column_factor = 1 / _root(beta2 * before + fresh / height * share)
    factor = column_factor * tl.sqrt_rn(_correction(step, log2))
    if not VECTOR:
        own = beta2 * tl.load(old_rows + matrix * rows + row, has_row, 0.0)
        own += tl.load(row_sums + matrix * rows + row, has_row, 0.0) / width * share
        mean = (
            beta2 * tl.load(old_means + matrix) + tl.load(totals + matrix) / height / width * share
        )
        factor = factor * (_root(mean) / _root(own))
    factor = tl.minimum(factor, ceiling)

    pair = strip * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
    block = strip * (COLUMNS // BLOCK) + tl.arange(0, COLUMNS // BLOCK)[None, :]
    has_pair, has_block = has_row & (2 * pair < width), has_row & (BLOCK * block < width)
    packed = tl.load(codes + start // 2 + pair, has_pair, 0x88).to(tl.int32)
    levels = tl.reshape(
        tl.interleave(packed & 15, packed >> 4) - 8, (ROWS, COLUMNS // BLOCK, BLOCK)
    )
    old = (
        levels.to(tl.float32) * tl.load(scales + start // BLOCK + block, has_block, 0.0)[:, :, None]
    )
    g = tl.load(gradient + start + column, has_row & has_column, 0.0).to(tl.float32)
    m = beta1 * _root(before) * tl.reshape(old, (ROWS, COLUMNS)) + gain1 * unscale * g
    update = m * factor / (1 + eps * factor)

    if not APPLY:
        tl.store(energies + tl.program_id(0), tl.sum(update * update))
    elif tl.load(is_due) != 0:
        size = _correction(step, log1)
        if not VECTOR:
            size = tl.maximum(size, tl.sqrt_rn(tl.load(energies + matrix) / height / width))
        source, starts = _branch(origin.to(tl.uint64), step), first + start + BLOCK * block
        w = tl.load(weights + start + column, has_row & has_column, 0.0).to(tl.float32)
        w -= w * decay + update * (lr / size)
        if weights.dtype.element_ty != tl.float32:
            noise = tl.reshape(_noise(_branch(source, step * 0 + 1), starts), (ROWS, COLUMNS))
            w = _narrow(w, noise, weights.dtype.element_ty)
        tl.store(weights + start + column, w, has_row & has_column)

        stored = tl.minimum(tl.maximum(m * column_factor, -1e38), 1e38)
        stored = tl.reshape(stored, (ROWS, COLUMNS // BLOCK, BLOCK))
        largest = tl.max(tl.abs(stored), 2)
        inverse = tl.where(largest > 1e-30, 7 * 65536 / tl.maximum(largest, 1e-30), 0.0)
        fixed = (stored * inverse[:, :, None] + (8 * 65536 + 0.5)).to(tl.int32)
        fixed += _noise(_branch(source, step * 0), starts) if RANDOM else 32768
        low, high = tl.split(tl.reshape(fixed >> 16, (ROWS, COLUMNS // 2, 2)))
        tl.store(codes + start // 2 + pair, (low | high << 4).to(tl.uint8), has_pair)
        tl.store(
            scales + start // BLOCK + block,
            tl.where(largest > 1e-30, largest, 1e-12) / 7,
            has_block,
        )


@triton.jit
def commit(averages, sums, is_due, count, keep, share, SIZE: tl.constexpr):
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    wanted = index < tl.where(tl.load(is_due) != 0, count, 0)
    new = keep * tl.load(averages + index, wanted) + share * tl.load(sums + index, wanted)
    tl.store(averages + index, new, wanted)


class Fused(Avalanche):
    """Ranks exchange the same sums as in the plain step, so they may differ in their path."""

    @staticmethod
    def suits(step: Avalanche) -> bool:
        """The default settings, on contiguous rows of whole blocks."""
        return (
            step.block == BLOCK.value
            and "relative_scales" in step.state
            and "residual" not in step.state
            and len(step.own) > 0
            and step.sides[2] % step.block == 0
            and not step.shard.shared_blocks(step.block)
            and step.weights.is_contiguous()
            and step.gradient.is_contiguous()
            and _backend.is_sound("Avalanche4Bit", _trial, step.weights.device, step.weights.dtype)
        )

    @functools.cached_property
    def tile(self) -> dict[str, int]:
        rows = 1 if self.is_vector else TILE_ROWS
        return {"ROWS": rows, "COLUMNS": TILE_ROWS * TILE_COLUMNS // rows}

    @functools.cached_property
    def tiles(self) -> tuple[int, int, int]:
        count, rows, width = self.sides
        return count, -(-rows // self.tile["ROWS"]), -(-width // self.tile["COLUMNS"])

    def square_sums(self) -> tuple[Tensor, Tensor]:
        (count, rows, width), (_, bands, strips) = self.sides, self.tiles
        parts = self._empty(count, strips, rows), self._empty(count, bands, width)
        with on(self.weights.device):
            sum_squares[math.prod(self.tiles),](self.gradient, *parts, rows, width, **self.tile)
        return parts[0].sum(1), parts[1].sum(1)

    def prepare(self) -> list[Tensor]:
        self.totals = (
            self.total
            if self.sides[0] == 1 and self.shard.group is None
            else self.column_sums.sum(1)
        )
        if self.is_vector:
            self.energies = self.old_means = self.total
            return []
        self.energies = self._empty(self.sides[0], math.prod(self.tiles[1:]))
        self._advance(applies=False)
        self.energies = self.energies.sum(1)
        return [self.energies] * self.shard.splits_matrix

    def apply(self) -> None:
        self._advance(applies=True)
        beta = self.settings["betas"][1]
        for key, sums, count in [
            ("rows", self.row_sums, self.sides[2]),
            ("variance" if self.is_vector else "columns", self.column_sums, self.height),
        ]:
            if (averages := self.state.get(key)) is not None:
                shares, programs = (
                    (beta, (1 - beta) / self.scale**2 / count),
                    -(-len(averages) // 1024),
                )
                with on(self.weights.device):
                    commit[programs,](
                        averages, sums, self.is_due, len(averages), *shares, SIZE=1024
                    )

    def _advance(self, applies: bool) -> None:
        state, settings, eps = self.state, self.settings, self.settings["eps"]
        averages = [state.get(key, state.get("variance")) for key in ("rows", "columns")]
        decays = [x for b in settings["betas"] for x in (b, 1 - b, math.log(b) if b else -1e3)]
        with on(self.weights.device):
            advance[math.prod(self.tiles),](
                *(self.weights, self.gradient, state["codes"], state["relative_scales"], *averages),
                *(state["step"], self.row_sums, self.column_sums, self.old_means, self.totals),
                *(
                    self.energies,
                    self.is_due,
                    *self.sides[1:],
                    self.height,
                    self.own.start,
                    self.origin,
                ),
                *(*decays, eps, 1 / max(eps**0.5, job.LEAST_ROOT), 1 / self.scale, settings["lr"]),
                settings["lr"] * settings["weight_decay"],
                VECTOR=self.is_vector,
                RANDOM=settings["stochastic_rounding"],
                APPLY=applies,
                **self.tile,
            )

    def _empty(self, *shape: int) -> Tensor:
        return self.weights.new_empty(shape, dtype=torch.float32)


def _trial(device: torch.device, dtype: torch.dtype) -> None:
    for shape in [(48, 160), (160,)]:
        results = []
        for kind in [Avalanche, Fused]:
            weights = torch.nn.Parameter(torch.zeros(shape, dtype=dtype, device=device))
            optimizer: Any = Avalanche4Bit([weights], lr=0.1)
            [(member, method)] = optimizer._members(optimizer.param_groups)
            shard = Shard.of(member)
            state = _state.fitted({}, method, shard)
            for seed in range(2):
                weights.grad = _backend.sample(device, *shape, seed=seed).to(dtype)
                take([kind(shard, method, state, 0, 1.0)], None)
            results.append(weights)
        _backend.check_close(results[1], results[0], 0.02)
