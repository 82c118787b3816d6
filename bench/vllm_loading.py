"""Has vLLM's model classes load what halfbyte writes. It needs vLLM's wheel, but no GPU.

A folder passes if vLLM reads each tensor, fills each parameter, and ends with the values that it
has from our decoded copy, and if `inspect` finds no fault. Nothing is run: see vllm_on_cpu.py.
With --writer, another release writes the folders, and `inspect` must find fault with just those
that do not pass. It exits with 1 if a check fails.
"""

import argparse
import importlib
import json
import shutil
import subprocess
import sys
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import other_families
import torch
import transformers
import vllm_on_cpu
from harness import ROOT, WORK, print_table, program

sys.path.insert(0, str(ROOT / "tests"))
import support

# This is tests/families. In an import statement, mypy would take the name for this file.
fixtures = importlib.import_module("families")

KNOWN = [
    "llama yarn",
    "qwen3 fp8",
    "smollm3",
    "granite",
    "granitemoe",
    "mixtral",
    "qwen3_moe dense layers",
    "qwen3_5",
    "qwen3_5 vision",
    "qwen3_5_moe vision",
    "gemma3 vision",
    "gemma4 mixture",
    "gemma4 vision",
    "gpt_oss",
    "phi3",
    "mistral3 ministral3",
    "lfm2",
]
# vLLM reads these, though transformers does not.
PUBLISHED_KEYS = {"lfm2": {"conv_dim": 256, "block_dim": 256}}
COMPRESSED = ["--layout", "compressed-tensors"]
MODELOPT = ["--layout", "modelopt"]
INT4 = ["--range", "absmax", *COMPRESSED]
RECIPES = {
    "nvfp4": COMPRESSED,
    "modelopt": MODELOPT,
    "int4": ["--format", "int4", *INT4],
    "mix": ["--override", "[1].*=int4", *INT4],
    "skip": ["--skip", "[1].*", *COMPRESSED],
    "modelopt-skip": ["--skip", "[1].*", *MODELOPT],
    "w4a4": ["--activations", "--calibrate", str(support.ENGLISH), "--calibration-windows", "1"]
    + COMPRESSED,
}
# vLLM makes these for every checkpoint, and does without them.
CACHE_SCALES = tuple(
    f".{side}_{part}" for side in ["q", "k", "v", "prob"] for part in ["scale", "zero_point"]
)
# It makes these for weight-only layers too, and drops them after loading.
INPUT_SCALES = ("input_scale", "input_global_scale")


@dataclass(frozen=True)
class Programs:
    halfbyte: Path
    writer: Path


def attempt(*command: object) -> subprocess.CompletedProcess[str]:
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def vary(tensors: dict[str, torch.Tensor]) -> None:
    """Gives matrices unlike sizes, and a row that would need a subnormal scale."""
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and tensor.dtype == torch.bfloat16:
            tensor *= 1 + zlib.crc32(name.encode()) % 16 / 16
            tensor[..., 0, :] *= 2e-5


def save(name: str, folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    if name in other_families.CONFIGS:
        other_families.save(name, folder)
    else:
        fixtures.save_family(name, folder, torch.bfloat16, **PUBLISHED_KEYS.get(name, {}))
    support.edit_tensors(folder, vary)
    return folder


def objection(folder: Path, decoded: vllm_on_cpu.Loaded, is_w4a4: bool) -> str | None:
    """How vLLM fails on a folder whose decoded copy it has loaded."""
    try:
        loaded = vllm_on_cpu.load(folder)
    except Exception as error:
        return f"raises {describe(error)}"
    optional = CACHE_SCALES + (() if is_w4a4 else INPUT_SCALES)
    unfilled = [name for name in loaded.unfilled if not name.endswith(optional)]
    # Draft layers, for one, are not read from any checkpoint.
    unused = tuple(name.removesuffix("weight") for name in decoded.unread)
    if unread := [name for name in loaded.unread if not name.startswith(unused)]:
        return f"does not read {min(unread)}"
    if missed := set(unfilled) - set(decoded.unfilled):
        return f"does not fill {min(missed)}"
    for name, expected in decoded.parameters.items():
        found = vllm_on_cpu.decode(loaded.parameters, name).float()
        # The copy is rounded to bf16.
        if found.shape != expected.shape or not found.allclose(expected.float(), 2**-7, 0):
            return f"has other values in {name}"
    return None


def describe(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def check(programs: Programs, source: Path, recipe: str) -> list[object]:
    """What vLLM does, what `inspect` says, and the verdict."""
    folder = source.with_name(recipe)
    copy = source.with_name(f"{recipe}-decoded")
    result = attempt(programs.writer, "quantize", source, "-o", folder, "--force", *RECIPES[recipe])
    if result.returncode in (1, 2):
        return ["", "", f"not written: {result.stderr.splitlines()[-1]}"]
    result.check_returncode()
    conversion = [programs.halfbyte, "convert", folder, "-o", copy, "--layout", "dense", "--force"]
    attempt(*conversion).check_returncode()
    try:
        decoded = vllm_on_cpu.load(copy)
    except Exception as error:
        return ["", "", f"FAILED: even unquantized, {describe(error)}"]
    problem = objection(folder, decoded, recipe == "w4a4")
    faults = json.loads(attempt(programs.halfbyte, "inspect", folder, "--json").stdout)["faults"]
    is_right = bool(problem) == bool(faults)
    if programs.writer == programs.halfbyte:
        is_right &= not problem
    return [problem or "loads", next(iter(faults), "no fault"), "ok" if is_right else "FAILED"]


def rows(programs: Programs, names: list[str], recipes: list[str]) -> Iterator[list[object]]:
    for name in names:
        source = save(name, WORK / "vllm" / name.replace(" ", "-") / "source")
        for recipe in recipes:
            # Only the families that halfbyte runs can be calibrated.
            if recipe != "w4a4" or name not in other_families.CONFIGS:
                yield [name, recipe, *check(programs, source, recipe)]


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("names", nargs="*", help="of tests/families or other_families.py")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--program", type=Path, help="a halfbyte to use, not the release build")
    parser.add_argument("--writer", type=Path, help="another halfbyte, which quantizes")
    options = parser.parse_args()
    if unknown := set(options.names) - {*fixtures.FAMILIES, *other_families.CONFIGS}:
        parser.error(f"no family is called {min(unknown)!r}")

    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    halfbyte = (options.program or program()).resolve()
    programs = Programs(halfbyte, (options.writer or halfbyte).resolve())
    names = options.names or [*KNOWN, *other_families.CONFIGS]
    header = ["Family", "Recipe", "vLLM", "`inspect`", "Verdict"]
    sys.exit("FAILED" in print_table(header, rows(programs, names, options.recipes)))


if __name__ == "__main__":
    main()
