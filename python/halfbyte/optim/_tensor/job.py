"""A step, in three phases between which ranks add up what they found."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from halfbyte.optim._method import Method
from halfbyte.optim._shards import Shard, local
from halfbyte.optim._state import State
from halfbyte.optim._tensor import rounding
from halfbyte.optim._tensor.rounding import Momentum, flush, put

# The values that are worked on at once.
CHUNK_VALUES = 1 << 23
# Those of small parameters or experts that are stepped at once.
BATCH_VALUES = 1 << 25
SPAN_VALUES = 2048
# Below this root a variance has underflowed.
LEAST_ROOT = torch.finfo(torch.float32).tiny ** 0.5


class Batch:
    """Jobs that are stepped together. No phase waits for the device.

    The first two phases leave in each job's `sums` what the ranks must then add up in place.
    """

    jobs: Sequence["Job"]
    # Whether each job's gradient is usable on every rank.
    is_due: Tensor
    # A copy of `is_due` on its way to the host, and the event of its arrival.
    early_verdicts: tuple[Tensor, torch.cuda.Event] | None = None
    has_moved = False
    # Whether `apply` itself adds one to the steps of the states.
    counts_steps = False

    def measure(self) -> None:
        pass

    def prepare(self) -> None:
        pass

    def apply(self) -> None:
        raise NotImplementedError


class Job(Batch):
    """The step of one parameter in PyTorch. Ranges count values of the whole, flattened."""

    sums: Sequence[Tensor] = ()
    # Its entry in the kernels' table, once they have taken it.
    entry: tuple[int, ...] | None = None

    def __init__(
        self, shard: Shard, method: Method, state: State, number: int, scale: float
    ) -> None:
        self.shard = shard
        self.rule = method.rule
        self.settings = method.settings
        self.block = method.block
        self.state = state
        self.scale = scale
        self.local_range = shard.values(shard.rank)
        self.weights = local(shard.member.tensor)
        gradient = shard.member.tensor.grad
        self.gradient = torch.zeros_like(self.weights) if gradient is None else local(gradient)
        self.origin: int | Tensor = rounding.origin(self.settings["seed"], number)

    @property
    def jobs(self) -> Sequence["Job"]:  # type: ignore[override]
        return [self]

    @property
    def span(self) -> int:
        return -(-SPAN_VALUES // self.block) * self.block

    def measure(self) -> None:
        flat = self.gradient.reshape(-1)
        self.total = self.zeros(1)
        for values in self.chunks():
            self.total += self.part(flat, values).float().square().sum()
        self.sums = [self.total]

    @functools.cached_property
    def is_due(self) -> Tensor:  # type: ignore[override]
        return (self.total[0] * min(self.scale, 1.0) ** -2).isfinite()

    def correction(self, decay: float) -> Tensor:
        """Turns a moving average that started at zero into a mean, as a divisor."""
        rate = math.log(decay) if decay else -math.inf
        return -((self.state["step"] + 1).float() * rate).expm1()

    def zeros(self, *shape: int) -> Tensor:
        return self.weights.new_zeros(shape, dtype=torch.float32)

    def chunks(self, values: range | None = None) -> Iterator[range]:
        values = self.local_range if values is None else values
        size = -(-CHUNK_VALUES // self.span) * self.span
        for start in range(values.start // size * size, values.stop if values else 0, size):
            yield range(max(start, values.start), min(start + size, values.stop))

    def part(self, flat: Tensor, values: range) -> Tensor:
        return flat[values.start - self.local_range.start : values.stop - self.local_range.start]

    def noise(self, purpose: int, values: range) -> Tensor:
        source = rounding.branch(self.origin, self.state["step"] + 1)
        return rounding.noise(rounding.branch(source, purpose), values, self.span)

    def descend(self, update: Callable[[range], Tensor], values: range | None = None) -> None:
        """Decays the weights and subtracts the update of each chunk."""
        flat = self.weights.reshape(-1)
        decay = self.settings["lr"] * self.settings["weight_decay"]
        for chunk in self.chunks(values):
            weights = self.part(flat, chunk)
            moved = weights.float() - (weights.float() * decay + update(chunk))
            if weights.dtype is not torch.float32:
                moved = rounding.narrow(moved, weights.dtype, self.noise(rounding.WEIGHTS, chunk))
            put(weights, moved, self.is_due)
        if not self.weights.is_contiguous():
            self.weights.copy_(flat.view(self.weights.shape))

    def share_edges(self, momentum: Callable[[range], Tensor]) -> list[Tensor]:
        """This rank's new momentum in the blocks that span ranks. Added up, those are whole."""
        self.edges = {
            index: self.zeros(self.block) for index in self.shard.shared_blocks(self.block)
        }
        for index, edge in self.edges.items():
            start = index * self.block
            if values := range(
                max(start, self.local_range.start), min(start + self.block, self.local_range.stop)
            ):
                edge[values.start - start : values.stop - start] = momentum(values)
        return list(self.edges.values())

    def store(self, momentum: Momentum, values: range, new: Tensor, is_random: bool) -> None:
        """Fills `new` up to whole blocks, with other ranks' values or with zeros, and rounds it."""
        lead = values.start % self.block
        tail = -values.stop % self.block
        whole = range(values.start - lead, values.stop + tail)
        blocks = torch.nn.functional.pad(new, (lead, tail)).view(-1, self.block)
        for row, start in [(0, whole.start), (-1, whole.stop - self.block)]:
            if start // self.block in self.edges:
                blocks[row] = self.edges[start // self.block]
        numbers = self.noise(rounding.MOMENTUM, whole) if is_random else None
        momentum.write(whole, blocks.flatten(), numbers, self.is_due)


class AdamW(Job):
    def apply(self) -> None:
        (beta1, beta2), flat = self.settings["betas"], self.gradient.reshape(-1)
        correction = self.correction(beta2).sqrt()
        rate = self.settings["lr"] * correction / self.correction(beta1)
        eps = (self.settings["eps"] * correction).clamp(min=LEAST_ROOT)

        def update(values: range) -> Tensor:
            g = self.part(flat, values).float() / self.scale
            m, v = (self.part(self.state[key], values) for key in ("momentum", "variance"))
            put(m, flush(beta1 * m + (1 - beta1) * g), self.is_due)
            put(v, beta2 * v + (1 - beta2) * g * g, self.is_due)
            return torch.div(m, v.sqrt() + eps).mul_(rate)

        self.descend(update)
