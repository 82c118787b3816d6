"""`halfbyte inspect` on sound checkpoints, and on each fault that it should find."""

import json
import shutil

import pytest
import torch
from families import save_family
from safetensors.torch import load_file
from support import ENGLISH, edit_json, edit_tensors, halfbyte, load, results, save_model
from transformers import AutoConfig

from halfbyte import HalfbyteConfig, kv, optim

UP, KEYS = "model.layers.1.mlp.up_proj", "model.layers.0.self_attn.k_proj"


@pytest.fixture(scope="module")
def w4a4(pristine_llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("w4a4") / "model"
    flags = ["--calibrate", ENGLISH, "--calibration-windows", 1, "--skip", "0.mlp.down_proj"]
    halfbyte("quantize", pristine_llama, "-o", folder, "--activations", *flags)
    return folder


def in_tensors(change):
    return lambda folder: edit_tensors(folder, change)


def scale_byte(value):
    return in_tensors(lambda all: all[f"{UP}.weight_scale"].view(torch.uint8)[3, 1].fill_(value))


def in_config(**changes):
    def change(folder):
        written = json.loads((folder / "config.json").read_text())["quantization_config"]
        edit_json(folder / "config.json", quantization_config=written | changes)

    return change


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (scale_byte(0x7F), [UP, "row 3, block 1", "NaN"]),
        (scale_byte(0xB8), [UP, "negative"]),
        (in_tensors(lambda all: all.pop(f"{UP}.weight_global_scale")), [UP, "missing"]),
        (in_tensors(lambda all: all.pop(f"{UP}.input_global_scale")), [UP, "missing"]),
        (in_tensors(lambda all: all[f"{UP}.weight_global_scale"].div_(0)), [UP, "infinite"]),
        (in_tensors(lambda all: all[f"{UP}.input_global_scale"].zero_()), [UP, "positive"]),
        (in_tensors(lambda all: all[f"{KEYS}.weight_global_scale"].mul_(2)), [KEYS, "weight"]),
        (in_tensors(lambda all: all[f"{KEYS}.input_global_scale"].mul_(2)), [KEYS, "input"]),
        (in_tensors(lambda all: all["model.norm.weight"].fill_(torch.nan)), ["norm", "NaN"]),
        (in_config(ignore=["lm_head"]), ["0.mlp.down_proj", "ignore list"]),
        (in_config(ignore=["re:.*0.mlp.down"]), ["lm_head", "ignore list"]),
        (in_config(ignore=["re:.*(head|0.mlp.down|1.mlp.up)"]), [UP, "ignore list"]),
        (in_config(quantization_status=None), ["quantization_status"]),
        (lambda folder: edit_json(folder / "config.json", intermediate_size=128), ["128"]),
    ],
)
def test_each_fault_is_found_alone(w4a4, out, damage, words):
    damage(shutil.copytree(w4a4, out))
    [found] = results("inspect", out, code=1)
    [fault] = found["faults"]
    assert all(word in fault for word in words), fault


def test_errors_and_memory_are_those_of_the_real_things(pristine_llama, w4a4, out):
    flags = ["--against", pristine_llama, "--context", 300, "--batch", 2]
    [found], model = results("inspect", w4a4, *flags), load(pristine_llama)
    halfbyte("convert", w4a4, "-o", out, "--layout", "dense")
    weights, ours = model.get_parameter(f"{UP}.weight"), load(out).get_parameter(f"{UP}.weight")
    [error] = [layer["error"] for layer in found["errors"] if layer["name"] == UP]
    assert error == pytest.approx(float((ours - weights).norm() / weights.norm()), rel=0.01)
    memory, stored = found["memory"], load_file(w4a4 / "model.safetensors")
    assert memory["weights"] == found["bytes"] == sum(tensor.nbytes for tensor in stored.values())
    assert memory["cache"]["4"] == kv.estimate(model.config, 300, batch=2)["nbytes"]
    optimizers = {"avalanche": optim.Avalanche4Bit(model), "muon": optim.Muon(model)}
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    for name, optimizer in optimizers.items():
        optimizer.step()
        assert memory["optimizers"][name] == pytest.approx(optimizer.state_nbytes(), rel=0.005)
    text = halfbyte("inspect", w4a4, *flags).stdout
    assert text.count("█\n") == found["layers"] == 13
    assert "Not quantized: model.layers.0.mlp.down_proj.weight" in text


