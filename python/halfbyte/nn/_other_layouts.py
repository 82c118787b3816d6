"""Lets `from_pretrained` keep NVFP4 packed when a folder has another library's layout."""

import json
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from halfbyte import _command

METHODS = ("compressed-tensors", "modelopt")


class Converted:
    """A temporary copy of a checkpoint with the same codes, in the halfbyte layout."""

    def __init__(self, folder: Path) -> None:
        self._place = tempfile.TemporaryDirectory(prefix="halfbyte-")
        output = Path(self._place.name) / "model"
        _, notes = _command.run("convert", folder, {"output": output, "layout": "halfbyte"})
        for note in notes:
            warnings.warn(note, stacklevel=1)
        self.files = sorted(map(str, output.glob("model*.safetensors")))
        self.quantization_config: dict[str, Any] = _config(output)["quantization_config"]

    @staticmethod
    def if_foreign(files: Sequence[str]) -> "Converted | None":
        folder = Path(files[0]).parent if files else None
        if folder is None or not (folder / "config.json").exists():
            return None
        method = (_config(folder).get("quantization_config") or {}).get("quant_method")
        has_side_file = method is None and (folder / "hf_quant_config.json").exists()
        return Converted(folder) if method in METHODS or has_side_file else None

    def remove(self) -> None:
        self._place.cleanup()


def _config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = json.loads((folder / "config.json").read_bytes())
    return config
