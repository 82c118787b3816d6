"""Compiles launches for GPUs that need not be there, and prints what it found as JSON.

`compile_kernels.py all` takes every check of bench/gpu_checks.py, and otherwise one of each kind.
"""

import contextlib
import functools
import json
import sys
from unittest import mock

import binaries
import gpu_checks
import gpu_counts
import torch
from dry_run import as_on_a_gpu

from halfbyte._triton import checks

USUAL = ["nvfp4, 1 token", "nf4, 16 tokens", "W4A4, 40 tokens", "Experts", "4-bit cache"]
USUAL += ["nvfp4, short rows", "Avalanche4Bit, torch.bfloat16", "Muon, 4 bits"]
launched, tried = {}, {}
record = launched


def compile_for_each(kernel, *arguments, **options):
    for capability in [80, 90, 100]:
        binary = binaries.compiled(capability, kernel, *arguments, **options)
        record[binary.hash] = kernel.__name__, capability, binary


@functools.cache
def try_out(_, trial, *case):
    global record
    record = tried
    with mock.patch.object(checks, "check_close"):
        trial(*case)
    record = launched
    return True


with as_on_a_gpu(compile_for_each), mock.patch.object(checks, "is_sound", try_out):
    for name in gpu_checks.CHECKS if sys.argv[1:] else USUAL:
        # No kernel runs, so a factorization may meet any numbers.
        with contextlib.suppress(torch.linalg.LinAlgError), torch.no_grad():
            gpu_checks.CHECKS[name].compute(torch.device("cpu"))

report = {
    "compiled": sorted({(name, capability) for name, capability, _ in launched.values()}),
    "unchecked": sorted(launched[key][:2] for key in launched.keys() - tried.keys()),
    "spilled": [
        (name, capability, spilled)
        for name, capability, binary in launched.values()
        if (spilled := binaries.spilled_bytes(binary))
    ],
    "shared": max(binary.metadata.shared for *_, binary in launched.values()),
    "instructions": [gpu_counts.instructions_per_weight(f, 1) for f in ["nvfp4", "nf4", "int4"]],
}
print(json.dumps(report))
