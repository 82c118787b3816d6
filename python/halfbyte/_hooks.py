"""Registers halfbyte with transformers whichever is imported first, and without importing it."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _register_attention() -> None:
    from transformers.masking_utils import AttentionMaskInterface

    from halfbyte.kv._attention import attention, make_mask

    sys.modules["transformers.modeling_utils"].AttentionInterface.register("halfbyte", attention)
    AttentionMaskInterface.register("halfbyte", make_mask)


def _register_quantizer() -> None:
    importlib.import_module("halfbyte.nn._transformers")


# What to do once each of transformers' modules has run.
TRIGGERS = {
    "transformers.quantizers": _register_quantizer,
    "transformers.modeling_utils": _register_attention,
}


def install() -> None:
    imported = [name for name in TRIGGERS if sys.modules.get(name) is not None]
    if len(imported) < len(TRIGGERS):
        sys.meta_path.insert(0, _Finder())
    for name in imported:
        _register(name)


def _register(trigger: str) -> None:
    try:
        TRIGGERS[trigger]()
    except ImportError as error:
        # The rest of the package works with any version.
        warnings.warn(
            f"halfbyte cannot extend this transformers ({error}); upgrade it", stacklevel=1
        )


class _Finder:
    """Lets the other finders find a trigger, and registers once it has run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in TRIGGERS:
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
        _register(module.__name__)
