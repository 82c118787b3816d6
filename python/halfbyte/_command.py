"""Runs the command line, which owns its process's signals, in a process of its own."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

# The exit code for an unknown flag or value.
_BAD_USAGE = 2


def run(
    command: str, model: str | PathLike[str], options: Mapping[str, Any]
) -> tuple[dict[str, Any], list[str]]:
    """Returns the report and the notes. `options` are flags, spelled as keywords."""
    flags = [flag for key, value in options.items() for flag in _flags(key, value)]
    arguments = [sys.executable, "-m", "halfbyte", command, "--json", *flags, "--", model]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, stdin=subprocess.DEVNULL, encoding="utf-8", **pipes) as child:
        try:
            report, remarks = child.communicate()
        except BaseException:
            # Unlike a kill, this lets it remove its unfinished output.
            child.terminate()
            child.communicate()
            raise
    notes, _, error = _as_keywords(remarks).partition("error: ")
    if child.returncode == 0:
        return json.loads(report), _notes(notes)
    if child.returncode == _BAD_USAGE:
        error = error.partition("\nUsage:")[0].partition("\nFor more")[0]
    raise ValueError(" ".join(error.split()) or f"{command} ended with code {child.returncode}")


def _notes(remarks: str) -> list[str]:
    """The other lines report progress."""
    return re.findall(r"(?m)^note: (.*)", remarks)


def _flags(key: str, value: Any) -> Iterator[str]:
    flag = "--override" if key == "overrides" else "--" + key.replace("_", "-")
    if value is True:
        yield flag
    elif isinstance(value, Mapping):
        yield from (f"{flag}={glob}={format}" for glob, format in value.items())
    elif key == "clip" and isinstance(value, list | tuple):
        yield f"{flag}={':'.join(map(str, value))}"
    elif isinstance(value, list | tuple | set):
        yield from (f"{flag}={item}" for item in value)
    elif value is not None and value is not False:
        yield f"{flag}={value}"


def _as_keywords(message: str) -> str:
    def respell(flag: re.Match[str]) -> str:
        return "overrides" if flag[1] == "override" else flag[1].replace("-", "_")

    return re.sub(r"(?<![\w/-])--([a-z][a-z-]*)", respell, message)
