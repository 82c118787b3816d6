"""Small random models of every family, stored as the published checkpoints are.

Each config.json has the keys of a real one, whichever release of transformers wrote that. Head
sizes and ratios of heads are real too. Widths, depths and windows are small.
"""

import copy
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from support import VOCABULARY, load, small_tokenizer


@dataclass(frozen=True)
class Family:
    config: dict
    """The text model's settings."""
    wrapper: dict | None = None
    """The settings of the vision model around it."""
    storage: tuple[Callable, ...] = ()
    """Steps from transformers' state dict to the tensors of a published checkpoint."""
    quantizer: Callable | None = None
    """Maps those to the quantized tensors, their decoded twins and a `quantization_config`."""
    scales: dict[str, float] = field(default_factory=dict)
    """Factors on the random values of the tensors whose names end so."""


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


# Random values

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


# Names on disk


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


# Quantized sources

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def mxfp4_experts(tensors):
    """OpenAI's layout: a row for each output, two codes a byte, and an exponent for 32 inputs."""
    stored, decoded = dict(tensors), dict(tensors)
    for name in filter(re.compile(r"experts\.\w+_proj$").search, tensors):
        blocks = stored.pop(name).float().mT.unflatten(-1, (-1, 32))
        exponents = blocks.abs().amax(-1, keepdim=True).log2().floor() - 2
        codes = ((blocks / exponents.exp2())[..., None] - E2M1).abs().argmin(-1)
        stored[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
        stored[f"{name}_scales"] = (exponents[..., 0] + 127).byte()
        decoded[name] = (E2M1[codes] * exponents.exp2()).flatten(-2).mT
    dense = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": [*dense, "lm_head"]}
    return stored, decoded, quantization


def fp8_weights(tensors, block_shape, scale_name, scale_dtype):
    """Stores the text model's projections in E4M3, with a scale for each block.

    A side of `block_shape` that is None spans the matrix.
    """
    stored, decoded = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        is_projection = re.search(r"_proj(_qkv|_z)?\.weight$", name)
        if not is_projection or re.search("vision_tower|visual", name):
            continue
        rows = block_shape[0] or weight.shape[0]
        columns = block_shape[1] or weight.shape[1]
        blocks = weight.float().unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        peaks = blocks.abs().amax((1, 3), keepdim=True)
        # Random blocks peak alike, so only random headroom tells their scales apart.
        scales = (peaks / 448 * torch.empty_like(peaks).uniform_(1.1, 4)).to(scale_dtype)
        codes = (blocks / scales).to(torch.float8_e4m3fn)
        stored[name] = codes.view(weight.shape)
        stored[name.removesuffix("weight") + scale_name] = scales[:, 0, :, 0]
        decoded[name] = (codes.float() * scales).view(weight.shape)
    return stored, decoded


def dense_modules(stored):
    """The matrices that are not in FP8, and the head, which may be tied."""
    matrices = [name for name in stored if name.endswith(".weight") and stored[name].ndim > 1]
    dense = {name for name in matrices if stored[name].dtype != torch.float8_e4m3fn}
    return sorted({name.removesuffix(".weight") for name in dense} | {"lm_head"})


def fp8_blocks(tensors):
    """Qwen's layout. Despite its name, `weight_scale_inv` multiplies the codes."""
    scale_dtype = next(iter(tensors.values())).dtype
    stored, decoded = fp8_weights(tensors, (128, 128), "weight_scale_inv", scale_dtype)
    quantization = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": dense_modules(stored),
    }
    return stored, decoded, quantization


def fp8_tensors(tensors):
    """Ministral's layout: scalars for the weights and for the inputs of each projection."""
    stored, decoded = fp8_weights(tensors, (None, None), "weight_scale_inv", torch.bfloat16)
    for name in [name for name in stored if name.endswith("weight_scale_inv")]:
        stored[name] = stored[name].squeeze()
        input_scale = torch.empty(()).uniform_(0.02, 0.05).bfloat16()
        stored[name.replace("weight_scale_inv", "activation_scale")] = input_scale
    quantization = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "dequantize": False,
        "weight_block_size": None,
        "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    }
    return stored, decoded, quantization


