"""Warns of weights that were merged into decoded ones, whose change rounding will erase."""

import warnings

import torch

from halfbyte import _native, _tensors

SAMPLE_VALUES = 4096
RUN = 16


def warn_if_near_grid(matrix: torch.Tensor) -> None:
    """`matrix` has a row per output."""
    rows, columns = matrix.shape
    width = min(columns, SAMPLE_VALUES) // RUN * RUN
    sample = matrix[rows // 2 :][: SAMPLE_VALUES // max(width, 1), :width]
    if _native.is_near_grid(_tensors.lend_floats(sample)):
        warnings.warn(
            "some weights lie on a 4-bit grid with a small change on top, which quantizing will "
            "round away; if that is a fine-tune, give the model to halfbyte.export before its "
            "adapter is merged",
            stacklevel=1,
        )
