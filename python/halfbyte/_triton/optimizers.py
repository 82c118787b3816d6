"""Sorts an optimizer's jobs into batches for the kernels, and tries each kernel on first use."""

from collections import defaultdict
from collections.abc import Container
from typing import Any

import torch

from halfbyte._triton import checks, table
from halfbyte._triton.adamw import FusedAdamW
from halfbyte._triton.avalanche import FusedAvalanche
from halfbyte._triton.batch import Fused
from halfbyte._triton.muon import FusedMuon
from halfbyte.optim import _parameters, _state
from halfbyte.optim._method import Method
from halfbyte.optim._shards import Shard
from halfbyte.optim._tensor.avalanche import Avalanche
from halfbyte.optim._tensor.job import AdamW, Batch, Job
from halfbyte.optim._tensor.muon import Muon
from halfbyte.optim._tensor.stacked import likeness, runs

KINDS: dict[type[Job], type[Fused]] = {
    Avalanche: FusedAvalanche,
    AdamW: FusedAdamW,
    Muon: FusedMuon,
}
# Matrices iterate together until they have so many values. A stack is a batch of its own.
MUON_BATCH_VALUES = 1 << 28


def batched(jobs: list[Job], alone: Container[Job]) -> tuple[list[Batch], list[Job]]:
    """The batches, and the jobs that no kernel takes."""
    left = []
    alike = defaultdict(list)
    for job in jobs:
        kind = KINDS.get(type(job))
        if kind is None or not job.local_range:
            left.append(job)
            continue
        # The other rules take any shapes and settings in one launch.
        company: object = None
        if isinstance(job, Muon):
            company = job if job in alone or job.shard.group is not None else likeness(job)
        alike[kind, job.weights.dtype, kind.variant(job), company].append(job)
    batches: list[Batch] = []
    for (kind, dtype, variant, _), members in alike.items():
        longest = _most_matrices(members[0]) if kind is FusedMuon else table.MAX_ENTRIES.value
        for run in runs(members, longest):
            batch, declined = kind.of(run)
            device = run[0].weights.device
            if batch and checks.is_sound(kind.NAME, _trial, device, type(run[0]), dtype, variant):
                batches.append(batch)
                left += declined
            else:
                left += run
    return batches, left


def _most_matrices(job: Job) -> int:
    sides = job.shard.member.sides
    assert not isinstance(sides, int)
    if sides[0] > 1:
        return 1
    return min(-(-MUON_BATCH_VALUES // len(job.local_range)), table.MAX_ENTRIES.value)


def _trial(device: torch.device, rule: type[Job], dtype: torch.dtype, variant: Any) -> None:
    """Two steps from zero, by the kernels and by PyTorch."""
    method, shapes = _trial_case(rule, variant)
    results = []
    for is_fused in [False, True]:
        tensors = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]
        group = {"params": tensors, "kind": None}
        shards = [Shard.of(member) for member in _parameters.members(group, 0)]
        states = [_state.fitted({}, method, shard) for shard in shards]
        for step in range(2):
            for number, tensor in enumerate(tensors):
                tensor.grad = checks.sample(device, *tensor.shape, seed=2 * number + step).to(dtype)
            pairs = enumerate(zip(shards, states, strict=True))
            jobs = [rule(shard, method, state, number, 1.0) for number, (shard, state) in pairs]
            batches: list[Any] = [KINDS[rule].of(jobs)[0]] if is_fused else jobs
            for batch in batches:
                batch.measure()
                batch.prepare()
                batch.apply()
            for state in states:
                state["step"].fill_(step + 1)
        results.append(tensors)
    for expected, found in zip(*results, strict=True):
        checks.check_close(found, expected, 0.1 if rule is Muon else 0.02)


def _trial_case(rule: type[Job], variant: Any) -> tuple[Method, list[tuple[int, ...]]]:
    settings: dict[str, Any] = {"lr": 0.1, "weight_decay": 0.1, "seed": 0}
    if rule is Muon:
        bits, has_factors = variant
        settings |= {"momentum": 0.9, "nesterov": True, "momentum_bits": bits, "ns_steps": 5}
        settings |= {"adjust_lr": "original", "coefficients": "jordan", "match_joint_norm": False}
        settings |= {"transposed": False, "split": []}
        return Method("muon", settings), [(20 if has_factors else 4, 288)] * 2
    settings |= {"betas": (0.9, 0.99), "eps": 1e-12}
    shapes: list[tuple[int, ...]] = [(2, 12, 288), (288,)]
    if rule is AdamW:
        return Method("adamw", settings), shapes
    settings |= {"lossless": False, "block_size": 32, "rule": "corrected"}
    return Method("avalanche", settings | {"stochastic_rounding": variant[0]}), shapes
