"""How to read the bytes of a packed matrix. A compiled graph carries this as text."""

import dataclasses
import functools
import json
import math

import torch

from halfbyte import _cpu, _native
from halfbyte._arguments import choice, number
from halfbyte._encoding import DTYPES, Encoding


def check_compute(compute: str) -> str:
    return str(choice("compute", compute, ("int8", "float")))


@dataclasses.dataclass(frozen=True)
class Spec:
    """`recipe` is an encoding's format and options in JSON, and `end_type` that of its ranges.

    Tiled bytes suit the CPU's kernels. Otherwise they are a `TensorMatrix`'s.
    """

    recipe: str
    rows: int
    columns: int
    end_type: str
    is_tiled: bool
    compute: str
    input_scale: float | None

    @staticmethod
    def of(
        encoding: Encoding,
        packed: _native.Packed,
        is_tiled: bool,
        compute: str,
        input_scale: float | None,
    ) -> "Spec":
        check_compute(compute)
        if input_scale is not None:
            input_scale = number("input_scale", input_scale)
            _check_input_scale(input_scale, encoding.format, compute)
        recipe = json.dumps({"format": encoding.format} | encoding.options)
        rows, columns = packed.shape()
        return Spec(recipe, rows, columns, packed.end_type(), is_tiled, compute, input_scale)

    @functools.cached_property
    def text(self) -> str:
        return json.dumps(dataclasses.astuple(self))

    @functools.cached_property
    def encoding(self) -> Encoding:
        return Encoding(**json.loads(self.recipe))

    @property
    def source_dtype(self) -> torch.dtype:
        """The type that new values must have, for their ranges to take the same bytes."""
        return DTYPES[self.end_type]

    @functools.cached_property
    def blueprint(self) -> _native.Blueprint:
        if self._geometry not in _BLUEPRINTS:
            # An exported program arrives with bytes that this process did not tile.
            self.remember(_native.Tiles(_cpu.current(), self._blank()))
        return _BLUEPRINTS[self._geometry]

    def remember(self, tiles: _native.Tiles) -> None:
        """Learns the blueprint from weights of this format and shape."""
        if self._geometry not in _BLUEPRINTS:
            _BLUEPRINTS[self._geometry] = tiles.blueprint()

    def part_shapes(self) -> dict[str, tuple[torch.dtype, list[int]]]:
        """The tensors that a checkpoint has for this matrix."""
        parts = self.encoding.part_headers((self.rows, self.columns), self.end_type)
        return {suffix: (DTYPES[dtype], shape) for suffix, dtype, shape in parts}

    def __reduce__(self) -> tuple[object, ...]:
        return parse, (self.text,)

    @property
    def _geometry(self) -> tuple[str, int, int, str]:
        return self.recipe, self.rows, self.columns, self.end_type

    def _blank(self) -> _native.Packed:
        parts = {
            suffix: torch.full(shape, int(suffix == "tensor_scale"), dtype=dtype, device="cpu")
            for suffix, (dtype, shape) in self.part_shapes().items()
        }
        return self.encoding.join((self.rows, self.columns), parts)


_BLUEPRINTS: dict[tuple[str, int, int, str], _native.Blueprint] = {}


@functools.lru_cache(maxsize=1 << 16)
def parse(text: str) -> Spec:
    return Spec(*json.loads(text))


def _check_input_scale(input_scale: float, format: str, compute: str) -> None:
    if compute == "float":
        raise ValueError('compute="float" leaves the input unrounded; drop it or input_scale')
    if format != "nvfp4":
        raise ValueError("an input scale needs NVFP4 weights; drop it")
    limits = torch.finfo(torch.float32)
    if not (math.isfinite(input_scale) and limits.tiny <= input_scale <= limits.max):
        raise ValueError(f"the input scale is {input_scale}, but must be finite and positive")
