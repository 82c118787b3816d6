"""Decoding with drafts and in batches, beside plain decoding. Sides take turns."""

import argparse
import colorsys
import inspect
import statistics
from collections.abc import Iterator

from harness import LARGE, SMALL, Record, halfbyte, print_table, quantized

SOURCE = inspect.getsource(colorsys.rgb_to_hls)
PROMPTS = {
    "Editing a file": "Here is a file. Rename the variable `sumc` to `total`, and reply with the "
    f"whole file.\n\n```python\n{SOURCE}```",
    "Prose": "Write a short story about a lighthouse keeper.",
    "Chat": "What should I think about before I adopt a dog?",
}
BATCHES = [1, 2, 4, 8, 16]


def drafts(options: argparse.Namespace) -> Iterator[list[str]]:
    def answer(prompt: str, speculate: object) -> Record:
        flags = ["--temperature", 0, "--max-tokens", options.tokens, "--speculate", speculate]
        return halfbyte("run", quantized(options.model), prompt, *flags)

    drafters = {"off": "off", "lookup": "lookup", "draft model": quantized(options.draft)}
    for task, prompt in PROMPTS.items():
        rounds = [
            {name: answer(prompt, drafter) for name, drafter in drafters.items()}
            for _ in range(options.rounds)
        ]
        if len({run["text"] for runs in rounds for run in runs.values()}) > 1:
            raise SystemExit(f"drafts changed the text of {task!r}")
        cells = [f"{statistics.median(runs['off']['tokens_per_s'] for runs in rounds):.1f}"]
        for name in ["lookup", "draft model"]:
            gains = [runs[name]["tokens_per_s"] / runs["off"]["tokens_per_s"] for runs in rounds]
            accepted = sum(runs[name]["accepted"] for runs in rounds)
            drafted = sum(runs[name]["drafted"] for runs in rounds)
            cells += [f"{statistics.median(gains):.2f}", f"{accepted} of {drafted}"]
        yield [task, *cells]


def batches(options: argparse.Namespace) -> Iterator[list[str]]:
    def rate(count: int) -> float:
        flags = ["--batch", count, "--prompt-tokens", 1, "--tokens", 24, "--repetitions", 1]
        return float(halfbyte("bench", quantized(options.model), *flags)["decode_tokens_per_s"])

    rounds = [[rate(count) for count in BATCHES] for _ in range(options.rounds)]
    rates = [statistics.median(column) for column in zip(*rounds, strict=True)]
    yield ["Tokens/s", *(f"{rate:.1f}" for rate in rates)]
    yield ["Over one", *(f"{rate / rates[0]:.2f}" for rate in rates)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--draft", default=SMALL)
    parser.add_argument("--tokens", type=int, default=192)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    titles = ["Task", "Plain, tokens/s", "Lookup", "Accepted", "Draft model", "Accepted"]
    print_table(titles, drafts(options))
    print_table(["Sequences", *map(str, BATCHES)], batches(options))


if __name__ == "__main__":
    main()
