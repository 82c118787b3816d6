"""Keeps the jobs that kernels took, so that the next step need not check them again."""

from collections.abc import Hashable

from torch import Tensor

from halfbyte.optim._method import Method
from halfbyte.optim._parameters import Member
from halfbyte.optim._state import State
from halfbyte.optim._tensor.job import Job


class KnownJobs:
    """By their parameters' numbers. Between steps they hold neither gradients nor state."""

    def __init__(self) -> None:
        self._jobs: dict[int, tuple[Hashable, Job]] = {}

    def find(
        self, number: int, member: Member, method: Method, state: State, scale: float
    ) -> Job | None:
        """The job for a plain tensor's step, if nothing has moved since it was kept."""
        if number not in self._jobs:
            return None
        fingerprint, job = self._jobs[number]
        if job.weights is not member.tensor or fingerprint != _fingerprint(member, method, state):
            del self._jobs[number]
            return None
        assert member.tensor.grad is not None
        job.gradient = member.tensor.grad
        job.state = state
        job.settings = method.settings
        job.scale = scale
        return job

    def keep(self, jobs: dict[int, Job], members: dict[int, tuple[Member, Method]]) -> None:
        """Ends a step. Shards are dropped, and so are PyTorch's jobs, which hold its results."""
        for number, job in jobs.items():
            if job.entry is None or job.weights is not members[number][0].tensor:
                self._jobs.pop(number, None)
                continue
            if number not in self._jobs or self._jobs[number][1] is not job:
                self._jobs[number] = _fingerprint(*members[number], job.state), job
            del job.gradient, job.state


def _fingerprint(member: Member, method: Method, state: State) -> Hashable:
    tensor = member.tensor
    layout = member.sides, tensor.dtype, tensor.is_contiguous(), tensor.data_ptr()
    return method.structure, layout, *state, *map(Tensor.data_ptr, state.values())
