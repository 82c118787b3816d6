"""What the optimizers' kernels share: their table, and the sums of the squared gradients.

No sum uses atomics, so replicas agree to the bit.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte._triton import checks, table
from halfbyte._triton.launching import ALIGNMENT, aligned, kernel, launch
from halfbyte._triton.table import (
    BLOCK,
    COUNT,
    FIELDS,
    FIRST_PART,
    FIRST_TILE,
    GROUP,
    MAX_ENTRIES,
    READ_ROWS,
    STAGES,
    STRIP,
    locate,
    pointer,
    sides,
    tile_counts,
)
from halfbyte.optim._tensor.job import Batch, Job

TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
# The room for each group's settings.
SETTINGS = tl.constexpr(16)
RUN = tl.constexpr(1024)

Sides = tuple[int, int, int]


@triton.jit
def settings_of(entry, settings):
    return settings + tl.load(entry + GROUP) * SETTINGS


@triton.jit
def add_up(values, count, factor):
    sums = tl.zeros((RUN,), tl.float32)
    for start in range(0, count, RUN):
        index = start + tl.arange(0, RUN)
        sums += tl.load(values + index, index < count, 0.0) * factor
    return tl.sum(sums)


@triton.jit
def parts_of(entry, parts, matrix, band_rows):
    """Where a matrix has its rows' sums by strip, and its columns' sums by band."""
    rows, width = sides(entry)
    bands, strips = tile_counts(entry, band_rows)
    first = parts + tl.load(entry + FIRST_PART) + matrix * (strips * rows + bands * width)
    return first, first + strips * rows


@kernel()
def sum_squares(
    table, entries: tl.int32, band_rows: tl.int32, gradients, tile_sums, parts, DTYPE: tl.constexpr
):
    """Sums each tile. Unless `parts` is None, it also sums the tile's rows and columns."""
    entry, number, matrix, band, strip = locate(table, entries, band_rows)
    rows, width = sides(entry)
    gradient = pointer(gradients + number, DTYPE) + matrix * rows * width
    column = strip * STRIP + tl.arange(0, STRIP)
    if parts is not None:
        row_parts, column_parts = parts_of(entry, parts, matrix, band_rows)
    sums = tl.zeros((READ_ROWS, STRIP), tl.float32)
    bottom = tl.minimum((band + 1) * band_rows, rows)
    for top in tl.range(band * band_rows, bottom, READ_ROWS, num_stages=STAGES):
        row = top + tl.arange(0, READ_ROWS)
        inside = (row < rows)[:, None] & (column < width)[None, :]
        g = tl.load(gradient + row[:, None] * width + column[None, :], inside, 0.0).to(tl.float32)
        sums += g * g
        if parts is not None:
            tl.store(row_parts + strip * rows + row, tl.sum(g * g, 1), row < rows)
    column_sums = tl.sum(sums, 0)
    if parts is not None:
        tl.store(column_parts + band * width + column, column_sums, column < width)
    tl.store(tile_sums + tl.program_id(0), tl.sum(column_sums))


@kernel()
def add_totals(table, band_rows: tl.int32, tile_sums, totals):
    """A program for each entry."""
    entry = table + tl.program_id(0) * FIELDS
    bands, strips = tile_counts(entry, band_rows)
    tiles = tl.load(entry + COUNT) * bands * strips
    total = add_up(tile_sums + tl.load(entry + FIRST_TILE), tiles, 1.0)
    tl.store(totals + tl.program_id(0), total)


@kernel()
def judge(totals, is_due, entries: tl.int32, headroom):
    """Whether each gradient's sum of squares is finite, also once the gradient is unscaled."""
    number = tl.arange(0, MAX_ENTRIES)
    total = tl.load(totals + number, number < entries, 0.0)
    tl.store(is_due + number, total * headroom < float("inf"), number < entries)


