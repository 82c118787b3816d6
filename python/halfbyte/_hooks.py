"""Registers halfbyte with transformers whichever is imported first, and without importing it."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Every model imports this module before it looks up its attention.
TRIGGER = "transformers.modeling_utils"


def install() -> None:
    if sys.modules.get(TRIGGER) is None:
        sys.meta_path.insert(0, _Finder())
    else:
        _register()


def _register() -> None:
    try:
        from transformers.masking_utils import AttentionMaskInterface

        from halfbyte.kv._attention import attention, make_mask

        sys.modules[TRIGGER].AttentionInterface.register("halfbyte", attention)
        AttentionMaskInterface.register("halfbyte", make_mask)
        # This registers the quantizer.
        importlib.import_module("halfbyte.nn._transformers")
    except ImportError as error:
        # The rest of the package works with any version.
        warnings.warn(
            f"halfbyte cannot extend this transformers ({error}); upgrade it", stacklevel=1
        )


class _Finder:
    """Lets the other finders find the trigger, and registers once it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != TRIGGER:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def exec_module(self, module: ModuleType) -> None:
        self._inner.exec_module(module)
        _register()
