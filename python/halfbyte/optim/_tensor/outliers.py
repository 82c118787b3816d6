"""Muon's low-bit momentum: a low-rank part, and a residual whose columns are normalized."""

from collections.abc import Callable

import torch
from torch import Tensor

from halfbyte.optim._state import State
from halfbyte.optim._tensor.rounding import NEGLIGIBLE, put


class Outliers:
    """What some of `count` matrices keep beside their codes, for the rows that this rank has.

    `add_up` sums a tensor over the ranks that share a matrix, which has `height` rows in all.
    """

    def __init__(
        self,
        state: State,
        matrices: slice,
        count: int,
        height: int,
        add_up: Callable[[Tensor], Tensor],
    ) -> None:
        self.buffers = {
            key: values.view(count, len(values) // count)[matrices]
            for key, values in state.items()
            if key == "columns" or key.startswith(("left_", "right_"))
        }
        self.height = height
        self.add_up = add_up
        self.has_factors = "right_codes" in state

    def join(self, normalized: Tensor) -> Tensor:
        """The momentum, from its decoded residual. Both are [matrix, row, column]."""
        residual = normalized * _units(self.buffers["columns"])
        if not self.has_factors:
            return residual
        return torch.baddbmm(residual, self._factor("left"), self._factor("right"))

    def separate(self, momentum: Tensor, is_due: Tensor) -> Tensor:
        """Stores the factors and the columns' units, and returns the residual that is to round."""
        if self.has_factors:
            self._fit(momentum, is_due)
            factors = self._factor("left"), self._factor("right")
            momentum = torch.baddbmm(momentum, *factors, alpha=-1)
        columns = self._mean_magnitudes(momentum)
        put(self.buffers["columns"], columns, is_due)
        return momentum * _units(columns).reciprocal()

    def _fit(self, momentum: Tensor, is_due: Tensor) -> None:
        """One power iteration from the old left factor."""
        # An empty direction starts from a column's signs, so that the first step finds loud ones.
        is_empty = self.buffers["right_scales"][:, None] == 0
        signs = torch.where(momentum[..., : is_empty.shape[2]] < 0, -1.0, 1.0).float()
        directions = self.add_up(momentum.mT @ signs.where(is_empty, self._factor("left")))
        basis, triangle = torch.linalg.qr(directions)
        # These are the signs that the core's Gram-Schmidt gives.
        basis = basis.where(triangle.diagonal(dim1=1, dim2=2)[:, None] >= 0, -basis)
        left = momentum @ basis
        # A row's one scale must suit quiet directions too, so their sizes move to the right.
        sizes = self._mean_magnitudes(left)
        inverses = torch.where(sizes > NEGLIGIBLE, 1 / sizes, 0.0)
        self._store("left", left * inverses[:, None], 1.0, is_due)
        self._store("right", basis.mT, sizes, is_due)

    def _mean_magnitudes(self, matrices: Tensor) -> Tensor:
        return self.add_up(matrices.abs().sum(1)) / self.height

    def _factor(self, side: str) -> Tensor:
        scales = self.buffers[f"{side}_scales"]
        width = self.buffers["right_scales" if side == "left" else "columns"].shape[1]
        codes = self.buffers[f"{side}_codes"].view(torch.int8).view(*scales.shape, width)
        return codes * scales[..., None]

    def _store(self, side: str, factor: Tensor, sizes: Tensor | float, is_due: Tensor) -> None:
        largest = factor.abs().amax(2)
        levels = factor * torch.where(largest > NEGLIGIBLE, 127 / largest, 0.0)[..., None]
        put(self.buffers[f"{side}_codes"].view(torch.int8), levels.round().flatten(1), is_due)
        put(self.buffers[f"{side}_scales"], largest / 127 * sizes, is_due)


def _units(columns: Tensor) -> Tensor:
    return columns.where(columns > NEGLIGIBLE, 1.0)[:, None]
