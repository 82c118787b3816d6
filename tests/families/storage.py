"""Steps from transformers' state dict to the names and tensors of a published checkpoint."""

import re

import torch


def renamed(*rules):
    """A step that applies each pair of a pattern and its replacement to every name."""

    def rename(name):
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        return name

    return lambda tensors: {rename(name): tensor for name, tensor in tensors.items()}


def experts_apart(tensors, under=""):
    """Splits the stacks whose names start with `under` into one matrix for each projection."""
    stored = {}
    for name, tensor in tensors.items():
        prefix, _, stack = name.rpartition(".")
        if not (prefix.endswith(".experts") and name.startswith(under)):
            stored[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else ["down_proj"]
        for index, expert in enumerate(tensor):
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                stored[f"{prefix}.{index}.{part}.weight"] = matrix
    return stored


def shuffled(tensor):
    """Other values from the same distribution."""
    return tensor.flatten()[torch.randperm(tensor.numel())].view(tensor.shape)


def with_draft_layer(tensors):
    """Adds Qwen3.5's multi-token prediction layer, which transformers does not load."""
    attention_layer, norm = "model.language_model.layers.3.", "model.language_model.norm.weight"
    draft = {
        name.replace(attention_layer, "mtp.layers.0."): shuffled(tensor)
        for name, tensor in tensors.items()
        if name.startswith(attention_layer)
    }
    for name in ["norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"]:
        draft[f"mtp.{name}.weight"] = shuffled(tensors[norm])
    width = len(tensors[norm])
    draft["mtp.fc.weight"] = torch.randn(width, 2 * width) / width**0.5
    return tensors | draft


def with_unused_key_projections(tensors):
    """Published Gemma 4 checkpoints keep these in the layers that read another layer's cache."""
    unused = {}
    for name, queries in tensors.items():
        if not re.search(r"language_model.*q_proj", name):
            continue
        if name.replace("q_proj", "k_proj") in tensors:
            continue
        gains = tensors[name.replace("q_proj", "q_norm")]
        unused[name.replace("q_proj", "k_norm")] = shuffled(gains)
        for projection in ["k_proj", "v_proj"]:
            unused[name.replace("q_proj", projection)] = shuffled(queries[: len(gains)])
    return tensors | unused


GRANITE_NAMES = renamed(
    (r"experts\.gate_up_proj", "input_linear.weight"),
    (r"experts\.down_proj", "output_linear.weight"),
    (r"router\.weight", "router.layer.weight"),
)
MIXTRAL_NAMES = renamed(
    (r"\.mlp\.", ".block_sparse_moe."), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")
)
LLAVA_NAMES = renamed(
    (r"^model\.", ""),
    (r"^language_model\.", "language_model.model."),
    (r"^lm_head\.", "language_model.lm_head."),
)
SIGLIP_NAMES = renamed((r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model."))
