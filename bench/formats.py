"""The quality of every weight format, and what each way of choosing ranges does to it."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from harness import ROOT, SMALL, Record, print_table, program, records

FORMATS = "nvfp4,nf4,nf3,int2,int3,int4,int5,int6,int8,q4_0,q8_0"
RULES = [
    "--scale search",
    "--scale max",
    "--scale-shift",
    "--clip block_percentage:0.02",
    "--clip tensor_percentage:0.0001",
    "--clip zscore:4",
    "--clip iqr:3",
]
WHOLE_TENSOR_RULES = ["--scale search", "--scale max", "--clip tensor_percentage:0.0001"]


def evaluate(model: str, text: Path, *options: object) -> list[Record]:
    return records(program(), "eval", model, "--text", text, "--json", *options)


def format_rows(model: str, text: Path) -> Iterator[list[str]]:
    plot = ["--plot", ROOT / "docs" / "plots" / "formats.svg", "--force"]
    for row in evaluate(model, text, "--format", FORMATS, *plot):
        yield [row["format"], f"{row['bits_per_weight']:.2f}", f"{row['kl']:.4f}"]


def rule_rows(model: str, text: Path) -> Iterator[list[str]]:
    for rule in RULES:
        rows = evaluate(model, text, "--format", "int3,int4", *rule.split())
        if rule in WHOLE_TENSOR_RULES:
            rows += evaluate(model, text, "--format", "int5", "--block-size=tensor", *rule.split())
        yield [f"`{rule}`", *(f"{row['kl']:.3f}" for row in rows), *[""] * (3 - len(rows))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=SMALL)
    options = parser.parse_args()
    model, text = options.model, options.text.resolve()
    print_table(["Format", "Bits", "KL"], format_rows(model, text))
    print_table(["KL", "int3", "int4", "int5, one range per tensor"], rule_rows(model, text))


if __name__ == "__main__":
    main()
