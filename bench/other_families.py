"""Small random models of families that halfbyte quantizes by their tensors' names alone."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

TEXT = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
MIXTURE = TEXT | {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
GROUPED = MIXTURE | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT = GROUPED | {"first_k_dense_replace": 1, "q_lora_rank": 128, "topk_method": "noaux_tc"}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 64, "mamba_d_state": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
DELTA_NET = HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
TOWER = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
SECTIONS = {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}}

CONFIGS: dict[str, dict[str, Any]] = {
    "bloom": {"vocab_size": 512, "hidden_size": 128, "n_layer": 2, "n_head": 2},
    "deepseek_v3": LATENT,
    "falcon_h1": TEXT | MAMBA2 | {"mamba_d_ssm": 256, "head_dim": 64},
    "glm4_moe": GROUPED | {"head_dim": 64},
    "gpt_neox": TEXT,
    "granitemoehybrid": TEXT
    | MAMBA2
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 4},
    "lfm2_moe": MIXTURE
    | {"num_experts": 4, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "llama4_text": TEXT | {"num_local_experts": 4, "intermediate_size_mlp": 256},
    "mamba2": TEXT | {"num_heads": 4, "n_groups": 1},
    "nemotron_h": GROUPED
    | {"hybrid_override_pattern": "M*E-", "num_hidden_layers": 4}
    | {"mamba_num_heads": 4, "n_groups": 1, "moe_shared_expert_intermediate_size": 128},
    "opt": TEXT | {"ffn_dim": 256},
    "phi": TEXT,
    "qwen2_5_vl": {
        "text_config": TEXT | SECTIONS,
        "vision_config": TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 128},
    },
    "qwen2_moe": MIXTURE | {"num_experts": 4, "shared_expert_intermediate_size": 128},
    "qwen3_next": MIXTURE | DELTA_NET | {"num_experts": 4},
}


def save(model_type: str, folder: Path) -> Path:
    settings = copy.deepcopy(CONFIGS[model_type])
    config = transformers.AutoConfig.for_model(model_type, **settings)
    has_tower = "vision_config" in settings
    auto = "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"
    torch.manual_seed(0)
    getattr(transformers, auto).from_config(config).bfloat16().save_pretrained(folder)
    return folder
