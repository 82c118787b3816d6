"""Fine-tunes with Muon, hands off to AdamW, quantizes with calibration, and generates with the
4-bit cache.

python examples/whole_way.py my-text.txt -o tuned-nvfp4
halfbyte run tuned-nvfp4
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfbyte

BATCH = 2
CONTEXT = 128
HELD_OUT = 4
CALIBRATION = 32
NEW_TOKENS = 160
MUON_SHARE = 0.75


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 text file; its end is held out")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the folder to create")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--lr", type=float, default=2e-4)
    options = parser.parse_args()
    if options.steps < 2 or not options.lr > 0:
        parser.error("--steps must be at least 2, and --lr positive")
    if options.output.exists():
        sys.exit(f"error: {options.output} already exists; choose another output")
    return options


def draw(tokens: torch.Tensor, count: int) -> torch.Tensor:
    return tokens.unfold(0, CONTEXT, 1)[torch.randint(len(tokens) - CONTEXT + 1, (count,))]


def train(model: Any, tokens: torch.Tensor, steps: int, lr: float) -> None:
    # With this adjustment, one rate suits both rules.
    optimizer = halfbyte.optim.Muon(model.train(), lr, adam_lr=lr, adjust_lr="match_rms_adamw")
    for step in range(steps):
        if step == int(MUON_SHARE * steps):
            print(f"handed {optimizer.handoff_to_adam(lr / 4)} matrices to AdamW")
        batch = draw(tokens, BATCH)
        model(batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def report(stage: str, model: Any, batch: torch.Tensor) -> None:
    loss = model.eval()(batch, labels=batch, use_cache=False).loss.item()
    print(f"{stage}: held-out loss {loss:.3f}, {model.get_memory_footprint() / 1e6:.2f} MB")


def main() -> None:
    options = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    try:
        ids = tokenizer(options.text.read_text("utf-8-sig"), verbose=False).input_ids
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: cannot read {options.text} as UTF-8: {error}")
    if len(ids) < (least := 2 * HELD_OUT * CONTEXT):
        sys.exit(f"error: {options.text} has {len(ids)} tokens; use at least {least}")
    tokens, held_out = torch.tensor(ids).tensor_split([-HELD_OUT * CONTEXT])
    held_out = held_out.view(HELD_OUT, CONTEXT)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    report("before", model, held_out)
    train(model, tokens, options.steps, options.lr)
    report("tuned", model, held_out)
    halfbyte.quantize_model(model, "nvfp4", calibration=list(draw(tokens, CALIBRATION)[:, None]))
    report("quantized", model, held_out)

    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.output.parent) as staging:
        model.save_pretrained(folder := Path(staging) / "model")
        tokenizer.save_pretrained(folder)
        folder.rename(options.output)

    model.set_attn_implementation("halfbyte")
    cache = halfbyte.KVCache(model.config, bits=4)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    [output] = model.generate(held_out[:1], cache=cache, do_sample=True, **lengths)
    print(tokenizer.decode(output[CONTEXT:]))
    usage = cache.memory_usage()
    print(f"cache: {usage['nbytes'] / 1e6:.2f} MB, {usage['ratio']:.1f} times smaller than fp16")


if __name__ == "__main__":
    main()