class Fused(Batch):
    """Jobs of one rule and type, which each kernel takes in one launch.

    Ranks exchange the same sums as in PyTorch's step, so they may differ in their path.
    """

    NAME: str
    KEYS: tuple[str, ...]

    def __init__(
        self, jobs: Sequence[Any], entries: Sequence[table.Entry], groups: Sequence[dict[str, Any]]
    ) -> None:
        """Each entry names one of the `groups` of settings."""
        self.jobs = jobs
        self.sharded = [pair for pair in enumerate(jobs) if pair[1].shard.group is not None]
        self.device = jobs[0].weights.device
        self.dtype = TYPES[jobs[0].weights.dtype]
        scale = jobs[0].scale
        self.headroom = min(scale, 1.0) ** -2
        self.table = table.build(tuple(entries), self.device)
        numbers = [self.numbers(settings, scale) for settings in groups]
        padded = [row + [0.0] * (SETTINGS.value - len(row)) for row in numbers]
        self.settings = table.upload(padded, torch.float32, self.device)

    @classmethod
    def of(cls, jobs: Sequence[Job]) -> tuple["Fused | None", list[Job]]:
        """A batch of the jobs that the kernels take, and the others."""
        groups = {id(job.settings): job.settings for job in jobs}
        numbers = {identity: number for number, identity in enumerate(groups)}
        taken, entries, declined = [], [], []
        for job in jobs:
            entry = job.entry or cls.entry(job)
            if isinstance(entry, str):
                checks.decline(cls.NAME, entry)
                declined.append(job)
            else:
                job.entry = entry
                taken.append(job)
                entries.append((*entry, numbers[id(job.settings)]))
        return cls(taken, entries, list(groups.values())) if taken else None, declined

    @classmethod
    def keys(cls, job: Any) -> tuple[str, ...]:
        """Those of the job's state, in the order of the table's buffers."""
        return cls.KEYS

    @classmethod
    def sides(cls, job: Any) -> Sides | str:
        """The job's matrices, rows and columns, or what keeps the kernels from taking it."""
        raise NotImplementedError

    @staticmethod
    def variant(job: Any) -> tuple[Any, ...]:
        """What selects the binaries, beside the type."""
        return ()

    @classmethod
    def entry(cls, job: Job) -> table.Entry | str:
        """The job's entry without its group, or what keeps the kernels from taking it."""
        shape = cls.sides(job)
        if isinstance(shape, str):
            return shape
        weights, state, shard = job.weights, job.state, job.shard
        if shape[2] % BLOCK.value or job.local_range.start % BLOCK.value:
            return f"takes only rows and shards that divide into blocks of {BLOCK.value}"
        if not weights.is_contiguous() or weights.dtype is not job.gradient.dtype:
            return "takes only contiguous weights, with gradients of their type"
        if not all(map(Tensor.is_contiguous, state.values())):
            return "takes only contiguous state"
        addresses = [state[key].data_ptr() if key in state else 0 for key in cls.keys(job)]
        addresses = [weights.data_ptr(), state["step"].data_ptr(), *addresses]
        if math.gcd(*addresses) % ALIGNMENT:
            return f"takes only tensors that are aligned to {ALIGNMENT} bytes"
        height = shard.cuts[-1] if shard.group is not None and shard.splits_matrix else shape[1]
        assert isinstance(job.origin, int)
        return *shape, height, job.local_range.start, job.origin, *addresses

    @staticmethod
    def numbers(settings: dict[str, Any], scale: float) -> list[float]:
        """A group's settings, as the kernels read them."""
        raise NotImplementedError

    def measure(self, parts: Tensor | None = None) -> None:
        # Unlike the other tensors, gradients move from step to step.
        self.held = [aligned(job.gradient) for job in self.jobs]
        addresses = [gradient.data_ptr() for gradient in self.held]
        self.gradients = table.upload(addresses, torch.int64, self.device)
        self.tile_sums = self.empty(self.table.tiles)
        self.totals = self.empty(len(self.jobs))
        self.launch(sum_squares, self.gradients, self.tile_sums, parts, DTYPE=self.dtype)
        sums = self.tile_sums, self.totals
        launch(add_totals, (len(self.jobs),), self.table.fields, self.table.band, *sums)
        for number, job in self.sharded:
            job.sums = [self.totals[number : number + 1]]

    def prepare(self) -> None:
        self.is_due = self.empty(len(self.jobs), dtype=torch.bool)
        launch(judge, (1,), self.totals, self.is_due, len(self.jobs), self.headroom)
        if self.device.type == "cuda":
            flags = self.is_due.to("cpu", non_blocking=True)
            self.early_verdicts = flags, torch.cuda.current_stream(self.device).record_event()

    def launch(self, function: Any, *arguments: Any, **constants: Any) -> None:
        """With a program for each tile. One warp needs no barriers, and is quickest."""
        tiling = self.table.fields, len(self.jobs), self.table.band
        launch(function, (self.table.tiles,), *tiling, *arguments, **{"num_warps": 1} | constants)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)


def flat_sides(count: int, size: int) -> Sides:
    """For a rule that ignores rows and columns, the widest rows that fill a strip or less."""
    width = math.gcd(size, STRIP.value)
    return count, size // width, width


def decay_numbers(decay: float) -> list[float]:
    """What a moving average keeps, what it takes in, and the logarithm of the former."""
    return [decay, 1 - decay, math.log(decay) if decay else -1e3]
