"""The safetensors files of a checkpoint in the halfbyte layout."""

import math
from collections.abc import Iterable

import torch
from safetensors import safe_open

from halfbyte._encoding import DTYPES, Encoding
from halfbyte.nn._state_dict import TAG, read_tag


class Checkpoint:
    """`main` is the config's format. A stem is what precedes `_packed` in a tensor's key."""

    def __init__(self, files: Iterable[str], main: Encoding) -> None:
        self.main = main
        self.files: dict[str, str] = {}
        # Each tensor's type and shape.
        self.headers: dict[str, tuple[str, list[int]]] = {}
        for file in files:
            with safe_open(file, "pt") as tensors:
                for key in tensors.keys():  # noqa: SIM118 (the file is no mapping)
                    header = tensors.get_slice(key)
                    self.files[key] = file
                    self.headers[key] = header.get_dtype(), header.get_shape()

    def stems(self) -> list[str]:
        return [key.removesuffix("_packed") for key in self.headers if key.endswith("_packed")]

    def encoding(self, stem: str) -> Encoding:
        key = f"{stem}_{TAG}"
        return read_tag(key, self.read(key)) if key in self.headers else self.main

    def nbytes(self, key: str) -> int:
        """Zero for a missing or damaged tensor. Reading it says what is wrong."""
        dtype, shape = self.headers.get(key, ("", []))
        return DTYPES[dtype].itemsize * math.prod(shape) if dtype in DTYPES else 0

    def read(self, key: str) -> torch.Tensor:
        if key not in self.files:
            raise ValueError(f"{key} is missing")
        with safe_open(self.files[key], "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(key)
        return tensor
