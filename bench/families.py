"""Has llama.cpp run our GGUF of each family in tests/families, with transformers as the judge.

It needs llama-perplexity and llama-tokenize, and llama-completion for --real. It exits with 1 if a
check fails. The files of each family stay in target/bench-files/families.

"Found" is the KL at each position from transformers, on the source for q8_0 and on our decoded
weights for 4 bits. "Rounding" is what q8_0 weights alone cost in transformers. llama.cpp also
rounds each layer's input to 8 bits, so a right file is a small multiple of that away.
"""

import argparse
import importlib
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from harness import ROOT, WORK, output, print_table, program
from serving import AWKWARD, SCORED, log_probabilities, same_tokens

sys.path.insert(0, str(ROOT / "tests"))
import support

# This is tests/families. In an import statement, mypy would take the name for this file.
fixtures = importlib.import_module("families")

WIDE_FORMATS = ["iq4_xs", "q5_k"]
FORMATS = ["q8_0", "q4_0", "nvfp4", "mxfp4", *WIDE_FORMATS]
REAL_MODELS = ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]
NOT_COMPARABLE = {"phi3 sliding": "llama.cpp ignores Phi-3's window"}
# llama.cpp has no keys for these settings, so a refusal is as right as a file that agrees.
MAY_BE_REFUSED = ["llama yarn", "qwen3_moe dense layers"]
# Right files from llama.cpp's converter are 2 to 4 times the rounding away, and wrong ones 100.
MARGIN = 7
# More than this is no rounding, but a mistake in the decoded weights.
MAX_ROUNDING = 0.01

Row = list[object]


@dataclass(frozen=True)
class Distance:
    """Quantiles of the KL over positions."""

    median: float
    high: float

    @classmethod
    def between(cls, expected: torch.Tensor, found: torch.Tensor, is_mixture: bool) -> "Distance":
        # Rounding sends up to a tenth of a mixture's tokens to another expert, far from the rest.
        high = 0.8 if is_mixture else 0.98
        divergences = support.kl(expected, found)
        return cls(float(divergences.median()), float(divergences.quantile(high)))

    def is_within(self, rounding: "Distance") -> bool:
        return self.median <= MARGIN * rounding.median and self.high <= MARGIN * rounding.high

    def __str__(self) -> str:
        return f"{self.median:.5f}, {self.high:.5f}"


class Refused(Exception):
    """halfbyte declined to write something, in one line."""


@dataclass(frozen=True)
class Programs:
    halfbyte: Path
    tools: Path

    def quantize(self, source: object, target: Path, format: str, *flags: str) -> Path:
        command = [self.halfbyte, "quantize", source, "-o", target, "--format", format, *flags]
        result = subprocess.run([*map(str, command), "--force"], capture_output=True, text=True)
        if result.returncode in (1, 2):
            lines = result.stderr.splitlines()
            raise Refused(next(line for line in lines if line.startswith("error")))
        result.check_returncode()
        return target

    def decode(self, file: Path) -> Path:
        output(
            self.halfbyte,
            "convert",
            file,
            "-o",
            file.with_suffix(""),
            "--layout",
            "dense",
            "--force",
        )
        return file.with_suffix("")


def predictions(folder: Path, tokens: torch.Tensor) -> torch.Tensor:
    logits: torch.Tensor = support.their_logits(fixtures.load_family(folder), tokens)
    return logits[SCORED]


