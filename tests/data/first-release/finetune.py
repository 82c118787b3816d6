"""Fine-tunes every weight of a language model on a text file, with Avalanche4Bit.

python examples/finetune.py my-text.txt -o tuned
halfbyte quantize tuned -o tuned-nvfp4
"""

import argparse
import resource
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfbyte


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the folder to create")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=2, help="sequences in a step")
    parser.add_argument("--context", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.context - 1) < 1 or not options.lr > 0:
        parser.error("--steps, --batch and --lr must be positive, and --context at least 2")
    if options.output.exists():
        sys.exit(f"error: {options.output} already exists; choose another output")
    return options


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def main() -> None:
    options = parse_arguments()
    try:
        text = options.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        sys.exit(f"error: cannot read {options.text} as UTF-8: {error}")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    if len(tokens) < options.context:
        sys.exit(f"error: {options.text} has {len(tokens)} tokens; use more, or lower --context")
    sequences = tokens.unfold(0, options.context, 1)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).train()
    optimizer = halfbyte.optim.Avalanche4Bit(model, lr=options.lr)
    warmup = max(1, options.steps // 10)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warmup, 1 - step / options.steps)
    )
    for step in range(1, options.steps + 1):
        batch = sequences[torch.randint(len(sequences), (options.batch,))]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        state = optimizer.state_nbytes() / 1e6
        print(
            f"step {step}: loss {loss.item():.3f}, optimizer state {state:.1f} MB, "
            f"peak memory {peak_megabytes():.0f} MB",
            flush=True,
        )

    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.output.parent) as staging:
        folder = Path(staging) / "model"
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        folder.rename(options.output)
    print(f"saved {options.output}")


if __name__ == "__main__":
    main()
