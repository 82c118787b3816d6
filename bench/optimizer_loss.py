"""Validation loss beside AdamW over a sweep of learning rates, with the curves drawn."""

import argparse
import functools
import multiprocessing
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import torch
from harness import SMALL, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from halfbyte.optim import Avalanche4Bit, Muon

OPTIMIZERS: dict[str, Callable[[torch.nn.Module, float], torch.optim.Optimizer]] = {
    "AdamW": lambda model, lr: torch.optim.AdamW(model.parameters(), lr, fused=True),
    "Avalanche4Bit": Avalanche4Bit,
    "Avalanche4Bit, in backward": functools.partial(Avalanche4Bit, in_backward=True),
    "Muon at AdamW's scale": lambda model, lr: Muon(
        model, lr, adam_lr=lr, adjust_lr="match_rms_adamw"
    ),
    "The same in 4 bits": lambda model, lr: Muon(
        model, lr, adam_lr=lr, adjust_lr="match_rms_adamw", momentum_bits=4
    ),
    "Muon": functools.partial(Muon, adam_lr=3e-3),
    "Muon, 8 bits": functools.partial(Muon, adam_lr=3e-3, momentum_bits=8),
    "Muon, 4 bits": functools.partial(Muon, adam_lr=3e-3, momentum_bits=4),
    "Muon, 4 bits + Avalanche4Bit": functools.partial(
        Muon, adam_lr=3e-3, momentum_bits=4, aux="avalanche"
    ),
}
SCRATCH_RATES, TUNING_RATES = (5e-4, 1e-3, 2e-3), (5e-5, 1e-4, 2e-4)


@dataclass(frozen=True)
class Task:
    title: str
    pretrained: str | None
    steps: int
    warmup: int
    batch: int
    context: int
    validation_rows: int
    seeds: tuple[int, ...]
    rates: dict[str, tuple[float, ...]]


TASKS = {
    "scratch": Task(
        title="A 2-layer byte-level Llama, from scratch",
        pretrained=None,
        steps=600,
        warmup=30,
        batch=16,
        context=64,
        validation_rows=1024,
        seeds=(0, 1),
        rates={"AdamW": SCRATCH_RATES, "Avalanche4Bit": SCRATCH_RATES}
        | {name: (0.02,) for name in OPTIMIZERS if name.partition(",")[0] == "Muon"},
    ),
    "finetune": Task(
        title="Fine-tuning SmolLM2-135M-Instruct",
        pretrained=SMALL,
        steps=100,
        warmup=10,
        batch=1,
        context=128,
        validation_rows=32,
        seeds=(0,),
        rates={"AdamW": TUNING_RATES, "Avalanche4Bit": TUNING_RATES},
    ),
}
# Stepping in the backward pass leaves nothing to clip.
TASKS["clipping"] = replace(
    TASKS["finetune"], rates={"Avalanche4Bit": (1e-4,), "Avalanche4Bit, in backward": (1e-4,)}
)
TASKS["muon"] = replace(
    TASKS["finetune"],
    steps=200,
    rates={"Muon at AdamW's scale": (1e-4,), "The same in 4 bits": (1e-4,)},
)


class Run(NamedTuple):
    optimizer: str
    lr: float
    seed: int


class Result(NamedTuple):
    curve: list[float]
    validation: float


def read_tokens(task: Task, path: Path) -> torch.Tensor:
    if task.pretrained is None:
        return torch.tensor(list(path.read_bytes()))
    tokenizer = AutoTokenizer.from_pretrained(task.pretrained)
    return torch.tensor(tokenizer(path.read_text(), verbose=False).input_ids)


def build_model(task: Task) -> Any:
    if task.pretrained:
        return AutoModelForCausalLM.from_pretrained(task.pretrained, dtype=torch.float32)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4}
    return AutoModelForCausalLM.from_config(
        LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    )


def train(task: Task, texts: list[Path], run: Run) -> Result:
    torch.set_num_threads(1)
    training, held_out = (read_tokens(task, path) for path in texts)
    sequences = training[:-1].unfold(0, task.context, 1)
    order = torch.Generator().manual_seed(run.seed)
    torch.manual_seed(run.seed)
    model = build_model(task)
    optimizer = OPTIMIZERS[run.optimizer](model, run.lr)
    # The rate warms up, stays level, and falls to zero over the second half.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, (step + 1) / task.warmup, 2 - 2 * step / task.steps)
    )
    curve = []
    for _ in range(task.steps):
        batch = sequences[torch.randint(len(sequences), (task.batch,), generator=order)]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        curve.append(loss.item())
    rows = held_out[: task.validation_rows * task.context].view(-1, task.context)
    with torch.no_grad():
        losses = [
            model(batch, labels=batch).loss.item() for batch in rows.view(-1, 8, task.context)
        ]
    return Result(curve, statistics.fmean(losses))


def draw(task: Task, best: dict[str, list[Result]], path: Path) -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    width = task.steps // 20
    for label, results in best.items():
        curve = torch.tensor([result.curve for result in results]).view(len(results), -1, width)
        axes.plot(range(width, task.steps + 1, width), curve.mean((0, 2)), label=label)
    axes.set(title=task.title, xlabel="Step", ylabel="Training loss")
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("texts", type=Path, nargs=2, help="the training and the validation text")
    parser.add_argument("--plot", type=Path, help="where to draw each optimizer's best curve")
    parser.add_argument("--processes", type=int, default=2)
    options = parser.parse_args()
    task = TASKS[options.task]
    runs = [
        Run(name, lr, seed)
        for name, rates in task.rates.items()
        for lr in rates
        for seed in task.seeds
    ]
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        outcomes = pool.map(functools.partial(train, task, options.texts), runs, chunksize=1)
    results = dict(zip(runs, outcomes, strict=True))

    rows = []
    best = {}
    for name, rates in task.rates.items():
        by_rate = {lr: [results[Run(name, lr, seed)] for seed in task.seeds] for lr in rates}
        means = {lr: statistics.fmean(r.validation for r in by_rate[lr]) for lr in rates}
        chosen = min(rates, key=means.__getitem__)
        best[f"{name}, lr {chosen:g}"] = by_rate[chosen]
        others = ", ".join(f"{means[lr]:.3f} at {lr:g}" for lr in rates if lr != chosen)
        rows.append(
            [name, f"{chosen:g}", ", ".join(f"{r.validation:.3f}" for r in by_rate[chosen]), others]
        )
    print_table(["Optimizer", "Best rate", "Validation loss, by seed", "Other rates"], rows)
    if options.plot:
        draw(task, best, options.plot)


if __name__ == "__main__":
    main()
