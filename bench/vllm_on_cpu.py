"""Builds and fills vLLM's model classes in the CPU's memory, with the choices it makes on an A100.

vLLM's compiled kernels are left out, so a model can be loaded here but not run.
Import this before any other part of vLLM.
"""

import os
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock, patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Kernels:
    """Stands for the compiled operators. Those that ask for newer hardware answer no."""

    def __getattr__(self, name: str) -> Any:
        return MagicMock(return_value=False)


vars(torch.ops)["_C"] = Kernels()
# vLLM describes the operators to torch.compile, which fails for ones that do not exist.
patch("torch.library.register_fake").start()
for name in ["Stream", "Event"]:
    patch(f"torch.cuda.{name}", MagicMock).start()
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ["VLLM_NO_USAGE_STATS"] = "1"
for extension in ["_C_stable_libtorch", "_moe_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C"]:
    sys.modules[f"vllm.{extension}"] = MagicMock()

import vllm.platforms
from vllm.platforms.cuda import CudaPlatformBase
from vllm.platforms.interface import DeviceCapability


class A100(CudaPlatformBase):  # type: ignore[misc]
    device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> Any:
        return DeviceCapability(8, 0)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "A100"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return 80 << 30

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return 108

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False


vllm.platforms._current_platform = A100()

from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.quantization.utils import marlin_utils_fp4, nvfp4_emulation_utils
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import registry
from vllm.utils.torch_utils import set_default_torch_dtype

# Another process would not have the platform.
registry._run_in_subprocess = lambda function: function()


@dataclass
class Loaded:
    parameters: dict[str, torch.Tensor]
    unread: list[str]
    """The checkpoint's tensors whose values nothing read."""
    unfilled: list[str]
    """The parameters with a byte that nothing wrote."""


class Reads(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Notes the memory that operations read. Taking a view reads nothing."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.addresses: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            self.addresses.update(map(address, tensors))
        return func(*args, **(kwargs or {}))


def address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def parameter_bytes(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, parameter in model.named_parameters():
        yield name, torch.empty(0, dtype=torch.uint8).set_(parameter.untyped_storage())


def load(folder: Path) -> Loaded:
    """Raises what vLLM raises."""
    is_latent = "kv_lora_rank" in (folder / "config.json").read_text()
    arguments = EngineArgs(
        model=str(folder),
        dtype="bfloat16",
        enforce_eager=True,
        skip_tokenizer_init=True,
        use_tqdm_on_load=False,
        # FlashInfer would ask the driver.
        attention_backend="TRITON_MLA" if is_latent else "TRITON_ATTN",
        mm_encoder_attn_backend="TORCH_SDPA",
    )
    config = arguments.create_engine_config()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        if not torch.distributed.is_initialized():
            store = Path(tempfile.mkdtemp(), "store").as_uri()
            distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        # A mixture needs other groups of processes than a dense model.
        distributed.destroy_model_parallel()
        distributed.initialize_model_parallel(1, 1, backend="gloo")
        loader = get_model_loader(config.load_config)
        model = loader.create_model(config, config.model_config)
        stored = loader.get_all_weights(config.model_config, model)
        tensors = {name: tensor.clone() for name, tensor in stored}

        # A byte that nothing writes keeps its filler, and so differs between the two loads.
        results = []
        for filler in (0x55, 0x00):
            for _, memory in parameter_bytes(model):
                memory.fill_(filler)
            with Reads() as reads:
                model.load_weights(iter(tensors.items()))
            results.append({name: memory.clone() for name, memory in parameter_bytes(model)})
    first, second = results
    return Loaded(
        {name: parameter.data for name, parameter in model.named_parameters()},
        unread=[name for name, tensor in tensors.items() if address(tensor) not in reads.addresses],
        unfilled=[name for name in first if not torch.equal(first[name], second[name])],
    )


def decode(parameters: dict[str, torch.Tensor], name: str) -> torch.Tensor:
    """The values that Marlin would use for a parameter of the unquantized model."""
    scales = parameters.get(f"{name}_scale")
    codes = parameters.get(f"{name}_packed", parameters.get(name))
    if codes is None:
        raise KeyError(f"vLLM has no {name}")
    if scales is None:
        return codes
    if codes.dtype == torch.int32:
        levels = (codes[..., None] >> torch.arange(0, 32, 4) & 15) - 8
        return (levels.view(*scales.shape, -1) * scales[..., None].float()).flatten(-2)

    is_inverse = f"{name}_global_scale" in parameters
    stored = parameters[f"{name}_global_scale" if is_inverse else f"{name}_scale_2"]
    # Of a fused layer's global scales vLLM keeps the largest, and of an expert's the first.
    kept = stored.max() if codes.ndim == 2 else stored.view(len(codes), -1)[:, :1, None]
    scales = scales.float() * survives_marlin(scales) * (1 / kept if is_inverse else kept)
    levels = nvfp4_emulation_utils.break_fp4_bytes(codes.flatten(0, -2), torch.float32)
    decoded: torch.Tensor = (levels.view(*scales.shape, -1) * scales[..., None]).flatten(-2)
    return decoded


def survives_marlin(scales: torch.Tensor) -> torch.Tensor:
    # Marlin reorders scales in fours, so each gets a row of its own.
    rows = scales.bfloat16().reshape(-1, 1).repeat(1, 4)
    packed, _ = marlin_utils_fp4.nvfp4_marlin_process_scales(rows, a_dtype=torch.bfloat16)
    survives: torch.Tensor = packed.view(torch.uint8)[:, 0].view(scales.shape) != 0
    return survives
