"""Counts what a GPU would be asked to do, on CPU tensors whose memory is never touched."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import KernelInterface

from halfbyte import _backend
from halfbyte._triton import checks, table
from halfbyte.optim._tensor import iteration

# Operators on larger tensors only get a result of the right shape.
COMPUTED_VALUES = 1 << 18
# The tensors that one launch of torch's `_foreach` operators, or of `cat`, takes on CUDA.
TENSORS_PER_LAUNCH = 64
FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh")
# These copy their first argument before the product.
DOUBLE = ("baddbmm",)
WAITS = (Tensor.item, Tensor.tolist, Tensor.cpu, Tensor.__bool__, Tensor.nonzero, torch.nonzero)


@dataclass
class Count:
    launches: Counter[str] = field(default_factory=Counter)
    # Those of every tensor that a launch reads or writes.
    nbytes: int = 0
    waits: int = 0

    def add(self, name: str, values: Any, launches: int = 1) -> None:
        tensors = {id(leaf): leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)}
        self.launches[name] += launches
        self.nbytes += sum(tensor.nbytes for tensor in tensors.values())


class Operators(TorchDispatchMode):
    def __init__(self, count: Count) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.count = count

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if func.namespace == "halfbyte":
            with self:
                return func.redispatch(
                    torch._C.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs
                )
        if any(kind is not Tensor for kind in types):
            return NotImplemented
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func.is_view or name.startswith(FREE) or func.namespace == "profiler":
            return func(*args, **kwargs)
        result = _skipping_large(func, args, kwargs)
        launches = 2 if name in DOUBLE else 1
        if name.startswith(("_foreach", "cat", "stack")):
            launches = -(-len(args[0]) // TENSORS_PER_LAUNCH)
        self.count.add(name, (args, kwargs, result), launches)
        return result


class Waits(TorchFunctionMode):
    def __init__(self, count: Count) -> None:
        self.count = count

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count.waits += func in WAITS
        return func(*args, **(kwargs or {}))


def _skipping_large(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if inputs and max(map(torch.numel, inputs)) <= COMPUTED_VALUES:
        return func(*args, **kwargs)
    if func._schema.is_mutable:
        return kwargs.get("out", args[0]) if func._schema.returns else None
    meta_args, meta_kwargs = tree_map_only(Tensor, lambda x: _like(x, "meta"), (args, kwargs))
    shapes = func(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    if not inputs and shapes.numel() <= COMPUTED_VALUES:
        return func(*args, **kwargs)
    return tree_map_only(Tensor, lambda x: _like(x, "cpu"), shapes)


def _like(tensor: Tensor, device: str) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


@contextlib.contextmanager
def as_on_a_gpu(on_launch: Callable[..., None], backend: str = "triton") -> Iterator[None]:
    """Sends CPU tensors down a GPU's path, with `on_launch(kernel, ...)` in place of kernels."""

    def launcher(kernel: Any, grid: Any) -> Callable[..., None]:
        def launch(*arguments: Any, **options: Any) -> None:
            on_launch(kernel, *arguments, grid=grid, **options)
            # Every gradient passes for usable.
            for name, value in zip(kernel.arg_names, arguments, strict=False):
                if name == "is_due":
                    value.numpy().fill(True)

        return launch

    # A mock that records its calls would add to the time of a step.
    with (
        mock.patch.multiple(KernelInterface, __getitem__=launcher),
        mock.patch.multiple(_backend, of=lambda _: backend, is_cpu_native=lambda: False),
        mock.patch.multiple(checks, is_sound=lambda *_: True),
        mock.patch.multiple(iteration, iteration_type=lambda _: torch.bfloat16),
    ):
        yield


@contextlib.contextmanager
def counting(backend: str = "triton") -> Iterator[Count]:
    """A call into a library, such as a product or a factorization, counts as one launch."""
    count = Count()
    upload = table.upload

    def counted_upload(*arguments: Any) -> Tensor:
        count.add("upload", ())
        return upload(*arguments)

    with (
        as_on_a_gpu(lambda kernel, *values, **_: count.add(kernel.__name__, values), backend),
        mock.patch.object(table, "upload", counted_upload),
        Operators(count),
        Waits(count),
    ):
        yield count
