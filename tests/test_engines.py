"""What serving engines would misread. bench/vllm_loading.py has vLLM's own classes load it."""

import json

import pytest
import torch
from compressed_tensors.utils import is_match
from families import save_family
from safetensors.torch import load_file
from support import ENGLISH, edit_json, edit_tensors, halfbyte, load, results, save_model

UP = "model.layers.1.mlp.up_proj"
# Marlin reads smaller block scales as zero.
LEAST_SCALE = 2**-6


@pytest.mark.parametrize(
    "flags", [[], ["--scale", "max"], ["--calibrate", ENGLISH, "--calibration-windows", 1]]
)
def test_tiny_rows_get_scales_that_marlin_reads(flags, llama, out):
    def shrink(tensors):
        tensors[f"{UP}.weight"] *= torch.logspace(0, -7, 96)[:, None]

    edit_tensors(llama, shrink)
    halfbyte("quantize", llama, "-o", out, *flags)
    scales = load_file(out / "model.safetensors")[f"{UP}.weight_scale"]
    assert scales.float().min() == LEAST_SCALE
    assert results("inspect", out)[0]["faults"] == []


def test_smaller_scales_are_found_and_convert_mends_them(llama, tmp_path, out):
    def shrink(tensors):
        tensors[f"{UP}.weight_scale"].view(torch.uint8)[3, :2] = 4
        tensors[f"{UP}.weight_scale"].view(torch.uint8)[0, 0] = 126

    halfbyte("quantize", llama, "-o", old := tmp_path / "old")
    edit_tensors(old, shrink)
    [fault] = results("inspect", old, code=1)[0]["faults"]
    assert all(words in fault for words in [UP, "read 2 of", "convert"])
    notes = halfbyte("convert", old, "-o", out, "--layout", "compressed-tensors").stderr
    assert "2 blocks" in notes
    assert results("inspect", out)[0]["faults"] == []

    def decoded(folder):
        halfbyte("convert", folder, "-o", dense := folder / "dense", "--layout", "dense")
        return load(dense).get_parameter(f"{UP}.weight").float()

    before, after = decoded(old), decoded(out)
    assert (before != after).any(1).nonzero().flatten().tolist() == [3]
    assert (before - after)[3, :32].norm() < 0.25 * before[3, :32].norm()


def assert_listed_and_missed(folder, name):
    """Expects `name` in the ignore list, and a fault without it."""
    assert results("inspect", folder)[0]["faults"] == []
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    config["ignore"] = [entry for entry in config["ignore"] if name not in entry.replace("\\", "")]
    edit_json(folder / "config.json", quantization_config=config)
    [fault] = results("inspect", folder, code=1)[0]["faults"]
    assert "vLLM" in fault
    assert name in fault


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
def test_values_that_are_the_keys_are_listed_with_them(layout, tmp_path, out):
    model = save_family("gemma4 mixture", tmp_path / "model")
    halfbyte("quantize", model, "-o", out, "--layout", layout, "--skip", "1.self_attn.k_proj")
    assert_listed_and_missed(out, "1.self_attn.v_proj")


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
def test_mamba_is_listed_under_vllms_name_too(layout, tmp_path, out):
    sizes = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_ssm": 64, "mamba_d_state": 16}
    model = save_model(tmp_path / "model", "falcon_h1", **sizes)
    halfbyte("quantize", model, "-o", out, "--layout", layout)
    assert_listed_and_missed(out, "model.3.mixer.in_proj")


def test_blooms_attention_inputs_stay_unquantized_for_vllm(tmp_path, out):
    model, native = save_model(tmp_path / "model", "bloom"), tmp_path / "own"
    [report] = results("quantize", model, "-o", out)
    assert sum("vLLM" in skipped["reason"] for skipped in report["skipped"]) == 2
    assert results("quantize", model, "-o", native, "--layout", "halfbyte")[0]["layers"] == 8
    flags = ["--layout", "modelopt", "--force"]
    assert "vLLM" in halfbyte("convert", native, "-o", out, *flags, code=1).stderr

    edit_json(model / "config.json", model_type="a_fork")
    halfbyte("quantize", model, "-o", out, "--force")
    edit_json(out / "config.json", model_type="bloom")
    assert "query_key_value only" in results("inspect", out, code=1)[0]["faults"][0]


def test_falcon_h1s_attention_and_granites_stacks_are_listed_as_vllm_names_them(tmp_path, out):
    sizes = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16}
    model = save_model(tmp_path / "falcon", "falcon_h1", mamba_d_ssm=128, **sizes)
    halfbyte("quantize", model, "-o", out, "--skip", "1.self_attn.o_proj")
    assert_listed_and_missed(out, "layers.1.o_proj")

    kinds = {"layer_types": ["mamba", "attention"], "num_local_experts": 2}
    model = save_model(tmp_path / "granite", "granitemoehybrid", **kinds, **sizes)
    halfbyte("quantize", model, "-o", out, "--force", "--layout", "compressed-tensors")
    ignored = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    assert is_match("model.layers.1.block_sparse_moe.experts", torch.nn.Module(), ignored)
