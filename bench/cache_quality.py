"""What the key-value cache costs in quality, on the command line and in transformers."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import torch
from harness import SMALL, halfbyte, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

from halfbyte import KVCache

WINDOWS, CONTEXT = 4, 1024


def quality_rows(name: str, text: Path) -> Iterator[list[str]]:
    ids = AutoTokenizer.from_pretrained(name)(text.read_text()[:40000], add_special_tokens=False)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokens = torch.tensor(ids.input_ids)
    windows = tokens[: WINDOWS * CONTEXT].view(WINDOWS, 1, CONTEXT)
    references = [model(window).logits.log_softmax(-1) for window in windows]
    model.set_attn_implementation("halfbyte")
    for bits in [(4, 4), (8, 4), (8, 8)]:
        divergence = 0.0
        for window, reference in zip(windows, references, strict=True):
            logits = model(window, cache=KVCache(model.config, bits)).logits
            terms = reference.exp() * (reference - logits.log_softmax(-1))
            divergence += terms.sum(-1).mean().item() / WINDOWS
        widths = f"{bits[0]},{bits[1]}"
        options = ["--format", "none", "--context", CONTEXT, "--windows", WINDOWS, "--kv", widths]
        result = halfbyte("eval", name, "--text", text, *options)
        yield [widths, f"{result['kl']:.5f}", f"{divergence:.5f}", f"{result['top1']:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's test set")
    parser.add_argument("--model", default=SMALL)
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    header = ["Bits (K,V)", "KL, command line", "KL, transformers", "Top-1"]
    print_table(header, quality_rows(options.model, options.text.resolve()))


if __name__ == "__main__":
    main()
