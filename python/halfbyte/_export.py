"""From a fine-tuned model to a quantized checkpoint, without rounding the fine-tune away."""

import copy
import tempfile
import warnings
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from halfbyte import _command, _private
from halfbyte.nn._conversion import Origin, origin_of
from halfbyte.nn._places import outermost_models
from halfbyte.nn._weight import PackedWeight

_HUB_FILES = ["model*.safetensors", "*.json", "*.jinja", "README.md", "LICENSE*"]
# What a tokenizer that is saved anew replaces, though it may not write them.
_TOKENIZER_FILES = ("tokenizer", "special_tokens_map", "added_tokens", "chat_template")


def export(
    model: torch.nn.Module,
    output: str | PathLike[str],
    *,
    tokenizer: Any = None,
    original: str | PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Writes a transformers or peft model as `halfbyte quantize` does, and returns its report.

    The model does not change. An adapter on quantized weights is merged into the original ones.
    A quantized model without an adapter keeps its codes, and takes the options of `convert`.

    Args:
        model: The model, with any adapter still unmerged.
        output: The folder to create, or a file that ends in ``.gguf``.
        tokenizer: By default, that of the checkpoint that the model was loaded from.
        original: The unquantized model under a quantized one, as a folder or a hub id. It is
            needed unless `from_pretrained` quantized the model as it loaded it.
        options: The flags of `halfbyte quantize`, as in ``format="q4_k", self_calibrate=True``.
    """
    base = _transformers_model(model)
    output = Path(output)
    if output.exists() and not options.get("force"):
        raise FileExistsError(f"{output} exists; pass force=True to replace it")
    adapter = _active_adapter(base)
    packed = [weight for weight in base.parameters() if isinstance(weight, PackedWeight)]
    origin = Origin(str(original), None) if original else origin_of(base)
    options = {"output": output.absolute()} | options
    output.parent.mkdir(parents=True, exist_ok=True)
    # Beside the output, because the system's temporary folder may be small, or lie in memory.
    with tempfile.TemporaryDirectory(prefix=".halfbyte-", dir=output.parent) as temporary:
        folder = Path(temporary) / "model"
        source: str | Path = folder
        command = "convert" if packed and adapter is None else "quantize"
        if adapter is None:
            _save(base, tokenizer, folder)
        elif not packed and origin is None:
            _save(_merged(copy.deepcopy(base)), tokenizer, folder)
        else:
            origin = _checked_origin(origin, packed)
            saved = _save_adapter(model, base, adapter, Path(temporary) / "adapter")
            if not _is_plain_lora(base.peft_config[adapter]):
                _save(_merged_by_peft(base, origin, saved), tokenizer, folder)
            elif tokenizer is None:
                source = origin.name
                options |= {"adapter": saved, "revision": origin.revision}
            else:
                _link_with_tokenizer(origin, tokenizer, folder)
                options |= {"adapter": saved}
        report, notes = _command.run(command, source, options)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return report


def _transformers_model(model: torch.nn.Module) -> Any:
    found = list(outermost_models(model).values()) if isinstance(model, torch.nn.Module) else []
    if len(found) != 1:
        raise TypeError(f"export takes a transformers or peft model, not {type(model).__name__}")
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise ValueError("a learned prompt cannot be merged into weights; train a LoRA adapter")
    return found[0]


def _active_adapter(base: Any) -> str | None:
    layers = [module for module in base.modules() if hasattr(module, "merged_adapters")]
    if any(layer.merged_adapters for layer in layers):
        raise ValueError("the adapter is merged already; export the model before merge_adapter()")
    if any(layer.disable_adapters for layer in layers):
        raise ValueError("the adapter is disabled; enable it, or unload() it")
    names = {name for layer in layers for name in layer.active_adapters}
    if len(names) > 1:
        raise ValueError(f"{sorted(names)} are all active; join them with add_weighted_adapter")
    return next(iter(names), None)


def _checked_origin(origin: Origin | None, packed: list[PackedWeight]) -> Origin:
    if any(weight.is_rewritten for weight in packed):
        raise ValueError(
            "some quantized weights were changed in place, which the original ones know nothing "
            "of; load the model and its adapter again, and export them unmerged"
        )
    if origin is None or not origin.name:
        raise ValueError(
            "an adapter on quantized weights must be merged into the unquantized ones; "
            "name that model with original="
        )
    return origin


def _is_plain_lora(config: Any) -> bool:
    """Whether the command line can merge it, which it does a tensor at a time."""
    extras = ("trainable_token_indices", "lora_bias")
    return config.peft_type == "LORA" and not any(getattr(config, key, None) for key in extras)


def _save(base: Any, tokenizer: Any, folder: Path) -> None:
    if tokenizer is None:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(base.name_or_path)
        except (OSError, ValueError) as error:
            raise ValueError(f"found no tokenizer at {base.name_or_path!r}; pass one") from error
    base.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _save_adapter(model: Any, base: Any, adapter: str, folder: Path) -> Path:
    """With it go any of the model's own parameters that were trained."""
    import peft

    is_wrapped = any(isinstance(module, peft.PeftModel) for module in model.modules())
    owner = (
        next(m for m in model.modules() if isinstance(m, peft.PeftModel)) if is_wrapped else base
    )
    tensors = peft.get_peft_model_state_dict(
        owner, adapter_name=adapter, save_embedding_layers=False
    )
    tensors = {key.removeprefix("base_model.model."): value for key, value in tensors.items()}
    for name, parameter in base.named_parameters(remove_duplicate=False):
        if parameter.requires_grad and adapter not in name.split("."):
            tensors[name] = parameter
    base.peft_config[adapter].save_pretrained(folder)
    copies = {
        f"base_model.model.{k}": v.detach().cpu().contiguous().clone() for k, v in tensors.items()
    }
    save_file(copies, folder / "adapter_model.safetensors")
    return folder


def _merged(base: Any) -> Any:
    """Merges a model's adapter in place, and removes peft's layers."""
    import peft

    name = _active_adapter(base)
    config = vars(base).pop("peft_config")[name]
    tuner = peft.PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type]
    # A tuner's constructor would inject the adapter a second time.
    shell = tuner.__new__(tuner)
    torch.nn.Module.__init__(shell)
    shell.model, shell.peft_config, shell.active_adapter = base, {name: config}, name
    merged = shell.merge_and_unload()
    _private.forget_adapters(merged)
    return merged


def _merged_by_peft(base: Any, origin: Origin, adapter: Path) -> Any:
    import peft

    dense = type(base).from_pretrained(origin.name, revision=origin.revision or "main")
    return peft.PeftModel.from_pretrained(dense, adapter).merge_and_unload()


def _link_with_tokenizer(origin: Origin, tokenizer: Any, folder: Path) -> None:
    """Makes `folder` the original model with another tokenizer."""
    source = Path(origin.name)
    if not source.is_dir():
        downloaded = snapshot_download(
            origin.name, revision=origin.revision, allow_patterns=_HUB_FILES
        )
        source = Path(downloaded)
    tokenizer.save_pretrained(folder)
    for file in source.iterdir():
        is_replaced = file.name.startswith(_TOKENIZER_FILES) or (folder / file.name).exists()
        if file.is_file() and not is_replaced:
            (folder / file.name).symlink_to(file.resolve())
