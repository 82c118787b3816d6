"""Compiles Triton's launches for GPUs that need not be there, and reads the binaries.

Triton cannot compile while TRITON_INTERPRET is set.
"""

import functools
import re
import subprocess
import tempfile
import types
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

WARP = 32


def compiled(capability: int, kernel: Any, *arguments: Any, **options: Any) -> Any:
    """The binary that this launch would run. It does all that a launch does, up to the driver."""
    triton.runtime.driver.set_active(_driver(capability))
    return kernel.run(*arguments, **options, warmup=True)


def spilled_bytes(binary: Any) -> int:
    return sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", _dump(binary, "-res-usage"))))


def loop_instructions(binary: Any, marker: str = "MMA") -> int:
    """What all threads of a program execute in a pass of its first loop that has `marker`."""
    listing = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", _dump(binary, "-sass"))
    instructions = {int(address, 16): text for address, text in listing}
    for address, text in instructions.items():
        if branch := re.search(r"BRA.*0x([0-9a-f]+)", text):
            body = [
                line for at, line in instructions.items() if int(branch[1], 16) <= at <= address
            ]
            if any(marker in line for line in body):
                return int(len(body) * binary.metadata.num_warps * WARP)
    raise ValueError(f"{binary.name} has no loop with {marker}")


@functools.cache
def _driver(capability: int) -> Any:
    return types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, WARP),
    )


def _dump(binary: Any, flag: str) -> str:
    with tempfile.NamedTemporaryFile() as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
        return subprocess.check_output(command, text=True)
