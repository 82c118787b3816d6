"""The parameter that holds a layer's packed weights, or those of a stack of experts."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from halfbyte import _private, _tensors
from halfbyte._encoding import Encoding
from halfbyte.nn import _operators
from halfbyte.nn._decoded import Encoded, run_decoded
from halfbyte.nn._matrix import Matrix, allocate
from halfbyte.nn._spec import Spec, parse

aten = torch.ops.aten
# The byte of a matrix's header that says that it was quantized a second time.
REWRITTEN = 4
# What torch's functions do in place of decoding. `_functions` fills it.
HANDLERS: dict[Any, Callable[..., Any]] = {}


class PackedWeight(Encoded):
    """Products and lookups use the codes. Other operations decode it, and writes quantize it.

    `packed` has the bytes of one matrix, or a row of them for each expert. If `is_transposed`,
    the matrices have a row per input.
    """

    packed: Tensor
    spec_text: str
    is_transposed: bool
    # Optimizers pass over tensors with this mark.
    is_packed = True
    # The values that were clipped when it was made.
    outliers = 0
    # Whether a state dict names its format, which departs from that of its model's config.
    is_tagged = False

    def __new__(cls, source: "PackedWeight", requires_grad: bool = False) -> Any:
        """Another parameter on the same bytes. Libraries call a parameter's class for that."""
        return source.alias().as_parameter()

    def __init__(self, source: "PackedWeight", requires_grad: bool = False) -> None:
        pass

    @staticmethod
    def wrap(
        packed: Tensor, spec_text: str, dtype: torch.dtype, is_transposed: bool
    ) -> "PackedWeight":
        spec = parse(spec_text)
        sides = (spec.columns, spec.rows) if is_transposed else (spec.rows, spec.columns)
        weight = _private.wrapper(PackedWeight, (*packed.shape[:-1], *sides), dtype, packed.device)
        weight.packed = packed
        weight.spec_text = spec_text
        weight.is_transposed = is_transposed
        return weight

    @staticmethod
    def of(
        matrices: Sequence[Matrix], is_stack: bool, dtype: torch.dtype, is_transposed: bool = False
    ) -> "PackedWeight":
        packed = matrices[0].storage
        if is_stack:
            shape = len(matrices), len(packed)
            with torch.inference_mode(False):
                stack = allocate(math.prod(shape)) if packed.is_cpu else packed.new_empty(shape)
                packed = torch.stack([matrix.storage for matrix in matrices], out=stack.view(shape))
        return PackedWeight.wrap(packed, matrices[0].spec.text, dtype, is_transposed)

    @staticmethod
    def encode(
        weights: Tensor,
        encoding: Encoding,
        compute: str,
        is_transposed: bool = False,
        group_max: float = 0.0,
        input_scale: float | None = None,
    ) -> "PackedWeight":
        """`group_max` is the largest magnitude among the layers that share an NVFP4 scale."""
        _tensors.check_floats("the weights", weights)
        matrices = []
        outliers = 0
        for dense in as_matrices(weights.detach(), is_transposed):
            packed, clipped = encoding.encode(dense, group_max)
            matrices.append(Matrix.pack(encoding, packed, compute, input_scale, weights.device))
            outliers += clipped
        weight = PackedWeight.of(matrices, weights.ndim == 3, weights.dtype, is_transposed)
        weight.outliers = outliers
        return weight

    @property
    def spec(self) -> Spec:
        return parse(self.spec_text)

    @property
    def is_stack(self) -> bool:
        return self.packed.ndim == 2

    @property
    def matrices(self) -> list[Matrix]:
        return [Matrix(row, self.spec) for row in (self.packed if self.is_stack else [self.packed])]

    @property
    def packed_nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices)

    @property
    def is_rewritten(self) -> bool:
        return bool(self.packed[..., REWRITTEN].any())

    def alias(self, dtype: torch.dtype | None = None) -> "PackedWeight":
        return self.wrap(self.packed, self.spec_text, dtype or self.dtype, self.is_transposed)

    def as_parameter(self) -> torch.nn.Parameter:
        parameter = torch.nn.Parameter(self, requires_grad=False)
        _private.mark_initialized(parameter)
        return parameter

    def member(self, index: int) -> "PackedWeight":
        """One expert of a stack, on the same bytes."""
        return self.wrap(self.packed[index], self.spec_text, self.dtype, self.is_transposed)

    def converted(self, dtype: torch.dtype, device: torch.device) -> "PackedWeight":
        """A copy that decodes to another type, or lies on another device."""
        if device == self.packed.device:
            with torch.inference_mode(False):
                return self.wrap(self.packed.clone(), self.spec_text, dtype, self.is_transposed)
        moved = [matrix.to(device) for matrix in self.matrices]
        copy = PackedWeight.of(moved, self.is_stack, dtype, self.is_transposed)
        copy.packed[..., REWRITTEN] = self.packed[..., REWRITTEN]
        return copy

    def decode(self) -> Tensor:
        if self.is_stack:
            return torch.stack([self.member(index).decode() for index in range(len(self.packed))])
        values = _tensors.narrow(_operators.decode(self.packed, self.spec_text), self.dtype)
        return values.mT.contiguous() if self.is_transposed else values

    def write(self, values: Tensor) -> None:
        """Quantizes new values into the same bytes, which aliases share."""
        if values.shape != self.shape:
            raise RuntimeError(
                f"cannot give quantized weights of shape {list(self.shape)} values of shape "
                f"{list(values.shape)}; call halfbyte.nn.dequantize_model first"
            )
        values = values.detach().to(self.device)
        # DDP, for one, writes every parameter's own values back.
        if values.equal(self.decode()):
            return
        spec = self.spec
        values = _tensors.narrow(values.float().clone(), spec.source_dtype)
        fresh = self.encode(values, spec.encoding, spec.compute, self.is_transposed)
        if fresh.spec.is_tiled != spec.is_tiled:
            raise RuntimeError("HALFBYTE_BACKEND has changed; quantize the model again")
        fresh.packed[..., REWRITTEN] = 1
        self.packed.copy_(fresh.packed)
        # Within an operator torch does not count the write, which a pending backward pass must see.
        torch.autograd.graph.increment_version(self.packed)
        warnings.warn(
            "the changed weights were quantized again, which rounds small changes away; to keep "
            "a fine-tune, give the model to halfbyte.export before its adapter is merged",
            stacklevel=1,
        )

    def become(self, source: Tensor) -> None:
        """What assigning to `data` does."""
        if not isinstance(source, PackedWeight):
            if source.is_floating_point():
                self.become(self.alias(source.dtype))
            self.write(source)
            return
        with _private.without_subclass_functions():
            self.data = source
        self.packed = source.packed
        self.spec_text = source.spec_text
        self.is_transposed = source.is_transposed

    def __repr__(self) -> str:  # type: ignore[override]
        format = self.spec.encoding.format
        return f"PackedWeight({format}, shape={list(self.shape)}, {self.dtype}, {self.device})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if _private.is_peft_copying_a_module_to_train():
            return torch.nn.Parameter(self.decode(), requires_grad=False)
        copy = self.converted(self.dtype, self.device)
        return copy.as_parameter() if isinstance(self, torch.nn.Parameter) else copy

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        stored = self.matrices, self.is_stack, self.dtype, self.is_transposed
        return _unpickled, (stored, self.is_rewritten, isinstance(self, torch.nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype, bool]]:
        return ["packed"], (self.spec_text, self.dtype, self.is_transposed)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: Any, *_: object) -> "PackedWeight":
        return PackedWeight.wrap(inner["packed"], *context)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in HANDLERS:
            with _private.without_subclass_functions():
                result = HANDLERS[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (aten.detach.default, aten.alias.default):
            return args[0].alias()
        if func is aten.select.int and args[0].is_stack and args[1] == 0:
            return args[0].member(args[2])
        if func is aten.copy_.default and _share_bytes(args[0], args[1]):
            return args[0]
        return run_decoded(func, args, kwargs or {})


class Weight:
    """What the pickles that `_stack` opens call for a stack of experts."""

    @staticmethod
    def of(stack: Any, member: int | None) -> Any:
        return stack.parameter if member is None else stack.parameter[member]


def as_matrices(weights: Tensor, is_transposed: bool) -> Tensor:
    """As [matrix, output, input]."""
    stacked = weights if weights.ndim == 3 else weights[None]
    return stacked.mT if is_transposed else stacked


def packed_weights(module: torch.nn.Module) -> dict[str, PackedWeight]:
    """Those among a module's own parameters."""
    named = module.named_parameters(recurse=False, remove_duplicate=False)
    return {name: weight for name, weight in named if isinstance(weight, PackedWeight)}


def largest_magnitude(tensors: Iterable[Tensor]) -> float:
    """Values that are absent or not finite do not count. The encoder says what is wrong there."""
    floats = (tensor.detach().float() for tensor in tensors if not tensor.is_meta)
    peaks = (max(-low.item(), high.item()) for low, high in map(torch.aminmax, floats))
    return max(filter(math.isfinite, peaks), default=0.0)


def _share_bytes(first: Tensor, second: Tensor) -> bool:
    are_packed = isinstance(first, PackedWeight) and isinstance(second, PackedWeight)
    return are_packed and vars(first)["packed"].is_set_to(vars(second)["packed"])


def _unpickled(stored: tuple[Any, ...], is_rewritten: bool, is_parameter: bool) -> Tensor:
    weight = PackedWeight.of(*stored)
    weight.packed[..., REWRITTEN] = is_rewritten
    return weight.as_parameter() if is_parameter else weight
