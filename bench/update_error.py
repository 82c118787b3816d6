"""How far Avalanche4Bit's 30th update is from that of f32 momentum, on real gradients."""

import argparse
import statistics
from pathlib import Path

import torch
from harness import SMALL, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

from halfbyte.optim import Avalanche4Bit

STEPS, CONTEXT = 30, 128
BETA1 = 0.9
BETA2 = 0.999
EPS = 1e-30


class Exact:
    """The corrected rule for one matrix, with momentum in f32."""

    def __init__(self, like: torch.Tensor) -> None:
        self.momentum = torch.zeros_like(like)
        self.rows = torch.zeros(len(like))
        self.columns = torch.zeros(like.shape[1])

    def observe(self, gradient: torch.Tensor) -> None:
        squares = gradient.square()
        self.momentum.lerp_(gradient, 1 - BETA1)
        self.rows.lerp_(squares.mean(1), 1 - BETA2)
        self.columns.lerp_(squares.mean(0), 1 - BETA2)

    def update(self) -> torch.Tensor:
        variance = torch.outer(self.rows / self.rows.mean(), self.columns / (1 - BETA2**STEPS))
        update = self.momentum / (1 - BETA1**STEPS) / variance.clamp(min=EPS).sqrt()
        return update / update.square().mean().sqrt().clamp(min=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=SMALL)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokens = AutoTokenizer.from_pretrained(options.model)(options.text.read_text(), verbose=False)
    matrices = {name: p for name, p in model.named_parameters() if p.ndim == 2}
    exact = {name: Exact(p) for name, p in matrices.items()}
    # The model stays as it is. Stand-ins that start each step at zero receive the updates.
    stand_ins = {name: torch.zeros_like(p) for name, p in matrices.items()}
    optimizer = Avalanche4Bit(stand_ins.items(), lr=1.0)
    for batch in torch.tensor(tokens.input_ids[: STEPS * CONTEXT]).view(STEPS, 1, CONTEXT):
        model.zero_grad()
        model(batch, labels=batch).loss.backward()
        for name, matrix in matrices.items():
            exact[name].observe(matrix.grad)
            stand_ins[name].zero_().grad = matrix.grad
        optimizer.step()
    updates = ((name, rule.update()) for name, rule in exact.items())
    errors = {name: ((stand_ins[name] + u).norm() / u.norm()).item() for name, u in updates}
    worst = max(errors, key=errors.__getitem__)
    row = [
        len(errors),
        f"{statistics.median(errors.values()):.3f}",
        f"{errors[worst]:.3f} ({worst})",
    ]
    print_table(["Matrices", "Median relative error", "Worst"], [row])


if __name__ == "__main__":
    main()
