"""Runs each Triton kernel on a device, through public calls, beside the Rust core on the CPU."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from transformers import MistralConfig

import halfbyte
from halfbyte._encoding import Encoding
from halfbyte._triton import checks
from halfbyte._triton.launching import Launcher
from halfbyte.kv._attention import attention
from halfbyte.nn._weight import PackedWeight
from halfbyte.optim import Avalanche4Bit, Muon

FORMATS = ("nvfp4", "mxfp4", "nf4", "int4", "q4_0", "q4_1", "iq4_nl", "iq4_xs", "q4_k")


class Check(NamedTuple):
    compute: Callable[[torch.device], list[Tensor]]
    kernels: str
    # The largest relative error of any result.
    tolerance: float


def normal(*shape: int, seed: int = 0) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), device="cpu")


def with_gradient(function: Callable[[Tensor], Tensor], input: Tensor) -> list[Tensor]:
    with torch.enable_grad():
        output = function(input.requires_grad_())
        return [output, *torch.autograd.grad(output.float().square().sum(), input)]


def layer(
    format: str,
    dtype: torch.dtype,
    tokens: int,
    device: torch.device,
    width: int = 2304,
    **options: Any,
) -> list[Tensor]:
    weights = halfbyte.quantize(normal(200, width).bfloat16(), format)
    module = halfbyte.nn.Linear(weights, **options or {"compute": "float"}).to(device)
    return with_gradient(module, normal(tokens, width, seed=1).to(device, dtype))


def experts(counts: list[int], device: torch.device) -> list[Tensor]:
    stack = PackedWeight.encode(normal(len(counts), 200, 256).bfloat16(), Encoding(), "float")
    weights = stack.to(device).transpose(-2, -1)
    ends = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
    input = normal(sum(counts), 256, seed=1).to(device, torch.bfloat16)
    return with_gradient(lambda x: torch.nn.functional.grouped_mm(x, weights, offs=ends), input)


def steps(build: Callable[..., Any], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    shapes = [(40, 288), (40, 288), (3, 24, 64), (320,)]
    tensors = [torch.zeros(shape, dtype=dtype, device=device) for shape in shapes]
    groups = [{"params": tensors[:3], "use_muon": True}, {"params": tensors[3:], "use_muon": False}]
    optimizer = build(tensors if build is Avalanche4Bit else groups)
    for step in range(3):
        for number, tensor in enumerate(tensors):
            tensor.grad = normal(*tensor.shape, seed=10 * step + number).to(tensor)
        optimizer.step()
    return tensors


def cache(bits: Any, size: int, window: int | None, device: torch.device) -> list[Tensor]:
    config = MistralConfig(num_hidden_layers=1, sliding_window=window)
    pages = halfbyte.KVCache(config, bits, widen_keys=False)
    keys, values = normal(2, 2, 2, 290, size).to(device, torch.bfloat16)
    query = normal(2, 8, 1, size, seed=1).to(keys)
    pages.update(keys[:, :, :286], values[:, :, :286], 0)
    results = []
    for token in range(286, 290):
        pair = pages.update(keys[:, :, token : token + 1], values[:, :, token : token + 1], 0)
        mask = normal(2, 1, 1, pair[0].shape[2], seed=token).to(device) > -1 if window else None
        extras: Any = {"softcap": 3.0, "s_aux": torch.ones(8, device=device)} if window else {}
        results.append(attention(torch.nn.Module(), query, *pair, mask, **extras)[0])
    return [*results, *pages.read(0)]


PRODUCT = "product decode_weights"
MUON = "find_directions apply_updates step_adamw"
CACHE = "append_tokens attend_in_spans join_spans"
CHECKS = {
    **{
        f"{format}, 1 token": Check(partial(layer, format, torch.bfloat16, 1), PRODUCT, 0.02)
        for format in FORMATS
    },
    "nvfp4, short rows": Check(
        partial(layer, "nvfp4", torch.bfloat16, 1, width=1280), PRODUCT, 0.02
    ),
    "nf4, 16 tokens": Check(partial(layer, "nf4", torch.bfloat16, 16), PRODUCT, 0.02),
    "nvfp4 in f16": Check(partial(layer, "nvfp4", torch.half, 16), PRODUCT, 0.003),
    "int4 in f32": Check(partial(layer, "int4", torch.float32, 2), PRODUCT, 0.001),
    "W4A4, 40 tokens": Check(
        partial(layer, "nvfp4", torch.bfloat16, 40, input_scale=0.002), "round_input", 0.02
    ),
    "Experts": Check(partial(experts, [3, 0, 20, 1]), PRODUCT, 0.02),
    **{
        f"Avalanche4Bit, {dtype}": Check(partial(steps, Avalanche4Bit, dtype), "advance", 0.02)
        for dtype in [torch.float32, torch.bfloat16, torch.half]
    },
    # A GPU iterates in bf16.
    **{
        f"Muon, {bits} bits": Check(
            partial(steps, partial(Muon, momentum_bits=bits), torch.bfloat16), MUON, 0.1
        )
        for bits in [32, 8, 4]
    },
    "4-bit cache": Check(partial(cache, 4, 128, None), CACHE, 0.02),
    "8-bit cache with a window": Check(partial(cache, 8, 256, 200), CACHE, 0.02),
    "16-bit keys": Check(partial(cache, (16, 4), 80, None), CACHE, 0.02),
}


@contextlib.contextmanager
def recorded_launches() -> Iterator[list[str]]:
    """The names of the kernels that are launched, except by their own first-use checks."""
    names: list[str] = []
    launch, is_sound = Launcher.__call__, checks.is_sound

    def record(launcher: Launcher, *arguments: Any) -> None:
        names.append(launcher.function.__name__)
        launch(launcher, *arguments)

    def check(*arguments: Any) -> bool:
        before = len(names)
        verdict = is_sound(*arguments)
        del names[before:]
        return verdict

    with (
        mock.patch.object(Launcher, "__call__", record),
        mock.patch.object(checks, "is_sound", check),
    ):
        yield names


def run(name: str, device: torch.device) -> list[str]:
    """A row of the table. A check fails if its kernels gave way to PyTorch."""
    check = CHECKS[name]
    expected = check.compute(torch.device("cpu"))
    forced = {"HALFBYTE_BACKEND": "triton"} if device.type == "cpu" else {}
    checks.decline.cache_clear()
    with (
        warnings.catch_warnings(record=True) as caught,
        recorded_launches() as launched,
        mock.patch.dict(os.environ, forced),
    ):
        warnings.simplefilter("always")
        try:
            found = [result.cpu().float() for result in check.compute(device)]
        except Exception as failure:  # The other checks may still tell something.
            return [name, "", f"FAILED: {failure!r}"]
    pairs = zip(found, expected, strict=True)
    error = torch.stack([(ours - core).norm() / core.float().norm() for ours, core in pairs]).max()
    faults = [str(warning.message) for warning in caught if "Triton kernel" in str(warning.message)]
    faults += [f"{kernel} never ran" for kernel in check.kernels.split() if kernel not in launched]
    faults += [] if error <= check.tolerance else [f"the limit is {check.tolerance}"]
    return [name, f"{error:.1e}", f"FAILED: {faults[0]}" if faults else "ok"]
