"""The quality of every weight format, and what each way of choosing ranges does to it."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import ROOT, SMALL, Record, print_table, program, records
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import halfbyte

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


def error_rows(model: str) -> Iterator[list[str]]:
    stored = load_file(hf_hub_download(model, "model.safetensors"))
    weights = [tensor.float() for name, tensor in stored.items() if name.endswith("proj.weight")]
    total = sum(tensor.square().sum().item() for tensor in weights)
    rules: dict[str, dict[str, Any]] = {
        "--scale search": {},
        "--scale max": {"scale": "max"},
        "--clip block_percentage:0.02": {"clip": ("block_percentage", 0.02)},
        "--clip zscore:4": {"clip": ("zscore", 4)},
    }

    def error(format: str, **options: Any) -> str:
        misses = (
            halfbyte.quantize(matrix, format, **options).dequantize() - matrix for matrix in weights
        )
        return f"{(sum(miss.square().sum().item() for miss in misses) / total) ** 0.5:.3f}"

    for label, rule in rules.items():
        whole = error("int4", block_size="tensor", **rule)
        yield [f"`{label}`", error("int2", **rule), error("int4", **rule), whole]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=SMALL)
    options = parser.parse_args()
    model = options.model
    text = options.text.resolve()
    print_table(["Format", "Bits", "KL"], format_rows(model, text))
    print_table(["KL", "int3", "int4", "int5, one range per tensor"], rule_rows(model, text))
    print_table(["Error", "int2", "int4", "int4, one range per tensor"], error_rows(model))


if __name__ == "__main__":
    main()
