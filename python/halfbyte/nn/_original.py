"""The inputs and gradients that layers have in the model before it is quantized."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map

from halfbyte.nn._blocks import Blocks
from halfbyte.nn._watcher import Layer, Multiply, Watcher, call

# A layer with more outputs than this for each input is a head, whose gradients would fill memory.
MAX_OUTPUT_RATIO = 16


class Use(NamedTuple):
    """One product with a layer."""

    layer: Layer
    input: torch.Tensor
    gradient: torch.Tensor | None


class Original:
    """One backward pass leaves each block's gradient in `folder`, so that blocks can be redone."""

    def __init__(
        self, model: torch.nn.Module, batches: list[Any], blocks: Blocks | None, folder: Path
    ):
        self.model, self.batches, self.folder = model, batches, folder
        self.blocks = blocks.unstarted() if blocks else None
        if blocks:
            for number in range(len(batches)):
                self._save_gradients(blocks.blocks, number)

    def uses(self, layers: Iterable[Layer], index: int | None, number: int) -> list[Use]:
        """For one batch. `index` is that of the block which holds the layers, if one does."""
        watcher = _Probed(layers)
        batch = self.batches[number]
        with _differentiating():
            if self.blocks and index is not None:
                with self.blocks.up_to(index, number) as outputs, watcher:
                    call(self.model, batch)
                output = _first_tensor(outputs[0])
                slope = torch.load(self.folder / f"{number}-{index}").to(output)
            else:
                with watcher:
                    result = call(self.model, batch)
                output, slope = _objective(result, batch, number)
            probes = [probe for _, _, probe in watcher.seen if probe is not None]
            gradients = iter(_gradients(output, slope, probes))
        return [
            Use(layer, input, None if probe is None else next(gradients))
            for layer, input, probe in watcher.seen
        ]

    def _save_gradients(self, blocks: torch.nn.ModuleList, number: int) -> None:
        probes: list[torch.Tensor] = []
        batch = self.batches[number]

        def probe(_block: Any, _inputs: Any, output: Any) -> Any:
            stream = _first_tensor(output)
            probes.append(_zeros_like(stream))
            return tree_map(lambda part: part + probes[-1] if part is stream else part, output)

        with _differentiating(), contextlib.ExitStack() as stack:
            for block in blocks:
                stack.enter_context(block.register_forward_hook(probe))
            gradients = _gradients(*_objective(call(self.model, batch), batch, number), probes)
        for index, gradient in enumerate(gradients):
            torch.save(gradient.bfloat16(), self.folder / f"{number}-{index}")


class _Probed(Watcher):
    """Adds zeros to each product, whose gradient is then that of the product."""

    def __init__(self, layers: Iterable[Layer]):
        super().__init__(layers)
        self.seen: list[tuple[Layer, torch.Tensor, torch.Tensor | None]] = []

    def product(
        self, layer: Layer, input: torch.Tensor, weights: torch.Tensor, multiply: Multiply
    ) -> torch.Tensor:
        output = multiply(input, weights)
        rows, columns = layer.weights.shape
        is_whole = output.shape[-1] == rows
        probe = _zeros_like(output) if is_whole and rows <= MAX_OUTPUT_RATIO * columns else None
        self.seen.append((layer, input.detach().clone(), probe))
        return output if probe is None else output + probe


@contextlib.contextmanager
def _differentiating() -> Iterator[None]:
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    except RuntimeError as error:
        raise ValueError(
            f'effort="high" cannot take the model\'s gradients ({error}); use effort="fast"'
        ) from error


def _objective(result: Any, batch: Any, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The model's output, and a random gradient whose covariance is the Hessian of its loss.
    That is the KL for logits, and else the squared error."""
    logits = getattr(result, "logits", None)
    output = _first_tensor(result if logits is None else logits)
    generator = torch.Generator(output.device).manual_seed(seed)
    slope = torch.empty_like(output, dtype=torch.float32).bernoulli_(generator=generator)
    slope.mul_(2).sub_(1)
    if logits is not None:
        shares = output.detach().softmax(-1, dtype=torch.float32)
        slope.mul_(shares.sqrt())
        slope.sub_(shares.mul_(slope.sum(-1, keepdim=True)))
    masks = batch if isinstance(batch, Mapping) else {}
    mask = masks.get("decoder_attention_mask", masks.get("attention_mask"))
    if isinstance(mask, torch.Tensor) and mask.shape == output.shape[:-1]:
        slope.mul_(mask.bool()[..., None])
    return output, slope.to(output.dtype)


def _gradients(
    output: torch.Tensor, slope: torch.Tensor, probes: list[torch.Tensor]
) -> Sequence[torch.Tensor]:
    if not probes or not output.requires_grad:
        return [torch.zeros_like(probe) for probe in probes]
    return torch.autograd.grad(output, probes, slope, materialize_grads=True)


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    """They take no memory."""
    return tensor.new_zeros((), requires_grad=True).expand(tensor.shape)


def _first_tensor(output: Any) -> torch.Tensor:
    for part in tree_leaves(output):
        if isinstance(part, torch.Tensor) and part.is_floating_point() and part.ndim > 0:
            return part
    raise RuntimeError(f"an output is {type(output).__name__}, and holds no tensor of floats")
