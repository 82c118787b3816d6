"""The table of families, as real configs made small.

Each config.json has the keys of a real one, whichever release of transformers wrote that. Head
sizes and ratios of heads are real too. Widths, depths and windows are small.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from support import VOCABULARY

from .quantizers import fp8_blocks, fp8_channels, fp8_tensors, mxfp4_experts
from .storage import (
    GRANITE_NAMES,
    LLAVA_NAMES,
    MIXTRAL_NAMES,
    SIGLIP_NAMES,
    experts_apart,
    with_draft_layer,
    with_unused_key_projections,
)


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
