"""A Muon step over a model's hidden matrices, beside the same iteration in f32 torch."""

import argparse
import functools

import torch
from harness import SMALL, print_table
from optimizer_speed import median_times
from transformers import AutoModelForCausalLM

from halfbyte.optim import Muon


def torch_iteration(gradients: list[torch.Tensor]) -> None:
    """Only the iteration, without the momentum or the update that a step would add."""
    for gradient in gradients:
        x = gradient / gradient.norm()
        x = x.T if x.shape[0] > x.shape[1] else x
        for _ in range(5):
            gram = x @ x.T
            polynomial = gram.addmm(gram, gram, beta=-4.7750, alpha=2.0315)
            x = x.addmm(polynomial, x, beta=3.4445)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    batch = torch.randint(model.config.vocab_size, (1, 256))
    model(batch, labels=batch).loss.backward()
    hidden = Muon(model).param_groups[0]["params"]
    steps = {
        "The iteration in f32 torch": functools.partial(torch_iteration, [p.grad for p in hidden])
    }
    for bits in [32, 4]:
        steps[f"`Muon(momentum_bits={bits})`"] = functools.partial(
            Muon(hidden, momentum_bits=bits).step
        )
    times = median_times(list(steps.values()), options.rounds)
    rows = (
        [name, f"{own:.2f} s", f"{times[0] / own:.2f}"]
        for name, own in zip(steps, times, strict=True)
    )
    print_table([f"{len(hidden)} matrices", "Time", "Speed-up"], rows)


if __name__ == "__main__":
    main()
