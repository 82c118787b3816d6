"""Watches which inputs a model's weights are multiplied with."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from halfbyte import _cpu, _native, _private, _tensors
from halfbyte._encoding import Encoding

# For each product, the names of its arguments up to the weights. The input comes just before.
PRODUCTS: dict[Any, tuple[str, ...]] = {
    torch.nn.functional.linear: ("input", "weight"),
    torch.addmm: ("input", "mat1", "mat2"),
    **dict.fromkeys([torch.matmul, torch.Tensor.matmul], ("input", "other")),
    **dict.fromkeys([torch.Tensor.__matmul__, torch.mm], ("input", "mat2")),
}
Multiply = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


@dataclass(eq=False)
class Layer:
    """One matrix of a parameter, with a row per output."""

    name: str
    weights: torch.Tensor
    encoding: Encoding
    # The largest magnitude among the layers that share its global scale.
    group_max: float
    is_w4a4: bool
    packed: _native.Packed | None = None
    outliers: int = 0
    input_scale: float | None = None

    def rounded(self, view: torch.Tensor) -> torch.Tensor:
        """What `view` of the weights becomes with the codes."""
        assert self.packed is not None
        if view.shape not in (self.weights.shape, self.weights.mT.shape):
            return view
        values = _decode(self.packed, view)
        is_transposed = view.stride() != self.weights.stride() or view.shape != values.shape
        return values.mT if is_transposed else values

    def rounded_input(self, input: torch.Tensor) -> torch.Tensor:
        if self.input_scale is None:
            return input
        columns = input.shape[-1]
        shape = (input.numel() // columns, columns)
        lent = _tensors.lend_floats(input)
        packed = _native.Packed.encode_input(_cpu.current(), lent, shape, self.input_scale)
        return _decode(packed, input).view(input.shape)

    def rows(self, values: torch.Tensor, batch: Any) -> torch.Tensor:
        """A row for each token that is no padding."""
        # A decoder's tokens may number as many as the encoder's, but have a mask of their own.
        key = "decoder_attention_mask" if ".decoder." in f".{self.name}" else "attention_mask"
        mask = batch.get(key) if isinstance(batch, Mapping) else None
        rows = values.detach().reshape(-1, values.shape[-1])
        if isinstance(mask, torch.Tensor) and values.shape[:-1] in (mask.shape, (mask.numel(),)):
            return rows[mask.flatten().bool()]
        return rows


class Watcher(TorchFunctionMode):
    """Leaves every product with one of its layers to `product`."""

    def __init__(self, layers: Iterable[Layer]):
        self.layers = {layer.weights.data_ptr(): layer for layer in layers}

    def product(
        self, layer: Layer, input: torch.Tensor, weights: torch.Tensor, multiply: Multiply
    ) -> torch.Tensor:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (names := PRODUCTS.get(func)):
            return func(*args, **kwargs)
        *before, input, weights = [*args, *map(kwargs.get, names[len(args) :])][: len(names)]
        layer = self.layers.get(weights.data_ptr()) if weights is not None else None
        if layer is None or input.shape[-1] != layer.weights.shape[1]:
            return func(*args, **kwargs)
        options = {name: value for name, value in kwargs.items() if name not in names}

        def multiply(input: torch.Tensor, weights: torch.Tensor) -> Any:
            return func(*before, input, weights, *args[len(names) :], **options)

        return self.product(layer, input, weights, multiply)


class PartlyRounded(Watcher):
    """Shows `visit` the input of every layer that has no codes yet. The others use their codes."""

    def __init__(self, layers: Iterable[Layer], visit: Callable[[Layer, torch.Tensor], None]):
        super().__init__(layers)
        self.visit = visit

    def product(
        self, layer: Layer, input: torch.Tensor, weights: torch.Tensor, multiply: Multiply
    ) -> torch.Tensor:
        if layer.packed is not None:
            return multiply(layer.rounded_input(input), layer.rounded(weights))
        self.visit(layer, input)
        return multiply(input, weights)


@contextlib.contextmanager
def observable(model: torch.nn.Module) -> Iterator[None]:
    """Turns dropout and the weights' gradients off, and has experts multiply one at a time."""
    modes = {module: module.training for module in model.modules()}
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    configs = [
        getattr(module, "config", None) for module in modes if hasattr(module, "num_experts")
    ]
    experts = [config for config in configs if _private.experts_implementation(config) != "eager"]
    implementations = [_private.experts_implementation(config) for config in experts]
    try:
        model.eval().requires_grad_(False)
        for config in experts:
            _private.set_experts_implementation(config, "eager")
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
        for parameter in trainable:
            # Only in this mode may a parameter that was made in it be changed back.
            with torch.inference_mode(parameter.is_inference()):
                parameter.requires_grad_()
        for config, implementation in zip(experts, implementations, strict=True):
            _private.set_experts_implementation(config, implementation)


def call(model: torch.nn.Module, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*(batch if isinstance(batch, tuple | list) else [batch]))


def _decode(packed: _native.Packed, like: torch.Tensor) -> torch.Tensor:
    values = _tensors.from_bytes(packed.decode(_cpu.current()), torch.float32)
    return _tensors.narrow(values.view(packed.shape()), like.dtype).to(like.device)
