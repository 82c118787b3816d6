"""KL against f32 of the exported weights in transformers, and of the same weights in halfbyte."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from harness import SMALL, halfbyte, print_table, quantized
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

WINDOWS, CONTEXT = 8, 512


def rows(model: str, text: Path) -> Iterator[list[str]]:
    tokens = AutoTokenizer.from_pretrained(model)(text.read_text(), add_special_tokens=False)
    windows = torch.tensor(tokens.input_ids[: WINDOWS * CONTEXT]).view(WINDOWS, 1, CONTEXT)
    original = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for rule in ["max", "search"]:
        folder = quantized(model, "--scale", rule)
        exported = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            quantization_config=CompressedTensorsConfig(dequantize=True),
        )
        total = 0.0
        for window in windows:
            p, q = (each(window).logits.log_softmax(-1) for each in [original, exported])
            total += (p.exp() * (p - q)).sum().item()
        ours = halfbyte("eval", folder, "--against", model, "--text", text)
        figures = [
            f"{total / windows.numel():.4f}",
            f"{ours['kl']:.4f}",
            f"{ours['perplexity']:.2f}",
        ]
        yield [f"`--scale {rule}`", *figures, f"{ours['top1']:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=SMALL)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    header = ["Weights", "KL in transformers", "KL in halfbyte", "Perplexity", "Top-1"]
    print_table(header, list(rows(options.model, options.text.resolve())))


if __name__ == "__main__":
    main()
