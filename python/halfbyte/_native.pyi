from collections.abc import Sequence
from typing import Any, final

from halfbyte.optim._base import Request
from halfbyte.optim._parameters import Sides

__version__: str

@final
class Cpu:
    def __new__(cls, threads: int | None) -> Cpu: ...
    @property
    def kernels(self) -> str: ...

@final
class Method:
    @staticmethod
    def avalanche(given: dict[str, Any]) -> Method: ...
    def buffers(self, shape: Sides) -> dict[str, tuple[str, int]]: ...

def step(cpu: Cpu, requests: Sequence[Request], scale: float) -> list[bool]: ...
def run_command(arguments: Sequence[str]) -> int: ...
