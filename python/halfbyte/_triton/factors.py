"""The 8-bit factors of a batch's 4-bit momentum, by the method of `optim._tensor.outliers`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfbyte._triton.batch import Fused
from halfbyte._triton.launching import count_tiles, kernel, launch
from halfbyte._triton.rounding import NEGLIGIBLE, nearest
from halfbyte._triton.table import BUFFERS, COUNT, FIELDS, HEIGHT, pointer
from halfbyte.optim._tensor.iteration import without_autocast

KEYS = ("left_codes", "left_scales", "right_codes", "right_scales")
# The fields of each factor's codes. Its scales have the next.
LEFT = BUFFERS
RIGHT = BUFFERS + 2
ROWS, COLUMNS = tl.constexpr(8), tl.constexpr(128)
# Added to the Gram matrix's diagonal, in proportion and outright, so that it is never singular.
RIDGE, FLOOR = 1e-10, 1e-200


@triton.jit
def _place(table, rows):
    """This program's entry and its number, and its rows within the entry and within the batch."""
    bands = tl.cdiv(rows, ROWS)
    matrix = (tl.program_id(0) // bands).to(tl.int64)
    row = tl.program_id(0) % bands * ROWS + tl.arange(0, ROWS)[:, None]
    count = tl.load(table + COUNT)
    number = matrix // count
    return table + number * FIELDS, number, matrix, matrix % count, row


@kernel()
def read_factor(table, rows: tl.int32, width: tl.int32, values, FIELD: tl.constexpr):
    entry, _, matrix, member, row = _place(table, rows)
    codes = pointer(entry + FIELD, tl.int8) + (member * rows + row) * width
    scales = tl.load(pointer(entry + FIELD + 1, tl.float32) + member * rows + row, row < rows, 0.0)
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        decoded = tl.load(codes + column, inside, 0).to(tl.float32) * scales
        tl.store(values + (matrix * rows + row) * width + column, decoded, inside)


@kernel()
def seed_directions(table, rows: tl.int32, rank: tl.int32, factor, momenta, width: tl.int32):
    """An empty direction of the left factor starts from the signs of a column."""
    entry, _, matrix, member, row = _place(table, rows)
    scales = pointer(entry + RIGHT + 1, tl.float32) + member * rank
    for left in range(0, rank, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        is_empty = (row < rows) & (tl.load(scales + column, column < rank, 1.0) == 0)
        momentum = tl.load(momenta + (matrix * rows + row) * width + column, is_empty, 0.0)
        signs = tl.where(momentum < 0, -1.0, 1.0)
        tl.store(factor + (matrix * rows + row) * rank + column, signs, is_empty)


@triton.jit
def _load_normalized(values, sums, height, column, inside, width, FIELD: tl.constexpr):
    loaded = tl.load(values + column, inside, 0.0)
    if FIELD == LEFT:
        sizes = tl.load(sums + column, column < width, 0.0) / height
        loaded *= tl.where(sizes > NEGLIGIBLE, 1 / tl.maximum(sizes, NEGLIGIBLE), 0.0)
    return loaded


@kernel()
def write_factor(table, rows: tl.int32, width: tl.int32, values, sums, is_due, FIELD: tl.constexpr):
    """Rounds `values` in place, and stores their codes. Each direction's size moves from the left
    factor to the right, and is its entry in `sums` over the matrix's height."""
    entry, number, matrix, member, row = _place(table, rows)
    if not tl.load(is_due + number):
        return
    height = tl.load(entry + HEIGHT).to(tl.float32)
    values += (matrix * rows + row) * width
    sums += matrix * (width if FIELD == LEFT else rows)
    peaks = tl.zeros((ROWS, COLUMNS), tl.float32)
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        loaded = _load_normalized(values, sums, height, column, inside, width, FIELD)
        peaks = tl.maximum(peaks, tl.abs(loaded))
    largest = tl.max(peaks, 1)[:, None]
    inverses = tl.where(largest > NEGLIGIBLE, 127 / tl.maximum(largest, NEGLIGIBLE), 0.0)
    scales = largest / 127
    if FIELD == RIGHT:
        scales *= tl.load(sums + row, row < rows, 0.0) / height
    tl.store(pointer(entry + FIELD + 1, tl.float32) + member * rows + row, scales, row < rows)
    codes = pointer(entry + FIELD, tl.int8) + (member * rows + row) * width
    # Threads may read the values in another order than they write them.
    tl.debug_barrier()
    for left in range(0, width, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        inside = (row < rows) & (column < width)
        loaded = _load_normalized(values, sums, height, column, inside, width, FIELD)
        levels = nearest(loaded * inverses)
        tl.store(codes + column, levels.to(tl.int8), inside)
        tl.store(values + column, levels.to(tl.float32) * scales, inside)


class Factors:
    """The decoded factors of a batch whose momenta have this shape."""

    def __init__(self, batch: Fused, shape: tuple[int, int, int]) -> None:
        self.batch = batch
        matrices, rows, width = shape
        rank = len(batch.jobs[0].state["right_scales"]) * len(batch.jobs) // matrices
        self.left = batch.empty(matrices, rows, rank)
        self.right = batch.empty(matrices, rank, width)
        self._launch(read_factor, self.left, FIELD=LEFT)
        self._launch(read_factor, self.right, FIELD=RIGHT)

    def product(self) -> Tensor:
        with without_autocast(self.left):
            return self.left @ self.right

    def separate(self, momenta: Tensor) -> None:
        """Stores new factors, and subtracts their product from `momenta`."""
        batch = self.batch
        add_up = batch.jobs[0].add_up  # type: ignore[attr-defined]
        self._launch(seed_directions, self.left, momenta, momenta.shape[2])
        with without_autocast(momenta):
            self.right.copy_(_orthonormal_rows(add_up(momenta.mT @ self.left).mT))
            torch.bmm(momenta, self.right.mT, out=self.left)
            sums = add_up(torch.linalg.vector_norm(self.left, 1, 1))
            self._launch(write_factor, self.left, sums, batch.is_due, FIELD=LEFT)
            self._launch(write_factor, self.right, sums, batch.is_due, FIELD=RIGHT)
            momenta.baddbmm_(self.left, self.right, alpha=-1)

    def _launch(self, function: Any, factor: Tensor, *arguments: Any, **constants: Any) -> None:
        matrices, rows, width = factor.shape
        grid = (matrices * count_tiles(rows, ROWS.value),)
        launch(
            function, grid, self.batch.table.fields, rows, width, factor, *arguments, **constants
        )


def _orthonormal_rows(matrices: Tensor) -> Tensor:
    """Gram-Schmidt's result by Cholesky QR, which unlike Householder's takes a batch at once.

    The Gram matrix squares the condition number, so it is in f64.
    """
    wide = matrices.double()
    gram = wide @ wide.mT
    gram.diagonal(dim1=1, dim2=2).mul_(1 + RIDGE).add_(FLOOR)
    triangle, _ = torch.linalg.cholesky_ex(gram)
    rows: Tensor = torch.linalg.solve_triangular(triangle, wide, upper=False)
    return rows
