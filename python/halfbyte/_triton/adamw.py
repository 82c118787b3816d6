"""Muon's auxiliary AdamW, on many parameters in one launch."""

from typing import Any

import triton.language as tl

from halfbyte._triton.batch import Fused, Sides, decay_numbers, flat_sides, settings_of
from halfbyte._triton.launching import kernel
from halfbyte._triton.rounding import (
    FOR_WEIGHTS,
    LEAST_ROOT,
    correction,
    descend,
    flush,
    next_step,
    noise_source,
)
from halfbyte._triton.table import (
    BUFFERS,
    FIRST_VALUE,
    STAGES,
    STRIP,
    WEIGHTS,
    WRITTEN_ROWS,
    locate,
    pointer,
    sides,
)
from halfbyte.optim._tensor.job import AdamW

BETA1, GAIN1, LOG1, BETA2, GAIN2, LOG2, EPS, UNSCALE, LR, DECAY = map(tl.constexpr, range(10))


@kernel()
def step_adamw(
    table, entries: tl.int32, band_rows: tl.int32, gradients, settings, is_due, DTYPE: tl.constexpr
):
    entry, number, _, band, _ = locate(table, entries, band_rows)
    if not tl.load(is_due + number):
        return
    rows, width = sides(entry)
    group = settings_of(entry, settings)
    beta1, gain1 = tl.load(group + BETA1), tl.load(group + GAIN1)
    beta2, gain2 = tl.load(group + BETA2), tl.load(group + GAIN2)
    unscale, decay = tl.load(group + UNSCALE), tl.load(group + DECAY)
    step = next_step(entry)
    root = tl.sqrt_rn(correction(step, tl.load(group + LOG2)))
    rate = tl.load(group + LR) * root / correction(step, tl.load(group + LOG1))
    eps = tl.maximum(tl.load(group + EPS) * root, LEAST_ROOT)
    weights, gradient = pointer(entry + WEIGHTS, DTYPE), pointer(gradients + number, DTYPE)
    momentum = pointer(entry + BUFFERS, tl.float32)
    variance = pointer(entry + BUFFERS + 1, tl.float32)
    source = noise_source(entry, FOR_WEIGHTS)
    first = tl.load(entry + FIRST_VALUE)
    column = tl.arange(0, STRIP)[None, :]
    bottom = tl.minimum((band + 1) * band_rows, rows)
    for top in tl.range(band * band_rows, bottom, WRITTEN_ROWS, num_stages=STAGES):
        row = top + tl.arange(0, WRITTEN_ROWS)[:, None]
        place = row * width + column
        inside = (row < rows) & (column < width)
        g = tl.load(gradient + place, inside, 0.0).to(tl.float32) * unscale
        m = flush(beta1 * tl.load(momentum + place, inside, 0.0) + gain1 * g)
        v = beta2 * tl.load(variance + place, inside, 0.0) + gain2 * g * g
        tl.store(momentum + place, m, inside)
        tl.store(variance + place, v, inside)
        update = m / (tl.sqrt_rn(v) + eps) * rate
        descend(weights + place, inside, update, decay, source, first + row * width)


class FusedAdamW(Fused):
    NAME = "AdamW"
    KEYS = ("momentum", "variance")

    @classmethod
    def sides(cls, job: AdamW) -> Sides:
        return flat_sides(1, len(job.local_range))

    @staticmethod
    def numbers(settings: dict[str, Any], scale: float) -> list[float]:
        beta1, beta2 = settings["betas"]
        rates = [settings["lr"], settings["lr"] * settings["weight_decay"]]
        return [*decay_numbers(beta1), *decay_numbers(beta2), settings["eps"], 1 / scale, *rates]

    def apply(self) -> None:
        self.launch(step_adamw, self.gradients, self.settings, self.is_due, DTYPE=self.dtype)
