"""What the benchmarks share: the release build, measured processes, and tables."""

import functools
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
        [str(part) for part in command], capture_output=True, text=True, cwd=ROOT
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


def quantized(model: str, *options: str) -> Path:
    folder = WORK / "".join([Path(model).name, *options])
    halfbyte("quantize", model, "-o", folder, "--force", *options)
    return folder


def print_table(header: list[str], rows: Iterable[Iterable[object]]) -> None:
    print("| " + " | ".join(header) + " |")
    print("|---" * len(header) + "|")
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
