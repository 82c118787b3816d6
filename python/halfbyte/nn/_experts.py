"""Joins experts that a checkpoint stores one by one into the stacks that transformers uses."""

import re
from collections import defaultdict

import torch
from transformers.core_model_loading import WeightConverter

from halfbyte._encoding import Encoding, Parts
from halfbyte.nn._checkpoint import Checkpoint

EXPERT_NUMBER = re.compile(r"experts\.(\d+)\.")
# transformers 5.16 reports them under their stack's name.
EXPERT_PARTS = r"experts\.(\d+\.\w+\.(weight_\w+|input_scale)|\w+_proj_(packed|\w*scale|min|max))$"


class LooseExperts:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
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

    def nbytes(self, path: str) -> int:
        stems = [stem for expert in self.stems[path].values() for stem in expert.values()]
        suffixes = self.checkpoint.encoding(stems[0]).suffixes()
        return sum(
            self.checkpoint.nbytes(f"{stem}_{suffix}") for stem in stems for suffix in suffixes
        )

    def read(self, path: str, shape: torch.Size) -> tuple[Encoding, Parts, float | None]:
        """The format and the parts of a stack, and the largest of its experts' input scales."""
        experts = self.stems[path]
        if sorted(experts) != list(range(shape[0])):
            raise ValueError(f"only {len(experts)} of its {shape[0]} experts are quantized")
        by_expert = [
            [projections[place] for place in sorted(projections)]
            for _, projections in sorted(experts.items())
        ]
        all_stems = [stem for stems in by_expert for stem in stems]
        encoding = self._shared_encoding(all_stems)
        block = encoding.config.get("block_size", 8)
        values = shape[1:].numel() // len(by_expert[0])
        if len(by_expert[0]) > 1 and (block == "tensor" or values % block or values % 8):
            raise ValueError(f"its projections cannot be joined in blocks of {block}")
        parts = {}
        for suffix in encoding.suffixes():
            joined = [self._join(stems, suffix) for stems in by_expert]
            if any(part.shape != joined[0].shape for part in joined):
                raise ValueError(f"its experts differ in the shape of `weight_{suffix}`")
            parts[suffix] = torch.stack(joined)
        keys = [stem.removesuffix("weight") + "input_scale" for stem in all_stems]
        scales = [self.checkpoint.read(key).item() for key in keys if key in self.checkpoint.files]
        return encoding, parts, max(scales, default=None)

    def _shared_encoding(self, stems: list[str]) -> Encoding:
        encoding = self.checkpoint.encoding(stems[0])
        for stem in stems[1:]:
            if self.checkpoint.encoding(stem).config != encoding.config:
                raise ValueError(f"{stems[0]} and {stem} differ in their format")
        return encoding

    def _join(self, stems: list[str], suffix: str) -> torch.Tensor:
        pieces = [self.checkpoint.read(f"{stem}_{suffix}") for stem in stems]
        if suffix != "tensor_scale":
            return torch.cat(pieces)
        if not all(piece.equal(pieces[0]) for piece in pieces):
            raise ValueError(f"{' and '.join(stems)} differ in their global scale")
        return pieces[0]
