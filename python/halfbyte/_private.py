"""Every use of a private name in torch, Triton, transformers or peft, which may change."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

Wrapper = TypeVar("Wrapper", bound=Tensor)

# Within this, subclasses get no `__torch_function__` calls.
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
TORCH_LIBRARY = torch._C.__file__
# What `torch.nn.functional.grouped_mm` calls, in the versions that have it.
GROUPED_MM = (torch._grouped_mm,) if hasattr(torch.nn.functional, "grouped_mm") else ()


def wrapper(
    kind: type[Wrapper],
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    strides: Sequence[int] | None = None,
) -> Wrapper:
    """A tensor without storage of its own."""
    # torch ties a view's version counter to its base's, and inference tensors have none.
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False):
            return wrapper(kind, shape, dtype, device, strides)
    made: Wrapper = Tensor._make_wrapper_subclass(kind, shape, strides, dtype=dtype, device=device)
    return made


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that an ATen operator writes to."""
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    written = [a.name for a in declared if a.alias_info is not None and a.alias_info.is_write]
    return tree_leaves([given.get(name) for name in written])


def is_view_operator(operator: Any) -> bool:
    aliases = (result.alias_info for result in operator._schema.returns)
    return any(alias is not None and not alias.is_write for alias in aliases)


def version(tensor: Tensor) -> int:
    """A number that each write raises."""
    return 0 if tensor.is_inference() else tensor._version


def local_shard(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, without the autograd node that `to_local` adds."""
    shard: Tensor = tensor._local_tensor
    return shard


def current_gpu() -> int:
    """`torch.cuda.current_device`, once CUDA has started."""
    return torch._C._cuda_getDevice()


def run_binary(
    binary: Any, grid: tuple[int, ...], gpu: int, arguments: Sequence[Any], constants: Sequence[Any]
) -> None:
    """Launches a compiled Triton kernel on the current stream, without Triton's hooks."""
    x, y, z, *_ = *grid, 1, 1
    stream = torch._C._cuda_getCurrentRawStream(gpu)
    # Asking for `run` loads the function.
    run, function, metadata = binary.run, binary.function, binary.packed_metadata
    run(x, y, z, stream, function, metadata, None, None, None, *arguments, *constants)


def parameter_slots(module: nn.Module) -> dict[str, Any]:
    """A module's own parameters, in the dictionary that keeps their order."""
    return module._parameters


def stand_in_for(model: nn.Module) -> nn.Module:
    """A module that follows `model`'s contents, and that `model` can hold without a cycle."""
    stand_in = nn.Module()
    for table in ["_modules", "_parameters", "_buffers"]:
        vars(stand_in)[table] = vars(model)[table]
    return stand_in


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    module.__class__ = kind
    # accelerate's hooks call the `forward` that they found, which is the old class's.
    if "_old_forward" in vars(module):
        vars(module)["_old_forward"] = kind.forward.__get__(module)


def mark_initialized(tensor: Any) -> None:
    """Keeps transformers from filling a tensor with random values."""
    tensor._is_hf_initialized = True


def is_initialized(tensor: Any) -> bool:
    return bool(getattr(tensor, "_is_hf_initialized", False))


def ignore_unexpected_keys(model: Any, pattern: str) -> None:
    known = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*known, pattern}


def dtype_plan(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The globs of the parameters that transformers keeps in another type than `dtype`."""
    plan: dict[str, torch.dtype] = model._get_dtype_plan(dtype)
    return plan


def experts_implementation(config: Any) -> str | None:
    """How a mixture multiplies by its experts. Only "eager" takes them one at a time."""
    return getattr(config, "_experts_implementation", "eager")


def set_experts_implementation(config: Any, name: str | None) -> None:
    config._experts_implementation = name


def forget_adapters(model: Any) -> None:
    """Has `save_pretrained` write the whole model again."""
    model._hf_peft_config_loaded = False


def hub_commit(config: Any) -> str | None:
    return getattr(config, "_commit_hash", None)


def prefer_given_config(applies: Callable[[Any, Any], bool]) -> None:
    """Has `from_pretrained` use the caller's quantization config where `applies(stored, given)`.

    Left alone, it refuses any config of another class than the checkpoint's.
    """
    from transformers.quantizers import AutoHfQuantizer

    merge = AutoHfQuantizer.merge_quantization_configs

    def choose(stored: Any, given: Any) -> Any:
        return given if applies(stored, given) else merge(stored, given)

    AutoHfQuantizer.merge_quantization_configs = staticmethod(choose)


class FourBitFlag:
    """The value of a model's `is_loaded_in_4bit`.

    peft's preparation and Trainer read it as "quantized", and need it true. peft's tuners and
    `num_parameters` read it as "has bitsandbytes' layers", and then import that or refuse to merge.
    """

    def __bool__(self) -> bool:
        reader = sys._getframe(1).f_globals.get("__name__", "")
        return not reader.startswith(("peft.tuners.", "transformers.modeling_utils"))

    def __repr__(self) -> str:
        return "True"


def is_peft_copying_a_module_to_train() -> bool:
    """Whether the caller is peft's `modules_to_save`, which has no hook for quantized layers."""
    selves = (frame.f_locals.get("self") for frame in _callers("peft.utils.other"))
    return any(type(caller).__name__ == "ModulesToSaveWrapper" for caller in selves)


def calling_trainers_arguments() -> Any:
    """Those of a Trainer among the callers, or None. It tells an optimizer nothing itself."""
    selves = (frame.f_locals.get("self") for frame in _callers("transformers.trainer"))
    return getattr(next(selves, None), "args", None)


def inner_schedulers(scheduler: Any) -> list[Any]:
    """What a SequentialLR or a ChainedScheduler holds."""
    return list(getattr(scheduler, "_schedulers", []))


def last_rates(scheduler: Any) -> list[Any]:
    """The list behind `get_last_lr`."""
    rates: list[Any] = vars(scheduler).get("_last_lr", [])
    return rates


def _callers(module: str) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__") == module:
            yield frame
        frame = frame.f_back
