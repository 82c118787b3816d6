"""The command line beside the fastest of llama.cpp and ik_llama.cpp, over 4-bit types and settings.

Run it from bench/ as `python -m speed.engines --llama-cpp BIN --ik BIN`, with either peer or both.
"""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from harness import LARGE, SMALL, WORK, halfbyte, output, print_table, quantized
from huggingface_hub import hf_hub_download

from speed.setup import Rows, Setup, medians, ratio

MODELS = {
    "135M": SMALL,
    "1.7B": LARGE,
    "SmolLM3-3B": "HuggingFaceTB/SmolLM3-3B",
    "Granite 1B-A400M": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
PROMPT_TOKENS, NEW_TOKENS, DEPTH = 512, 64, 4096
SUPER_BLOCK = 256


@dataclass(frozen=True)
class Work:
    """A prefill if `new_tokens` is zero, and otherwise decoding after the prompt."""

    label: str
    prompt_tokens: int
    new_tokens: int = 0


@dataclass(frozen=True)
class Peer:
    name: str
    tools: Path
    model: str
    kind: str
    flags: str

    def __str__(self) -> str:
        return f"{self.name}, {self.kind.upper()}, `{self.flags}`"

    def rates(self, threads: int, works: list[Work]) -> list[float]:
        """Both programs time every prefill before any decoding, so `works` needs that order."""
        [prefill] = [work.prompt_tokens for work in works if not work.new_tokens] or [0]
        sizes: list[object] = ["-p", prefill, "-n", 0]
        for work in works[bool(prefill) :]:
            if not work.prompt_tokens:
                sizes[3] = work.new_tokens
            elif self.name == "ik_llama.cpp":
                sizes += ["-gp", f"{work.prompt_tokens},{work.new_tokens}"]
            else:
                sizes[3:] = [work.new_tokens, "-d", work.prompt_tokens]
        command = [self.tools / "llama-bench", "-m", gguf_file(self.model, self.kind)]
        options = ["-t", threads, "-r", 1, "-o", "json", *sizes, *self.flags.split()]
        report = output(*command, *options)
        return [float(run["avg_ts"]) for run in json.loads(report[report.index("[\n") :])]


@cache
def fits_super_blocks(model: str) -> bool:
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_text())
    return bool(config["hidden_size"] % SUPER_BLOCK == 0)


def gguf_file(model: str, kind: str) -> Path:
    """Good for timing. The head is as narrow as llama-quantize would make it."""
    file = WORK / f"{Path(model).name}-timed-{kind}.gguf"
    if not file.exists():
        head = "embed_tokens=" + ("q6_k" if fits_super_blocks(model) else "q8_0")
        halfbyte(
            "quantize", model, "-o", file, "--format", kind, "--scale", "max", "--override", head
        )
    return file


def candidates(setup: Setup, model: str, is_deep: bool) -> Iterator[Peer]:
    kinds = ["q4_0", "iq4_xs", "q4_k"] if fits_super_blocks(model) else ["q4_0", "iq4_nl"]
    caches = ["", " -ctk q8_0 -ctv q8_0", " -ctk q4_0 -ctv q4_0"] if is_deep else [""]
    # In a long context the cache matters, and the weights' type hardly does.
    for kind in kinds[: 1 if is_deep else None]:
        if setup.tools:
            for flags in ["-fa 0", *(f"-fa 1{flag}" for flag in caches)]:
                yield Peer("llama.cpp", setup.tools, model, kind, flags)
        if setup.ik:
            for flags in [f"-rtr {repack}{flag}" for repack in [0, 1] for flag in caches]:
                yield Peer("ik_llama.cpp", setup.ik, model, kind, flags)


def our_rate(setup: Setup, model: str, work: Work) -> float:
    if not work.new_tokens:
        result = setup.bench(quantized(model), "--prompt-tokens", work.prompt_tokens, "--tokens", 1)
        return float(result["prefill_tokens_per_s"])
    sizes = ["--prompt-tokens", 1, "--tokens", work.new_tokens, "--depth", work.prompt_tokens]
    return float(setup.bench(quantized(model), *sizes)["decode_tokens_per_s"])


def their_rate(setup: Setup, peer: Peer, work: Work) -> float:
    [rate] = peer.rates(setup.threads, [work])
    return rate


def compare(setup: Setup, name: str, works: list[Work]) -> Rows:
    """One try of each candidate picks the peer, which then takes turns with us."""
    model = MODELS[name]
    is_deep = works[0].prompt_tokens == DEPTH
    tries = {}
    for peer in candidates(setup, model, is_deep):
        # With a depth, llama.cpp would put its prefill after it too.
        together = not is_deep or peer.name == "ik_llama.cpp"
        rates = [] if together else [their_rate(setup, peer, work) for work in works]
        tries[peer] = rates or peer.rates(setup.threads, works)
        print(name, peer, tries[peer], file=sys.stderr)
    for index, work in enumerate(works):
        _, best = max(((rates[index], peer) for peer, rates in tries.items()), key=lambda p: p[0])
        measures: dict[str, Callable[[], float]] = {
            "ours": partial(our_rate, setup, model, work),
            "theirs": partial(their_rate, setup, best, work),
        }
        ours, theirs = medians(measures, setup.rounds).values()
        yield [
            f"{name} {work.label}",
            f"{ours:.1f}",
            f"{theirs:.1f}",
            str(best),
            ratio(ours / theirs),
        ]


def engines(setup: Setup, names: tuple[str, ...] = tuple(MODELS)) -> Rows:
    yield ["Tokens/s", "halfbyte NVFP4", "Best peer", "Its type and settings", "Ratio"]
    for name in names:
        yield from compare(
            setup, name, [Work("prefill", PROMPT_TOKENS), Work("decode", 0, NEW_TOKENS)]
        )
        if MODELS[name] == SMALL:
            prefill = Work(f"prefill of {DEPTH:,} tokens", DEPTH)
            yield from compare(setup, name, [prefill, Work("decode after them", DEPTH, NEW_TOKENS)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its llama-bench")
    parser.add_argument("--ik", type=Path, help="the same for ik_llama.cpp")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not (options.llama_cpp or options.ik):
        parser.error("name a peer with --llama-cpp or --ik")
    WORK.mkdir(parents=True, exist_ok=True)
    tools, ik = (path and path.resolve() for path in [options.llama_cpp, options.ik])
    rows = engines(Setup(tools, options.threads, options.rounds, ik), tuple(options.models))
    print_table(next(rows), rows)


if __name__ == "__main__":
    main()
