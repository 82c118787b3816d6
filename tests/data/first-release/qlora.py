"""Trains a LoRA adapter on a 4-bit model, with Avalanche4Bit.

python examples/qlora.py my-text.txt -o adapter
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfbyte

HELD_OUT_SHARE = 0.1
MOST_HELD_OUT_SEQUENCES = 16


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 text file; its last tenth is held out")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the folder to create")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--format", default="nvfp4")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--context", type=int, default=256, help="tokens in a step")
    parser.add_argument("--lr", type=float, default=1e-3)
    options = parser.parse_args()
    if min(options.steps, options.rank, options.context - 1) < 1 or not options.lr > 0:
        parser.error("--steps, --rank and --lr must be positive, and --context at least 2")
    if options.output.exists():
        sys.exit(f"error: {options.output} already exists; choose another output")
    return options


def loss_on(model: Any, tokens: torch.Tensor) -> Any:
    return model(tokens[None], labels=tokens[None], use_cache=False).loss


@torch.no_grad()
def report(model: Any, sequences: torch.Tensor) -> None:
    mean = sum(loss_on(model.eval(), tokens).item() for tokens in sequences) / len(sequences)
    print(f"held-out loss {mean:.3f}", flush=True)


def main() -> None:
    options = parse_arguments()
    try:
        text = options.text.read_text(encoding="utf-8-sig")
        quantization = halfbyte.HalfbyteConfig(options.format)
    except (OSError, ValueError) as error:
        sys.exit(f"error: cannot start on {options.text}: {error}")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    kept = int(len(tokens) * HELD_OUT_SHARE)
    if kept < options.context:
        sys.exit(f"error: {options.text} has {len(tokens)} tokens; use more, or lower --context")
    training = tokens[:-kept].unfold(0, options.context, 1)
    held_out = tokens[-kept:].unfold(0, options.context, options.context)[:MOST_HELD_OUT_SEQUENCES]

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, quantization_config=quantization
    )
    model = peft.get_peft_model(base, peft.LoraConfig(r=options.rank, target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = halfbyte.optim.Avalanche4Bit(trained, lr=options.lr)
    report(model, held_out)
    for step, start in enumerate(torch.randint(len(training), (options.steps,)), 1):
        loss = loss_on(model.train(), training[start])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    report(model, held_out)

    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.output.parent) as staging:
        model.save_pretrained(Path(staging) / "adapter")
        (Path(staging) / "adapter").rename(options.output)
    print(f"saved {options.output}")


if __name__ == "__main__":
    main()