def fp8_channels(tensors):
    """llm-compressor's FP8_DYNAMIC scheme."""
    stored, decoded = fp8_weights(tensors, (1, None), "weight_scale", torch.bfloat16)
    e4m3 = {"num_bits": 8, "type": "float", "symmetric": True, "group_size": None}
    group = {
        "targets": ["Linear"],
        "weights": e4m3 | {"strategy": "channel", "dynamic": False, "observer": "minmax"},
        "input_activations": e4m3 | {"strategy": "token", "dynamic": True, "observer": None},
        "output_activations": None,
    }
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
    }
    return stored, decoded, quantization


# Configs


def heads(queries, keys, size=None):
    counts = {"num_attention_heads": queries, "num_key_value_heads": keys}
    return counts | ({"head_dim": size} if size else {})


def layers(pattern):
    """Spells `layer_types` with a letter for each layer."""
    kinds = {"f": "full_attention", "s": "sliding_attention", "l": "linear_attention"}
    return {"num_hidden_layers": len(pattern), "layer_types": [kinds[kind] for kind in pattern]}


def longrope(original_context):
    pairs = range(48)
    scaling = {
        "type": "longrope",
        "short_factor": [1 + pair / 32 for pair in pairs],
        "long_factor": [1.1**pair for pair in pairs],
    }
    return {"original_max_position_embeddings": original_context, "rope_scaling": scaling}


def variant(family, **config_changes):
    return replace(family, config=family.config | config_changes)


COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

LLAMA = Family({"model_type": "llama", **heads(8, 2, 64), "rope_theta": 5e5})
QWEN3 = Family({"model_type": "qwen3", **heads(4, 2, 128), "rope_theta": 1e6})
SMOLLM3 = Family(
    {
        "model_type": "smollm3",
        **heads(8, 2, 128),
        **layers("ffff"),
        "no_rope_layer_interval": 4,
        "no_rope_layers": [1, 1, 1, 0],
        "rope_theta": 5e6,
        "rope_scaling": None,
        "sliding_window": None,
        "use_sliding_window": False,
        "max_window_layers": 28,
    }
)
GRANITE = Family(
    {
        "model_type": "granite",
        "hidden_size": 256,
        **heads(4, 1),
        "attention_multiplier": 0.09,
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.7,
        "logits_scaling": 0.8,
        "rope_theta": 1.5e6,
        "rope_scaling": None,
        "tie_word_embeddings": True,
    }
)
GRANITE_MOE = Family(
    GRANITE.config
    | {
        "model_type": "granitemoe",
        **heads(4, 2),
        "intermediate_size": 64,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
    },
    storage=(GRANITE_NAMES,),
)
MIXTRAL = Family(
    {
        "model_type": "mixtral",
        **heads(4, 1, 128),
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
        "rope_theta": 1e6,
        "sliding_window": None,
    },
    storage=(experts_apart, MIXTRAL_NAMES),
)
QWEN3_MOE = Family(
    {
        "model_type": "qwen3_moe",
        **heads(8, 1, 128),
        "intermediate_size": 192,
        "moe_intermediate_size": 128,
        "num_experts": 8,
        "num_experts_per_tok": 3,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "rope_theta": 1e6,
        "rope_scaling": None,
        "sliding_window": None,
        "use_sliding_window": False,
    },
    storage=(experts_apart,),
)

QWEN3_5 = Family(
    {
        "model_type": "qwen3_5_text",
        **heads(8, 2, 256),
        **layers("lllf"),
        "full_attention_interval": 4,
        "attn_output_gate": True,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        # With two by two heads, GGUF's reordering would be its own inverse.
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    }
)
QWEN3_5_MOE = variant(
    QWEN3_5,
    model_type="qwen3_5_moe_text",
    num_key_value_heads=1,
    linear_num_value_heads=4,
    num_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=128,
    shared_expert_intermediate_size=256,
)


def qwen_vision(text, model_type, *storage):
    tower = {
        "model_type": model_type,
        "depth": 1,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_heads": 1,
        "num_position_embeddings": 16,
        "patch_size": 4,
        "out_hidden_size": (COMMON | text.config)["hidden_size"],
        "deepstack_visual_indexes": [],
    }
    wrapper = {
        "model_type": model_type,
        "vision_config": tower,
        "tie_word_embeddings": text.config.get("tie_word_embeddings", False),
    }
    return replace(text, wrapper=wrapper, storage=(with_draft_layer, *storage))


