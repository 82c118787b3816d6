"""A tensor that is computed only if an operation needs all of its values."""

from typing import Any

from torch import Tensor

from halfbyte import _private
from halfbyte._private import tree_map_only

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_meta", "is_cuda", "is_cpu")
_METHODS = ("size", "dim", "numel", "is_floating_point", "__len__", "__hash__")
_DESCRIPTIONS = [
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
]


class Lazy(Tensor):
    """Gradients flow through `evaluate`, which runs at most once."""

    _evaluated: Tensor | None = None

    def evaluate(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def shortcut(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A function's result, or NotImplemented if that takes all values."""
        return NotImplemented

    def evaluated(self) -> Tensor:
        if self._evaluated is None:
            self._evaluated = self.evaluate()
        return self._evaluated

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _DESCRIPTIONS:
            with _private.without_subclass_functions():
                return func(*args, **(kwargs or {}))
        result = cls.shortcut(func, args, kwargs or {})
        if result is not NotImplemented:
            return result
        args, kwargs = tree_map_only(Lazy, Lazy.evaluated, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Autograd has been passed by then, so gradients would be lost.
        raise RuntimeError(f"{func} cannot take a {cls.__name__}; pass a clone of it")
