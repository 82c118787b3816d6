"""The quantized Linear layer."""

from typing import Any

import torch

from halfbyte._quantize import QuantizedTensor, quantize
from halfbyte.nn._matrix import Matrix, linear
from halfbyte.nn._stack import Stack, attach
from halfbyte.nn._weight import Weight


class Linear(torch.nn.Linear):
    """A Linear layer on frozen, packed weights. Gradients reach its input and its bias.

    `compute="int8"` rounds the input to 8 bits in blocks of 16, and "float" leaves it unrounded,
    as other devices than the CPU always do. With NVFP4 weights, an `input_scale` makes the layer
    W4A4; it then also takes the result of `halfbyte.nvfp4.encode_input`.
    """

    _stacks: dict[str, Stack]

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
        if bias is not None and bias.shape != (matrix.rows,):
            raise ValueError(f"the bias has shape {list(bias.shape)}, not [{matrix.rows}]")
        self.out_features, self.in_features = weights.shape
        own = (
            None if bias is None else torch.nn.Parameter(bias.detach().clone(), bias.requires_grad)
        )
        self.register_parameter("bias", own)
        attach(self, "weight", Stack([matrix], weights.shape, weights.dtype, transposed=False))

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
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """A stand-in that is decoded when it is read, and quantized again when it is written."""
        return Weight.of(self._stacks["weight"])

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and block scales."""
        return self._stacks["weight"].nbytes

    def quantized(self) -> QuantizedTensor:
        """A copy of the packed weights."""
        stack = self._stacks["weight"]
        return stack.matrices[0].quantized(stack.dtype)

    def forward(self, input: torch.Tensor | QuantizedTensor) -> torch.Tensor:
        return linear(input, self._stacks["weight"].matrices[0], self.bias)

    def extra_repr(self) -> str:
        matrix = self._stacks["weight"].matrices[0]
        compute = matrix.compute if matrix.input_scale is None else "w4a4"
        return f"{super().extra_repr()}, format={matrix.encoding.format}, compute={compute}"


def is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's Linear layer, whose weights have a row per input."""
    return type(module).__name__ == "Conv1D" and hasattr(module, "nf")