GEMMA3 = Family(
    {
        "model_type": "gemma3_text",
        **heads(4, 1, 256),
        "num_hidden_layers": 7,
        "sliding_window": 70,
        "sliding_window_pattern": 6,
        "query_pre_attn_scalar": 168,
        "hidden_activation": "gelu_pytorch_tanh",
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "rope_theta": 1_000_000,
        "rope_local_base_freq": 10_000,
        "rope_scaling": None,
        "cache_implementation": "hybrid",
    }
)
GEMMA3_VISION = Family(
    # The published config leaves the head size, the pattern and both RoPE bases to the defaults.
    {
        "model_type": "gemma3_text",
        **heads(4, 2),
        "num_hidden_layers": 6,
        "sliding_window": 70,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    wrapper={
        "model_type": "gemma3",
        "eos_token_id": [0],
        "mm_tokens_per_image": 4,
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 1,
            "num_attention_heads": 1,
            "image_size": 16,
            "patch_size": 4,
            "vision_use_head": False,
        },
    },
    storage=(LLAVA_NAMES, SIGLIP_NAMES),
)

GEMMA4_LARGE = Family(
    {
        "model_type": "gemma4_text",
        **heads(8, 4, 256),
        **layers("ssf"),
        "global_head_dim": 512,
        "num_global_key_value_heads": 1,
        "attention_k_eq_v": True,
        "sliding_window": 70,
        "final_logit_softcapping": 8.0,
        "hidden_activation": "gelu_pytorch_tanh",
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": VOCABULARY,
        "num_kv_shared_layers": 0,
        "use_double_wide_mlp": False,
        "use_bidirectional_attention": "vision",
        "enable_moe_block": False,
        "num_experts": None,
        "top_k_experts": None,
        "moe_intermediate_size": None,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": 1e6,
                "partial_rotary_factor": 0.25,
            },
        },
    },
    # Scores are not divided by the root of the head size, and the router's input is.
    scales={"k_norm.weight": 0.08, "router.proj.weight": 8.0},
)
GEMMA4_SMALL = variant(
    GEMMA4_LARGE,
    **heads(4, 1),
    **layers("ssfssf"),
    num_global_key_value_heads=None,
    attention_k_eq_v=False,
    hidden_size_per_layer_input=128,
    intermediate_size=192,
    num_kv_shared_layers=3,
    use_double_wide_mlp=True,
    use_bidirectional_attention=None,
)
GEMMA4_MIXTURE = variant(
    GEMMA4_LARGE,
    **layers("sf"),
    enable_moe_block=True,
    intermediate_size=192,
    moe_intermediate_size=128,
    num_experts=8,
    top_k_experts=3,
)
GEMMA4_TOWERS = {
    "model_type": "gemma4",
    "eos_token_id": [0],
    "tie_word_embeddings": True,
    "vision_config": {
        "model_type": "gemma4_vision",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        **heads(1, 1, 64),
        "patch_size": 8,
        "position_embedding_size": 16,
        "use_clipped_linears": True,
    },
    "audio_config": {
        "model_type": "gemma4_audio",
        "hidden_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "output_proj_dims": 64,
        "subsampling_conv_channels": [32, 8],
    },
}

GPT_OSS = Family(
    {
        "model_type": "gpt_oss",
        **heads(16, 2, 64),
        **layers("sf"),
        "sliding_window": 70,
        "attention_bias": True,
        "num_local_experts": 8,
        "num_experts_per_tok": 4,
        "experts_per_token": 4,
        "swiglu_limit": 7.0,
        "initial_context_length": 4096,
        "max_position_embeddings": 131072,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    },
    # Some activations must reach the clamp. YaRN sharpens the scores.
    scales={"gate_up_proj": 7.0, "down_proj": 0.05, "q_proj.weight": 0.6},
)

PHI3 = Family(
    {
        "model_type": "phi3",
        "hidden_size": 192,
        **heads(2, 2),
        "original_max_position_embeddings": 512,
        "rope_theta": 1e4,
        "rope_scaling": None,
        "sliding_window": 2047,
    }
)
PHI4_MINI = variant(
    PHI3,
    **heads(3, 1),
    hidden_size=384,
    max_position_embeddings=4096,
    partial_rotary_factor=0.75,
    sliding_window=262144,
    tie_word_embeddings=True,
)

