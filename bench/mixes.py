"""KL against bytes: llama.cpp's mixes, made with an importance matrix, beside `--size` at each
one's size. llama-perplexity judges all, on four windows of WikiText and of Python's argparse.py.

With --reading, halfbyte reads llama.cpp's files instead, and compares KL and speed with its own.
"""

import argparse
import json
import os
import re
import subprocess
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from harness import ROOT, WORK, output, print_table, program, records

CONTEXT, WINDOWS, CALIBRATION_WINDOWS = 512, 4, 32
DECODED = 64
MIXES = ["Q3_K_S", "Q3_K_M", "IQ4_XS", "Q4_K_M", "Q5_K_M"]
CODE = Path(argparse.__file__)


@dataclass(frozen=True)
class Point:
    mix: str
    maker: str
    megabytes: float
    prose: float
    code: float
    seconds: float


@dataclass(frozen=True)
class Bench:
    halfbyte: Path
    tools: Path
    model: str
    reference: Path
    prose: Path
    calibration: Path
    effort: str

    def path(self, name: str) -> Path:
        return WORK / "mixes" / self.reference.stem / name

    def perplexity(self, file: Path, text: Path, *flags: object) -> str:
        base = self.path(f"{text.stem}.kld")
        options = ["-m", file, "-f", text, "-c", CONTEXT, "--chunks", WINDOWS, *flags]
        command = [self.tools / "llama-perplexity", *options, "--kl-divergence-base", base]
        return subprocess.check_output(list(map(str, command)), text=True, stderr=subprocess.STDOUT)

    def kl(self, file: Path, text: Path) -> float:
        if not self.path(f"{text.stem}.kld").exists():
            self.perplexity(self.reference, text)
        report = self.perplexity(file, text, "--kl-divergence")
        return float(re.findall(r"Mean +KLD: +([\d.]+)", report)[0])

    def theirs(self, mix: str) -> Path:
        matrix = self.path("imatrix.gguf")
        file = self.path(f"{mix}.gguf")
        if not matrix.exists():
            sample = ["-f", self.calibration, "-c", CONTEXT, "--chunks", CALIBRATION_WINDOWS]
            output(self.tools / "llama-imatrix", "-m", self.reference, *sample, "-o", matrix)
        if not file.exists():
            output(self.tools / "llama-quantize", "--imatrix", matrix, self.reference, file, mix)
        return file

    def judge(self, mix: str, maker: str, file: Path, seconds: float) -> Point:
        prose, code = self.kl(file, self.prose), self.kl(file, CODE)
        size = round(file.stat().st_size / 1e6, 1)
        return Point(mix, maker, size, prose, code, round(seconds))

    def compare(self, mix: str) -> Iterator[Point]:
        theirs = self.theirs(mix)
        ours = self.path(f"ours-{mix}.gguf")
        yield self.judge(mix, "llama.cpp", theirs, 0)
        flags = ["--size", theirs.stat().st_size, "--self-calibrate", "--effort", self.effort]
        start = time.monotonic()
        output(self.halfbyte, "quantize", self.model, "-o", ours, "--force", *flags)
        yield self.judge(mix, "halfbyte", ours, time.monotonic() - start)

    def read(self, mix: str) -> list[object]:
        """Our KL for llama.cpp's file counts every position, and its own only the later half."""
        file = self.theirs(mix)
        text = ["--text", self.prose, "--windows", WINDOWS, "--json"]
        [found] = records(self.halfbyte, "eval", file, "--against", self.model, *text)
        return [mix, f"{found['kl']:.4f}", f"{self.kl(file, self.prose):.4f}", *self.rates(file)]

    def rates(self, file: Path) -> list[str]:
        """Prefill and decode, here and in llama.cpp at its better attention setting."""
        threads = os.cpu_count()
        [ours] = records(self.halfbyte, "bench", file, "--threads", threads, "--json")
        work = ["-p", CONTEXT, "-n", DECODED, "-r", 2]
        options = [*work, "-t", threads, "-fa", "0,1", "-o", "jsonl"]
        runs = records(self.tools / "llama-bench", "-m", file, *options)
        prefill = max(run["avg_ts"] for run in runs if run["n_prompt"])
        decode = max(run["avg_ts"] for run in runs if run["n_gen"])
        return [
            f"{ours['prefill_tokens_per_s']:.1f} / {prefill:.1f}",
            f"{ours['decode_tokens_per_s']:.1f} / {decode:.1f}",
        ]


def draw(points: list[Point], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    for axes, text in zip(figure.subplots(1, 2, sharey=True), ["prose", "code"], strict=True):
        for maker in ["llama.cpp", "halfbyte"]:
            curve = sorted((p for p in points if p.maker == maker), key=lambda p: p.megabytes)
            sizes = [p.megabytes for p in curve]
            losses = [getattr(p, text) for p in curve]
            axes.semilogy(sizes, losses, "o-", label=maker)
            for point, size, loss in zip(curve, sizes, losses, strict=True):
                if maker == "llama.cpp":
                    axes.annotate(f"  {point.mix}", (size, loss), fontsize=7)
        axes.set(title="WikiText" if text == "prose" else "Code", xlabel="MB")
        axes.margins(x=0.12)
    figure.axes[0].set(ylabel="KL from the original")
    figure.axes[0].legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("tools", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("model", help="the original, as a hub id or a folder")
    parser.add_argument("reference", type=Path, help="the same as an f16 or bf16 GGUF file")
    parser.add_argument("test", type=Path, help="WikiText-2's test set")
    parser.add_argument("valid", type=Path, help="its validation set, for the importance matrix")
    parser.add_argument("--mixes", nargs="+", default=MIXES)
    parser.add_argument("--effort", choices=["fast", "high"], default="fast")
    parser.add_argument("--reading", action="store_true")
    parser.add_argument("--plot", action="store_true", help="redraw docs/plots/mixes.svg")
    parser.add_argument("--program", type=Path, help="a halfbyte to use, not the release build")
    options = parser.parse_args()
    reference, test, valid = (p.resolve() for p in [options.reference, options.test, options.valid])
    halfbyte = (options.program or program()).resolve()
    bench = Bench(
        halfbyte, options.tools.resolve(), options.model, reference, test, valid, options.effort
    )
    bench.path("").mkdir(parents=True, exist_ok=True)
    if options.reading:
        titles = ["File", "KL here", "KL in llama.cpp", "Prefill", "Decode"]
        print_table(titles, map(bench.read, options.mixes))
        return
    points: list[Point] = []
    for mix in options.mixes:
        for point in bench.compare(mix):
            points.append(point)
            print(json.dumps(asdict(point)), flush=True)
    if options.plot:
        draw(points, ROOT / "docs" / "plots" / "mixes.svg")


if __name__ == "__main__":
    main()
