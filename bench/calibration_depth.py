"""Calibration's time and memory on random models of 4 and 40 layers, beside `--dry-run`'s
estimates. Needs GNU time.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from harness import SMALL, WORK, cost, halfbyte, print_table, program
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

DEPTHS = [4, 40]


def random_model(layers: int) -> Path:
    """With the widths and the tokenizer of the small model."""
    folder = WORK / f"random-{layers}"
    config = AutoConfig.from_pretrained(SMALL, num_hidden_layers=layers)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    model.bfloat16().save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    return folder


def rows(text: Path) -> Iterator[list[object]]:
    recipes: dict[str, list[object]] = {
        "--calibrate": ["--calibrate", text],
        "--self-calibrate": ["--self-calibrate"],
        "--calibrate --effort high": ["--calibrate", text, "--effort", "high"],
    }
    for layers in DEPTHS:
        command = ["quantize", random_model(layers), "-o", WORK / "random-out", "--force"]
        for name, flags in recipes.items():
            estimate = halfbyte(*command, *flags, "--dry-run")
            figures = cost(program(), *command, *flags)
            expected = [estimate["estimated_seconds"], estimate["estimated_memory"] / 1e6]
            yield [layers, name, *(f"{figure:.0f}" for figure in [*figures, *expected])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="to calibrate on")
    titles = ["Layers", "Recipe", "Seconds", "Peak MB", "Estimated seconds", "Estimated MB"]
    print_table(titles, rows(parser.parse_args().text.resolve()))


if __name__ == "__main__":
    main()
