"""What the benchmarks share: the release build, measured processes, and tables."""

import functools
import itertools
import json
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
WORK = ROOT / "target" / "bench-files"
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

Record = dict[str, Any]


def output(*command: object) -> str:
    result = subprocess.run(
        [str(part) for part in command], capture_output=True, text=True, cwd=ROOT, input=""
    )
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr}")
    return result.stdout


def records(*command: object) -> list[Record]:
    return [json.loads(line) for line in output(*command).splitlines()]


@functools.cache
def program() -> Path:
    output("cargo", "build", "--release")
    return ROOT / "target" / "release" / "halfbyte"


def halfbyte(*arguments: object) -> Record:
    [record] = records(program(), *arguments, "--json")
    return record


@functools.cache
def quantized(model: str) -> Path:
    halfbyte("quantize", model, "-o", folder := WORK / Path(model).name, "--force")
    return folder


def cost(*command: object) -> tuple[float, float]:
    """A command's seconds, and its peak resident megabytes. Needs GNU time."""
    output("time", "-f", "%e %M", "-o", report := WORK / "cost.txt", *command)
    seconds, kilobytes = map(float, report.read_text().split())
    return seconds, kilobytes * 1.024e-3


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> str:
    """Prints each row as it comes, and returns the whole."""
    lines = []
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        lines.append("| " + " | ".join(map(str, row)) + " |")
        print(lines[-1], flush=True)
    print()
    return "\n".join(lines)
