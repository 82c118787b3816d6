"""Fine-tunes a model under FSDP2 with 4-bit Muon, and resumes on any number of ranks.

    torchrun --nproc-per-node 2 examples/distributed.py book.txt -o checkpoint

Run it again with more --steps to go on from the checkpoint.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import halfbyte


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("-o", "--output", type=Path, required=True, help="holds the checkpoints")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20, help="in all, with those already taken")
    parser.add_argument("--context", type=int, default=128, help="tokens in a rank's step")
    parser.add_argument("--lr", type=float, default=1e-3)
    return parser.parse_args()


def state_of(model: Any, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def resume(model: Any, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """The steps taken so far. A checkpoint gets its metadata last, so a torn one is passed over."""
    step = max((int(file.parent.name) for file in folder.glob("[0-9]*/.metadata")), default=0)
    if step:
        load(state := state_of(model, optimizer), checkpoint_id=folder / str(step))
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    return step


def main() -> None:
    options = parse_arguments()
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if has_gpu else torch.device("cpu")
    if has_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if has_gpu else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer(options.text.read_text("utf-8-sig")).input_ids, device=device)
    if len(tokens) < options.context:
        raise SystemExit(f"error: {options.text} is shorter than --context; use a longer text")
    sequences = tokens.unfold(0, options.context, options.context)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    for module in model.modules():
        if type(module).__name__ in model._no_split_modules:
            fully_shard(module)
    fully_shard(model)
    # The optimizer comes after sharding, which replaces the parameters.
    optimizer = halfbyte.optim.Muon(
        model,
        options.lr,
        adam_lr=options.lr,
        momentum_bits=4,
        aux="avalanche",
        adjust_lr="match_rms_adamw",
    )

    taken = resume(model, optimizer, options.output)
    for step in range(taken, options.steps):
        batch = sequences[(step * ranks + rank) % len(sequences)][None]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step + 1}: loss {loss.item():.3f}", flush=True)
    if options.steps > taken:
        save(state_of(model, optimizer), checkpoint_id=options.output / str(options.steps))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
