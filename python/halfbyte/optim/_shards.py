"""How FSDP2 divides a parameter among ranks, and what that means for its state.

A rank holds the part of each state buffer that belongs to its rows. Where a block of momentum
spans two ranks, both hold it. The state is thus the same as on one process, however it is divided.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from halfbyte import _private
from halfbyte.optim._method import Method
from halfbyte.optim._parameters import Member

BLOCKED = ("codes", "scales", "relative_scales", "residual")
# Every rank that has rows of a matrix holds these whole.
BY_COLUMN = ("columns", "right_codes", "right_scales")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def is_distributed(tensor: torch.Tensor) -> bool:
    return type(tensor) is not torch.nn.Parameter and hasattr(tensor, "device_mesh")


def local(tensor: Any) -> torch.Tensor:
    """This rank's part. It may require a gradient."""
    part: torch.Tensor = _private.local_shard(tensor) if is_distributed(tensor) else tensor
    return part


def _chunks(length: int, ranks: int) -> list[int]:
    """Where `torch.chunk` cuts, with both ends."""
    return [min(rank * -(-length // ranks), length) for rank in range(ranks + 1)]


class Shard(NamedTuple):
    """`cuts` says where in the first dimension each rank's part starts, and where the last ends."""

    member: Member
    cuts: list[int]
    rank: int = 0
    group: Any = None

    @classmethod
    def of(cls, member: Member) -> "Shard":
        tensor: Any = member.tensor
        length = tensor.shape[0] if tensor.ndim else 1
        if not is_distributed(tensor):
            return cls(member, [0, length])
        placements = tensor.placements
        divided = [
            axis for axis, placement in enumerate(placements) if not placement.is_replicate()
        ]
        if not divided:
            return cls(member, [0, length])
        axis = divided[0]
        mesh = tensor.device_mesh
        if len(divided) > 1 or type(placements[axis]).__name__ != "Shard" or placements[axis].dim:
            raise ValueError(
                f"{member.name} is placed as {placements}; halfbyte's optimizers take parameters "
                "that are sharded along their first dimension alone, as FSDP2 does by default"
            )
        if local(tensor).is_cpu and "cpu:" not in dist.get_backend_config(mesh.get_group(axis)):
            raise ValueError(
                f"{member.name} is offloaded to the CPU, where its process group cannot add up "
                'statistics; call init_process_group("cpu:gloo,cuda:nccl")'
            )
        cuts = _chunks(length, mesh.size(axis))
        return cls(member, cuts, mesh.get_local_rank(axis), mesh.get_group(axis))

    @property
    def splits_matrix(self) -> bool:
        """Otherwise each rank has whole matrices of a stack, or part of a vector."""
        sides = self.member.sides
        if self.group is None or isinstance(sides, int):
            return False
        count, rows, _ = sides
        return count == 1 and rows == self.cuts[-1] and rows > 1

    def values(self, rank: int) -> range:
        """A rank's part of the flattened parameter."""
        if self.group is None:
            return range(self.member.tensor.numel())
        inner = math.prod(self.member.tensor.shape[1:])
        return range(self.cuts[rank] * inner, self.cuts[rank + 1] * inner)

    def window(self, method: Method, key: str, length: int, rank: int) -> range:
        """A rank's part of a state buffer of that length."""
        if self.group is None or key in BY_COLUMN and self.splits_matrix:
            return range(length)
        if key in BLOCKED and (method.rule != "muon" or self.splits_matrix):
            values = self.values(rank)
            blocks = -(-self.member.tensor.numel() // method.block)
            end = -(-values.stop // method.block) * (length // blocks)
            return range(values.start // method.block * (length // blocks) if values else end, end)
        return range(*(length * cut // self.cuts[-1] for cut in self.cuts[rank : rank + 2]))

    def shared_blocks(self, block: int) -> list[int]:
        """The blocks of the flattened parameter that span ranks."""
        starts = (self.values(rank).start for rank in range(len(self.cuts) - 1))
        size = self.member.tensor.numel()
        return sorted({start // block for start in starts if start % block and start < size})

    def published(
        self, method: Method, key: str, buffer: torch.Tensor, length: int
    ) -> torch.Tensor:
        """A buffer as a DTensor of its whole length, which checkpoints can divide anew."""
        from torch.distributed.tensor import DTensor

        if self.group is None or key in BY_COLUMN and self.splits_matrix:
            return buffer
        windows = self._windows(method, key, length)
        cuts = _chunks(length, len(self.cuts) - 1)
        if not _are_chunks(windows, cuts):
            whole = buffer.new_empty(length)
            # Not every back end of torch.distributed takes 16-bit integers.
            padded = torch.nn.functional.pad(buffer, (0, max(map(len, windows)) - len(buffer)))
            parts = [torch.empty_like(padded).view(torch.uint8) for _ in windows]
            dist.all_gather(parts, padded.view(torch.uint8), self.group)
            for window, part in zip(windows, parts, strict=True):
                whole[window.start : window.stop] = part.view(buffer.dtype)[: len(window)]
            buffer = whole[cuts[self.rank] : cuts[self.rank + 1]].clone()
        tensor: Any = self.member.tensor
        layout = tensor.device_mesh, tensor.placements
        return DTensor.from_local(buffer, *layout, shape=torch.Size([length]), stride=(1,))

    def taken(self, method: Method, key: str, saved: Any) -> torch.Tensor:
        """This rank's part of a whole or a published buffer."""
        windows = self._windows(method, key, len(saved))
        if is_distributed(saved):
            tensor: Any = self.member.tensor
            is_alike = self.group is not None and (saved.device_mesh, saved.placements) == (
                tensor.device_mesh,
                tensor.placements,
            )
            if is_alike and _are_chunks(windows, _chunks(len(saved), len(windows))):
                return local(saved)
            narrow = saved.dtype is torch.int16
            saved = (saved.int() if narrow else saved).full_tensor().to(saved.dtype)
        buffer: torch.Tensor = saved[windows[self.rank].start : windows[self.rank].stop]
        return buffer

    def agreed(self, flags: torch.Tensor) -> list[bool]:
        """Whether each flag is set on every rank, so that all raise or none does."""
        counts = flags.float()
        if self.group is not None:
            dist.all_reduce(counts, dist.ReduceOp.MIN, self.group)
        return counts.bool().tolist()

    def _windows(self, method: Method, key: str, length: int) -> list[range]:
        return [self.window(method, key, length, rank) for rank in range(len(self.cuts) - 1)]


def _are_chunks(windows: list[range], cuts: list[int]) -> bool:
    return windows == list(map(range, cuts, cuts[1:]))


def refuse_flat(member: Member) -> None:
    tensor = member.tensor
    if type(tensor).__name__ == "FlatParameter" or any(
        getattr(tensor, mark, False) for mark in ("_is_flat_param", "_fsdp_flattened")
    ):
        raise ValueError(
            f"{member.name} is a flat shard of FSDP1, which hides the rows and columns that this "
            "optimizer needs; use torch.distributed.fsdp.fully_shard instead"
        )


def is_usual(tensor: torch.Tensor) -> bool:
    """Whether this is a plain tensor, in which `check_steppable` would find no fault."""
    gradient = tensor.grad
    return (
        type(tensor) in (torch.nn.Parameter, torch.Tensor)
        and type(gradient) is torch.Tensor
        and not tensor.is_meta
        and tensor.dtype is gradient.dtype in _FLOATS
        and tensor.layout is gradient.layout is torch.strided
        and not (tensor.is_neg() or gradient.is_neg())
    )


def check_steppable(member: Member) -> None:
    for tensor, what in [(member.tensor.grad, "gradient"), (member.tensor, "value")]:
        if tensor is not None and (fault := _fault(tensor, member.tensor)):
            raise RuntimeError(f"cannot step {member.name}: its {what} {fault}")


def _fault(tensor: Any, parameter: Any) -> str | None:
    if is_distributed(parameter):
        if getattr(tensor, "placements", None) != parameter.placements:
            return f"is not placed as {parameter.placements}; redistribute it"
        tensor = local(tensor)
    if tensor.layout != torch.strided:
        return "is sparse; use dense ones, as nn.Embedding(sparse=False) gives"
    if tensor.dtype not in _FLOATS:
        kind = "complex" if tensor.is_complex() else tensor.dtype
        return f"is {kind}; use float32, bfloat16 or float16"
    if tensor.is_meta:
        return "is on meta, which holds no values; move the model to a real device"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or tensor.is_neg():
        return f"is a {type(tensor).__name__} that does not hold its own values; use a plain tensor"
    return None
