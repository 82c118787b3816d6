"""Small random models of every family, stored as the published checkpoints are."""

import copy
import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from support import load, small_tokenizer

from .configs import COMMON, FAMILIES

# Qwen3.5 keeps these in f32 among its bf16 tensors.
ALWAYS_F32 = ("A_log", "linear_attn.norm.weight")
# Means and deviations. A delta net's heads must range from a short memory to a long one.
DISTRIBUTIONS = {
    "A_log": (-1.0, 1.0),
    "dt_bias": (-2.0, 1.0),
    "sinks": (3.0, 1.0),
    "_min": (-5.0, 0.15),
    "_max": (5.0, 0.15),
}


def save_family(name, folder, dtype=torch.float32, **config_changes) -> Path:
    """Saves a model whose predictions are sharp and depend on every tensor of its text model.

    `config_changes` apply to the text model. A quantized family also writes `reference_of(folder)`.
    """
    family, folder = FAMILIES[name], Path(folder)
    config = COMMON | family.config | config_changes
    if family.wrapper:
        config = family.wrapper | {"text_config": config}
        if "tie_word_embeddings" in config_changes:
            config["tie_word_embeddings"] = config_changes["tie_word_embeddings"]
    parsed = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    model = auto_class(config).from_config(parsed)
    config["architectures"] = [type(model).__name__]
    config["dtype"] = str(dtype).removeprefix("torch.")

    torch.manual_seed(0)
    tensors = random_state(model, family.scales)
    for step in family.storage:
        tensors = step(tensors)
    for key in tensors:
        if not key.endswith(ALWAYS_F32):
            tensors[key] = tensors[key].to(dtype)
    if family.quantizer:
        tensors, decoded, quantization = family.quantizer(tensors)
        write_folder(twin_of(folder), config, decoded)
        config["quantization_config"] = quantization
    write_folder(folder, config, tensors)
    return folder


def is_mixture(name):
    config = FAMILIES[name].config
    return bool(config.get("num_experts") or config.get("num_local_experts"))


def load_family(folder, **options):
    """Loads a model or its wrapper in transformers, in f32 unless `dtype` says otherwise."""
    config = json.loads((Path(folder) / "config.json").read_text())
    return load(folder, auto_class(config), **({"dtype": torch.float32} | options))


def reference_of(folder) -> Path:
    """The dense folder with the values of `folder`: its decoded twin, or else itself."""
    config = json.loads((Path(folder) / "config.json").read_text())
    return twin_of(folder) if "quantization_config" in config else Path(folder)


def twin_of(folder):
    return Path(f"{folder}-decoded")


def auto_class(config):
    if "text_config" in config:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def write_folder(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    separate = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(separate, folder / "model.safetensors", metadata={"format": "pt"})
    small_tokenizer().save_pretrained(folder)


def random_state(model, scales):
    state = model.state_dict()
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if head.weight is embeddings.weight:
        del state["lm_head.weight"]
    tensors = {}
    for name, initial in state.items():
        tensors[name] = torch.empty(initial.shape).normal_(*distribution(name, initial))
        for suffix, factor in scales.items():
            if name.endswith(suffix):
                tensors[name] *= factor
    return tensors


def distribution(name, initial):
    for suffix, moments in DISTRIBUTIONS.items():
        if name.endswith(suffix):
            return moments
    if initial.ndim > 1 and not name.endswith("bias"):
        return 0.0, 1.2 / initial.shape[-1] ** 0.5
    # Plain gains start at one. Biases, and the w of a gain of 1 + w, start at zero.
    return float(initial.eq(1).all()), 0.15
