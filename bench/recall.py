"""Recall from long contexts at each cache width: pass keys, and copying.

Facts are scattered through TEXT, and each is then asked for. A trial passes if greedy decoding
gives its whole answer. Every width gets the same trials, so differences are paired. Errors
are standard errors over trials, which understates them as far as a document's trials fail together.
"""

import argparse
import math
import random
import re
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from harness import SMALL, print_table
from transformers import AutoTokenizer

import halfbyte

WIDTHS = [(16, 16), (8, 4), (4, 4)]
COPIED_WORDS = 8
# These tokens hold the question and its answer.
MARGIN = 40


class Trial(NamedTuple):
    kind: str
    prompt: str
    answer: str


def make_facts(words: list[str], count: int, rng: random.Random) -> list[Trial]:
    """Each one's prompt is the opening of its own sentence."""
    facts = []
    for name in rng.sample(words, count):
        key = rng.randrange(10_000, 100_000)
        facts.append(Trial("Pass keys", f"\nThe pass key of the {name} is", f" {key}"))
        chosen = rng.sample(words, 3 + COPIED_WORDS)
        opening = " ".join(chosen[:3])
        rest = " ".join(chosen[3:])
        facts.append(Trial("Copying", f"\nThe list: {opening}", f" {rest}"))
    return facts


def make_trials(options: argparse.Namespace, length: int) -> list[Trial]:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rng = random.Random(length)
    text = options.text.read_text()
    words = sorted(set(re.findall(r" ([a-z]{4,8}) ", text)))
    trials = []
    for _ in range(options.documents):
        facts = make_facts(words, options.facts, rng)
        sentences = [f"{fact.prompt}{fact.answer}.\n" for fact in facts]
        room = length - MARGIN - len(tokenizer("".join(sentences)).input_ids)
        if room <= 0 or len(text) <= 8 * length:
            sys.exit(f"{length} tokens need fewer --facts, or a text of {8 * length} characters")
        start = rng.randrange(len(text) - 8 * length)
        filler = tokenizer.decode(tokenizer(text[start : start + 8 * length]).input_ids[:room])
        pieces = re.split(r"(?<=\.) ", filler)
        for sentence in sentences:
            pieces.insert(rng.randrange(len(pieces)), sentence)
        document = " ".join(pieces)
        trials += [fact._replace(prompt=document + fact.prompt) for fact in facts]
    return trials


def mean_and_error(values: list[float], digits: int) -> str:
    error = statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.mean(values):.{digits}f} ± {error:.{digits}f}"


def rows(options: argparse.Namespace) -> Iterator[list[object]]:
    engines = [halfbyte.Engine(options.model, options.format, bits) for bits in WIDTHS]
    for length in options.lengths:
        trials = make_trials(options, length)
        prompts, answers = [trial.prompt for trial in trials], [trial.answer for trial in trials]
        scores = [engine.score(prompts, answers) for engine in engines]
        for kind in ["Pass keys", "Copying"]:
            chosen = [index for index, trial in enumerate(trials) if trial.kind == kind]
            widest, *others = ([column[index] for index in chosen] for column in scores)
            cells = [mean_and_error([100.0 * score.is_greedy for score in widest], 0)]
            for narrower in others:
                pairs = list(zip(widest, narrower, strict=True))
                lost = sum(wide.is_greedy > narrow.is_greedy for wide, narrow in pairs)
                won = sum(wide.is_greedy < narrow.is_greedy for wide, narrow in pairs)
                change = mean_and_error([narrow - wide for wide, narrow in pairs], 3)
                cells += [f"{lost} / {won}", change]
            yield [kind, length, len(chosen), *cells]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--lengths", type=int, nargs="+", default=[2000, 4000, 8000])
    parser.add_argument("--documents", type=int, default=4, help="of each length")
    parser.add_argument("--facts", type=int, default=16, help="of each kind in a document")
    titles = ["Task", "Tokens", "Trials", "Passed at 16 bits, %"]
    for keys, values in WIDTHS[1:]:
        titles += [f"Lost / won at {keys},{values}", "Change in log-probability"]
    print_table(titles, rows(parser.parse_args()))


if __name__ == "__main__":
    main()