def assert_cache_is_as_estimated(folder):
    [found] = results("inspect", folder, "--context", 3000, "--batch", 3)
    config = AutoConfig.from_pretrained(folder)
    for bits in [4, 8]:
        expected = kv.estimate(config, 3000, batch=3, bits=bits)["nbytes"]
        assert found["memory"]["cache"][str(bits)] == expected
    return found["memory"]


@pytest.mark.parametrize(
    "name", ["gemma3 vision", "gemma4 small", "gpt_oss", "phi3 sliding", "qwen3_5", "lfm2"]
)
def test_the_cache_of_sliding_and_hybrid_models(name, out):
    memory = assert_cache_is_as_estimated(save_family(name, out))
    assert (memory["recurrent_state"] > 0) == (name in ["qwen3_5", "lfm2"])


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        ("gemma2", {"sliding_window": 200}),
        ("cohere2", {"sliding_window": 200, "sliding_window_pattern": 3}),
        ("starcoder2", {"sliding_window": 200}),
        ("qwen3_next", {"full_attention_interval": 2, "num_experts": 2, "num_experts_per_tok": 1}),
        ("jamba", {"attn_layer_period": 3, "attn_layer_offset": 1, "num_experts": 1}),
    ],
)
def test_the_cache_of_other_families(kind, rule, out):
    save_model(out, kind, num_hidden_layers=4, head_dim=32, **rule)
    assert_cache_is_as_estimated(out)
    edit_json(out / "config.json", remove=["layer_types", "layers_block_type"], **rule)
    assert_cache_is_as_estimated(out)


def test_mixtures_of_experts(tmp_path, out):
    dense = save_model(tmp_path / "dense", "mixtral", num_local_experts=3)
    halfbyte("quantize", dense, "-o", out, "--layout", "modelopt")
    load(dense, quantization_config=HalfbyteConfig("int4")).save_pretrained(tmp_path / "stacked")
    for folder, layers in [(dense, 0), (out, 26), (tmp_path / "stacked", 20)]:
        [found] = results("inspect", folder)
        assert (found["layers"], found["weights"]) == (layers, load(dense).num_parameters())
        assert "router" in [group["kind"] for group in found["unquantized"]]
    config = (out / "config.json").read_text()
    for key in [
        "hidden_size",
        "intermediate_size",
        "vocab_size",
        "num_hidden_layers",
        "num_local_experts",
    ]:
        edit_json(out / "config.json", **json.loads(config) | {key: 32})
        assert f"`{key}` is 32" in results("inspect", out, code=1)[0]["faults"][0]


@pytest.mark.parametrize(
    ("flags", "damage", "word"),
    [
        (
            ["--format", "nf4", "--layout", "bitsandbytes"],
            in_tensors(lambda all: all[f"{UP}.weight.absmax"].neg_()),
            "negative",
        ),
        (
            ["--format", "nf4", "--layout", "bitsandbytes"],
            in_config(llm_int8_skip_modules=["*head"]),
            "skip_modules",
        ),
        (
            ["--format", "int4", "--range", "absmax", "--layout", "compressed-tensors"],
            in_config(config_groups={"a": {"weights": {"group_size": 128}}}),
            "group_size",
        ),
        (["--layout", "modelopt"], in_config(ignore=["*mlp*", "lm_head"]), "ignore list"),
        (
            ["--layout", "modelopt"],
            lambda folder: edit_json(
                folder / "hf_quant_config.json", quantization={"quant_algo": "FP8"}
            ),
            "FP8",
        ),
    ],
)
def test_the_other_layouts_have_faults_of_their_own(llama, out, flags, damage, word):
    halfbyte("quantize", llama, "-o", out, *flags)
    damage(out)
    assert word in results("inspect", out, code=1)[0]["faults"][0]
