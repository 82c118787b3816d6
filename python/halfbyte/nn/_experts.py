"""Joins experts that a checkpoint stores one by one into the stacks that transformers uses."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import safe_open
from transformers.core_model_loading import WeightConverter

from halfbyte._encoding import Encoding, Parts

EXPERT_NUMBER = re.compile(r"experts\.(\d+)\.")
EXPERT_PARTS = r"experts\.\d+\.\w+\.(weight_\w+|input_scale)$"


class LooseExperts:
    """`files` gives the file of each tensor in the checkpoint."""

    def __init__(self, encoding: Encoding, files: Mapping[str, str]) -> None:
        self.encoding, self.files = encoding, files
        # By the stack's path and the expert's number: each projection's place and stem.
        self.stems: dict[str, dict[int, dict[int, str]]] = defaultdict(lambda: defaultdict(dict))

    def add(self, path: str, stem: str, converter: WeightConverter, pattern: str) -> bool:
        """Whether the converter does nothing but stack experts and join their rows."""
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        number = EXPERT_NUMBER.search(stem)
        if number is None or steps != [("MergeModulelist", 0), ("Concatenate", 1)][: len(steps)]:
            return False
        self.stems[path][int(number[1])][converter.source_patterns.index(pattern)] = stem
        return True

    def read(self, path: str, shape: torch.Size) -> tuple[Parts, float | None]:
        """The parts of a stack, and the largest of its experts' input scales."""
        experts = self.stems[path]
        if sorted(experts) != list(range(shape[0])):
            raise ValueError(f"only {len(experts)} of its {shape[0]} experts are quantized")
        stems = [[own[place] for place in sorted(own)] for _, own in sorted(experts.items())]
        block = self.encoding.config.get("block_size", 8)
        values = shape[1:].numel() // len(stems[0])
        if len(stems[0]) > 1 and (block == "tensor" or values % block or values % 8):
            raise ValueError(f"its projections cannot be joined in blocks of {block}")
        parts = {
            suffix: torch.stack([self._join(own, suffix) for own in stems])
            for suffix in self.encoding.suffixes()
        }
        keys = [stem.removesuffix("weight") + "input_scale" for own in stems for stem in own]
        return parts, max((self._read(k).item() for k in keys if k in self.files), default=None)

    def _join(self, stems: list[str], suffix: str) -> torch.Tensor:
        pieces = [self._read(f"{stem}_{suffix}") for stem in stems]
        if suffix != "tensor_scale":
            return torch.cat(pieces)
        if not all(piece.equal(pieces[0]) for piece in pieces):
            raise ValueError(f"{' and '.join(stems)} differ in their global scale")
        first: torch.Tensor = pieces[0]
        return first

    def _read(self, key: str) -> Any:
        if key not in self.files:
            raise ValueError(f"{key} is missing")
        with safe_open(self.files[key], "pt") as tensors:
            return tensors.get_tensor(key)
