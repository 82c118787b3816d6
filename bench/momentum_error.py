"""How far low-bit momentum turns Muon's update, on a pretrained model's real gradients.

The model stays as it is. Every eighth update of each matrix is summed, and the sum is compared
with that of f32 momentum.
"""

import argparse
import statistics
from pathlib import Path

import torch
from harness import SMALL, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer

from halfbyte.optim import Muon

STEPS, CONTEXT, EVERY = 40, 128, 8
LAYERS = (3, 15, 28)
PROJECTIONS = ("self_attn.q_proj", "self_attn.v_proj", "mlp.up_proj", "mlp.down_proj")


def summed_updates(
    gradients: list[tuple[torch.Tensor, ...]], bits: int
) -> tuple[list[torch.Tensor], float]:
    """Also returns the bytes of state a parameter."""
    stand_ins = [torch.zeros_like(gradient) for gradient in gradients[0]]
    optimizer = Muon([{"params": stand_ins, "use_muon": True}], momentum_bits=bits)
    for step, each in enumerate(gradients, 1):
        for stand_in, gradient in zip(stand_ins, each, strict=True):
            stand_in.grad = gradient
        optimizer.step(lr=float(step % EVERY == 0))
    return stand_ins, optimizer.state_nbytes() / sum(tensor.numel() for tensor in stand_ins)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32).requires_grad_(False)
    names = [f"model.layers.{layer}.{name}.weight" for layer in LAYERS for name in PROJECTIONS]
    weights = [model.get_parameter(name).requires_grad_() for name in names]
    tokens = AutoTokenizer.from_pretrained(SMALL)(options.text.read_text(), verbose=False).input_ids
    batches = torch.tensor(tokens[: STEPS * CONTEXT]).view(STEPS, 1, CONTEXT)
    gradients = [torch.autograd.grad(model(x, labels=x).loss, weights) for x in batches]
    exact, _ = summed_updates(gradients, 32)
    rows = []
    for bits in [8, 4]:
        updates, size = summed_updates(gradients, bits)
        pairs = zip(updates, exact, strict=True)
        cosines = [torch.cosine_similarity(a.flatten(), b.flatten(), 0).item() for a, b in pairs]
        rows.append(
            [bits, f"{size:.3f}", f"{statistics.median(cosines):.3f}", f"{min(cosines):.3f}"]
        )
    print_table(["Bits", "Bytes a parameter", "Median cosine", "Worst"], rows)


if __name__ == "__main__":
    main()