PIXTRAL = {
    "model_type": "mistral3",
    "image_token_index": 10,
    "multimodal_projector_bias": False,
    "spatial_merge_size": 2,
    "vision_config": {
        "model_type": "pixtral",
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "head_dim": 64,
        "image_size": 16,
        "patch_size": 4,
    },
}
MINISTRAL3 = Family(
    {
        "model_type": "ministral3",
        **heads(8, 2, 128),
        "sliding_window": None,
        "tie_word_embeddings": True,
        "max_position_embeddings": 1024,
        "rope_parameters": {
            "rope_type": "yarn",
            "type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 64,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.3,
        },
    },
    wrapper=PIXTRAL,
    storage=(LLAVA_NAMES,),
)
MISTRAL_SMALL = Family(
    {"model_type": "mistral", **heads(8, 2, 128), "rope_theta": 1e9, "sliding_window": None},
    wrapper=PIXTRAL,
    storage=(LLAVA_NAMES,),
)

LFM2 = Family(
    {
        "model_type": "lfm2",
        "hidden_size": 256,
        **heads(4, 2),
        "num_hidden_layers": 4,
        "full_attn_idxs": [2],
        "conv_L_cache": 3,
        "conv_bias": False,
        # Two thirds of this, rounded up, give the real width of 192.
        "block_ff_dim": 256,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1.0,
        "block_multiple_of": 64,
        "block_use_swiglu": True,
        "block_norm_eps": 1e-5,
        "norm_eps": 1e-5,
        "rope_theta": 1e6,
    }
)

FAMILIES: dict[str, Family] = {
    "llama yarn": variant(LLAMA, rope_scaling=YARN | {"beta_fast": 16.0, "beta_slow": 2.0}),
    "llama fp8 channels": replace(LLAMA, quantizer=fp8_channels),
    "qwen3 yarn": variant(QWEN3, rope_scaling=YARN),
    "qwen3 fp8": replace(
        variant(QWEN3, hidden_size=256, intermediate_size=384), quantizer=fp8_blocks
    ),
    "smollm3": SMOLLM3,
    "granite": GRANITE,
    "granitemoe": GRANITE_MOE,
    "mixtral": MIXTRAL,
    "qwen3_moe": QWEN3_MOE,
    "qwen3_moe dense layers": variant(
        QWEN3_MOE, num_hidden_layers=3, mlp_only_layers=[1], norm_topk_prob=False
    ),
    "qwen3_moe fp8": replace(
        variant(QWEN3_MOE, hidden_size=256, num_experts=4, num_experts_per_tok=2),
        quantizer=fp8_blocks,
    ),
    "qwen3_5": QWEN3_5,
    "qwen3_5 vision": qwen_vision(variant(QWEN3_5, tie_word_embeddings=True), "qwen3_5"),
    "qwen3_5 vision fp8": replace(
        qwen_vision(variant(QWEN3_5, **heads(4, 1), hidden_size=128), "qwen3_5"),
        quantizer=fp8_blocks,
    ),
    "qwen3_5_moe": QWEN3_5_MOE,
    "qwen3_5_moe apart": replace(QWEN3_5_MOE, storage=(experts_apart,)),
    "qwen3_5_moe vision": qwen_vision(
        QWEN3_5_MOE, "qwen3_5_moe", lambda tensors: experts_apart(tensors, under="mtp.")
    ),
    "gemma3": GEMMA3,
    "gemma3 vision": GEMMA3_VISION,
    "gemma4 small": GEMMA4_SMALL,
    "gemma4 large": GEMMA4_LARGE,
    "gemma4 mixture": GEMMA4_MIXTURE,
    "gemma4 vision": replace(
        GEMMA4_SMALL, wrapper=GEMMA4_TOWERS, storage=(with_unused_key_projections,)
    ),
    "gpt_oss": GPT_OSS,
    "gpt_oss mxfp4": replace(GPT_OSS, quantizer=mxfp4_experts),
    "phi3": PHI3,
    "phi3 sliding": variant(PHI3, sliding_window=70),
    "phi3 longrope long": variant(PHI4_MINI, **longrope(128)),
    "phi3 longrope short": variant(PHI4_MINI, **longrope(1024)),
    "mistral3 ministral3": MINISTRAL3,
    "mistral3 ministral3 fp8": replace(MINISTRAL3, quantizer=fp8_tensors),
    "mistral3 mistral": MISTRAL_SMALL,
    "lfm2": LFM2,
}
