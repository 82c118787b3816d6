"""The quantized Linear layer."""

from typing import Any

import torch

from halfbyte._quantize import QuantizedTensor, quantize
from halfbyte.nn._matrix import Matrix
from halfbyte.nn._operators import linear
from halfbyte.nn._stack import migrate
from halfbyte.nn._state_dict import attach
from halfbyte.nn._weight import PackedWeight


class Linear(torch.nn.Linear):
    """A Linear layer on frozen, packed weights. Gradients reach its input and its bias.

    `compute="int8"` rounds the input to 8 bits in blocks of 16, and "float" leaves it unrounded,
    as other devices than the CPU always do. With NVFP4 weights, an `input_scale` makes the layer
    W4A4; it then also takes the result of `halfbyte.nvfp4.encode_input`.
    """

    def __init__(
        self,
        weights: QuantizedTensor,
        bias: torch.Tensor | None = None,
        *,
        compute: str = "int8",
        input_scale: float | None = None,
    ) -> None:
        torch.nn.Module.__init__(self)
        if not isinstance(weights, QuantizedTensor):
            raise TypeError("pass the result of halfbyte.quantize, or use Linear.from_float")
        matrix = Matrix.of(weights, compute, input_scale)
        self.out_features, self.in_features = weights.shape
        if bias is not None and bias.shape != (self.out_features,):
            raise ValueError(f"the bias has shape {list(bias.shape)}, not [{self.out_features}]")
        attach(self, "weight", PackedWeight.of([matrix], False, weights.dtype).as_parameter())
        self.register_parameter("bias", None)
        if bias is not None:
            self.bias = torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        migrate(self)

    @classmethod
    def from_float(
        cls,
        linear: torch.nn.Module,
        format: str = "nvfp4",
        *,
        compute: str = "int8",
        input_scale: float | None = None,
        **options: Any,
    ) -> "Linear":
        """Quantizes a copy of an `nn.Linear` or a `Conv1D`, with the options of `quantize`."""
        if not isinstance(linear, torch.nn.Linear) and not is_conv1d(linear):
            raise TypeError(f"expected an nn.Linear or a Conv1D, not {type(linear).__name__}")
        source: Any = linear
        weights = quantize(
            source.weight.mT if is_conv1d(linear) else source.weight, format, **options
        )
        layer = cls(weights, source.bias, compute=compute, input_scale=input_scale)
        return layer.to(source.weight.device)

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and block scales."""
        weight = self.weight
        return weight.packed_nbytes if isinstance(weight, PackedWeight) else weight.nbytes

    def quantized(self) -> QuantizedTensor:
        """A copy of the packed weights."""
        if not isinstance(self.weight, PackedWeight):
            raise ValueError("the layer was given a dense weight; use halfbyte.quantize on that")
        return self.weight.matrices[0].quantized(self.weight.dtype)

    def forward(self, input: torch.Tensor | QuantizedTensor) -> torch.Tensor:
        weight = self.weight
        if isinstance(weight, PackedWeight):
            return linear(input, weight.packed, weight.spec_text, self.bias)
        # Merging some kinds of adapter leaves a dense weight.
        dense = input.dequantize() if isinstance(input, QuantizedTensor) else input
        return torch.nn.functional.linear(dense, weight, self.bias)

    def extra_repr(self) -> str:
        if not isinstance(self.weight, PackedWeight):
            return super().extra_repr()
        spec = self.weight.spec
        compute = spec.compute if spec.input_scale is None else "w4a4"
        return f"{super().extra_repr()}, format={spec.encoding.format}, compute={compute}"


def is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's Linear layer, whose weights have a row per input."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")
