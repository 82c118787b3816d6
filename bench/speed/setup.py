"""What every part is given, and how it takes times."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from harness import Record, halfbyte, records

Rows = Iterator[list[str]]


@dataclass(frozen=True)
class Setup:
    tools: Path
    threads: int
    rounds: int
    ik: Path | None = None

    def limits(self) -> Record:
        command = ["cargo", "bench", "--quiet", "-p", "halfbyte", "--bench", "limits"]
        [limits] = records("env", f"HALFBYTE_THREADS={self.threads}", *command)
        return limits

    def bench(self, folder: Path, *options: object) -> Record:
        return halfbyte("bench", folder, "--repetitions", 1, "--threads", self.threads, *options)


def medians(measures: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, float]:
    """Taking turns spreads a busy spell of the machine over all sides, and leaves none its weights
    in the processor's cache."""
    turns = [[measure() for measure in measures.values()] for _ in range(rounds)]
    return dict(zip(measures, map(statistics.median, zip(*turns, strict=True)), strict=True))


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """After an untimed round."""
    measures = {label: functools.partial(seconds, call) for label, call in calls.items()}
    medians(measures, 1)
    return medians(measures, rounds)


def ratio(value: float, is_headline: bool = True) -> str:
    """The plot shows the ratios in bold."""
    return f"**{value:.2f}**" if is_headline else f"{value:.2f}"


def short(model: str) -> str:
    return model.split("-")[1]
