"""The FP8 and MXFP4 forms in which some models are published."""

import re

import torch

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