def compare(programs: Programs, name: str, formats: list[str]) -> Iterator[Row]:
    folder = WORK / "families" / name.replace(" ", "-")
    # llama.cpp demands Phi-3's own tokens of a model whose name holds "phi3".
    source = fixtures.save_family(name, folder / "source")
    is_mixture = fixtures.is_mixture(name)

    def decoded(format: str) -> Path:
        return programs.quantize(source, folder / f"dense-{format}", format, "--layout", "dense")

    file = programs.quantize(source, folder / "q8_0.gguf", "q8_0")
    tokens, found = log_probabilities(programs.tools, file)
    exact = predictions(fixtures.reference_of(source), tokens)
    rounding = Distance.between(exact, predictions(decoded("q8_0"), tokens), is_mixture)
    distance = Distance.between(exact, found, is_mixture)
    if not same_tokens(programs.tools, file, source, AWKWARD):
        verdict = "FAILED: other token ids"
    elif not rounding.median <= MAX_ROUNDING:
        verdict = "FAILED: wrong decoded weights"
    else:
        verdict = "ok" if distance.is_within(rounding) else "FAILED"
    yield [name, "q8_0", distance, rounding, verdict]

    for format in formats:
        if format == "q8_0":
            continue
        try:
            file = programs.quantize(source, folder / f"{format}.gguf", format)
        except Refused as refusal:
            yield [name, format, "", "", f"not written: {refusal}"]
            continue
        tokens, found = log_probabilities(programs.tools, file)
        # A file may have a substitute for blocks of 256 where a folder has none.
        dense = programs.decode(file) if format in WIDE_FORMATS else decoded(format)
        distance = Distance.between(predictions(dense, tokens), found, is_mixture)
        yield [name, format, distance, rounding, "ok" if distance.is_within(rounding) else "FAILED"]


def random_models(programs: Programs, names: list[str], formats: list[str]) -> Iterator[Row]:
    for name in names:
        if name in NOT_COMPARABLE:
            yield [name, "", "", "", f"not run: {NOT_COMPARABLE[name]}"]
            continue
        try:
            yield from compare(programs, name, formats)
        except subprocess.CalledProcessError as crash:
            yield [name, "", "", "", f"FAILED: {Path(crash.cmd[0]).name}: {cause(crash)}"]
        except Refused as refusal:
            outcome = "not written" if name in MAY_BE_REFUSED else "FAILED"
            yield [name, "", "", "", f"{outcome}: {refusal}"]
        except AssertionError as error:
            # transformers' report of missing or unexpected tensors is asserted to be empty.
            yield [name, "", "", "", f"FAILED: {str(error)[:300]}"]


def cause(crash: subprocess.CalledProcessError) -> str:
    lines: list[str] = (crash.stderr or crash.stdout).splitlines()
    telling = [line for line in lines if "error" in line or "ASSERT" in line or "panicked" in line]
    return next(iter(telling or lines[-1:]), f"exit code {crash.returncode}")


def real_models(programs: Programs) -> Iterator[Row]:
    question = "What is the capital of France? Answer in one sentence."
    for model in REAL_MODELS:
        file = programs.quantize(model, WORK / "served.gguf", "q4_0")
        text = support.ENGLISH.read_text() + AWKWARD
        agrees = same_tokens(programs.tools, file, model, text)
        yield [model, "token ids", "ok" if agrees else "FAILED"]
        chat = ["--jinja", "--single-turn", "--no-display-prompt", "-p", question]
        # SmolLM3 thinks first, and names the city while it does.
        limits = ["-n", 96, "-c", 1024, "--temp", 0]
        answer = output(programs.tools / "llama-completion", "-m", file, *chat, *limits).strip()
        yield [model, repr(answer), "ok" if "Paris" in answer else "FAILED"]


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("tools", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("names", nargs="*", help="families, or the first word of several")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--real", action="store_true", help="also ask two real models a question")
    parser.add_argument("--program", type=Path, help="a halfbyte to use, not the release build")
    options = parser.parse_args()
    names = [] if options.names else list(fixtures.FAMILIES)
    for wanted in options.names:
        matches = [name for name in fixtures.FAMILIES if wanted in (name, name.split()[0])]
        if not matches:
            parser.error(f"no family is called {wanted!r}; try {', '.join(fixtures.FAMILIES)}")
        names += matches

    WORK.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    programs = Programs((options.program or program()).resolve(), options.tools.resolve())
    header = ["Family", "Format", "Found: median, high", "Rounding", "Verdict"]
    report = print_table(header, random_models(programs, names, options.formats))
    if options.real:
        report += print_table(["Model", "Found", "Verdict"], real_models(programs))
    sys.exit("FAILED" in report)


if __name__ == "__main__":
    main()
