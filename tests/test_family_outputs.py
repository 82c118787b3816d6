"""What `quantize` and `convert` make of every family."""

import json
import shutil

import gguf
import pytest
import torch
from families import FAMILIES, is_mixture, load_family, reference_of, save_family
from safetensors.torch import load_file
from support import (
    ENGLISH,
    contents,
    edit_tensors,
    halfbyte,
    kl,
    our_logits,
    random_tokens,
    refused,
    results,
    their_logits,
)

import halfbyte as package  # noqa: F401  It lets transformers load the halfbyte layout.

TOKENS = random_tokens(140)
CALIBRATE = ["--calibrate", ENGLISH, "--calibration-windows", 4]
ENGINES = ["--layout", "compressed-tensors"]


def tensors(folder):
    return load_file(folder / "model.safetensors")


def convert(folder, layout):
    target = folder.with_name(f"{folder.name}-{layout}")
    halfbyte("convert", folder, "-o", target, "--layout", layout)
    return target


def distance(first, second):
    return kl(first, second).median()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_default_output_loads_rightly_in_transformers(name, tmp_path, out):
    source = save_family(name, tmp_path / "model", torch.bfloat16)
    result = halfbyte("quantize", source, "-o", out, "--json")
    report = json.loads(result.stdout)
    assert report["layout"] == ("halfbyte" if is_mixture(name) else "compressed-tensors")
    assert ("so the output has the halfbyte layout" in result.stderr) == is_mixture(name)
    assert results("inspect", out)[0]["faults"] == []

    exact = their_logits(load_family(reference_of(source)), TOKENS)
    decoded = their_logits(load_family(convert(out, "dense")), TOKENS)
    loss = distance(exact, decoded)
    assert 0 < loss < 0.5
    dtype = torch.float32 if is_mixture(name) else torch.bfloat16
    assert distance(decoded, their_logits(load_family(out, dtype=dtype), TOKENS)) < loss / 4
    assert distance(decoded, our_logits(out, TOKENS, "nvfp4")) < loss / 4


@pytest.mark.parametrize(
    "name", ["granitemoe", "mixtral", "qwen3_5_moe vision", "gemma4 mixture", "qwen3_moe fp8"]
)
def test_engines_get_one_expert_at_a_time_with_the_same_codes(name, tmp_path, out):
    source = save_family(name, tmp_path / "model")
    halfbyte("quantize", source, "-o", out, *CALIBRATE, "--activations")
    served = convert(out, "compressed-tensors")
    direct = out.with_name("direct")
    halfbyte("quantize", source, "-o", direct, *CALIBRATE, "--activations", *ENGINES)
    # Each card gives its own command.
    files = [contents(folder) for folder in [direct, served]]
    assert files[0].pop("README.md") != files[1].pop("README.md")
    assert files[0] == files[1]
    assert results("inspect", served, "--against", source)[0]["faults"] == []

    stored = tensors(served)
    gate, up = ("w1", "w3") if name == "mixtral" else ("gate_proj", "up_proj")
    gates = [key for key in stored if f".experts.1.{gate}." in key and "global_scale" in key]
    assert len(gates) >= 4
    for key in gates:
        assert stored[key] == stored[key.replace(gate, up)]
        assert "input" not in key or stored[key] == stored[key.replace("experts.1", "experts.0")]
    assert distance(our_logits(out, TOKENS, "nvfp4"), our_logits(served, TOKENS, "nvfp4")) < 1e-3
    expected = their_logits(load_family(convert(out, "dense")), TOKENS)
    for layout in ["dense", "modelopt"]:
        dense = convert(served, layout)
        dense = dense if layout == "dense" else convert(dense, "dense")
        assert distance(expected, their_logits(load_family(dense), TOKENS)) < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        "smollm3",
        "granitemoe",
        "qwen3_5",
        "gemma4 small",
        "gemma4 mixture",
        "gpt_oss",
        "phi3",
        "lfm2",
    ],
)
def test_calibration_lowers_the_loss(name, tmp_path):
    source = save_family(name, tmp_path)
    text = ["--text", ENGLISH, "--windows", 2, "--context", 256]
    [plain] = results("eval", source, *text, "--format", "int3")
    [calibrated] = results("eval", source, *text, "--format", "int3", *CALIBRATE)
    assert calibrated["kl"] < 0.9 * plain["kl"]


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4 vision", "gpt_oss mxfp4"])
def test_self_calibration_does_not_depend_on_threads(name, tmp_path):
    source = save_family(name, tmp_path / "model", max_position_embeddings=48)
    flags = ["--self-calibrate", "--calibration-windows", 5, "--activations"]
    for threads in [1, 3]:
        halfbyte("quantize", source, "-o", tmp_path / str(threads), "--threads", threads, *flags)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    assert results("inspect", tmp_path / "1")[0]["faults"] == []


def test_an_expert_that_is_never_routed_to_leans_on_its_layer(tmp_path, out):
    source = save_family("gpt_oss", tmp_path / "model")
    edit_tensors(source, lambda tensors: tensors["model.layers.0.mlp.router.bias"][2:3].fill_(-1e4))
    result = halfbyte("quantize", source, "-o", out, *CALIBRATE)
    assert "layers.0.mlp.experts.gate_up_proj.2" in result.stderr
    assert "no calibration token was routed to it" in result.stderr
    decoded, original = tensors(convert(out, "dense")), tensors(source)
    for stack in ["gate_up_proj", "down_proj"]:
        key = f"model.layers.0.mlp.experts.{stack}"
        assert (decoded[key][2] - original[key][2]).norm() < 0.2 * original[key][2].norm()


def test_published_mxfp4_codes_are_copied(tmp_path, out):
    source = save_family("gpt_oss mxfp4", tmp_path / "model")
    halfbyte("quantize", source, "-o", out)
    halfbyte("quantize", source, "-o", out.with_name("file.gguf"), "--format", "q8_0")
    expected = tensors(reference_of(source))["model.layers.1.mlp.experts.down_proj"]
    decoded = tensors(convert(out, "dense"))["model.layers.1.mlp.experts.down_proj"]
    assert torch.equal(decoded.float(), expected)
    file = {tensor.name: tensor for tensor in gguf.GGUFReader(out.with_name("file.gguf")).tensors}
    blocks = file["blk.1.ffn_down_exps.weight"]
    assert blocks.tensor_type == gguf.GGMLQuantizationType.MXFP4
    values = torch.from_numpy(gguf.dequantize(blocks.data, blocks.tensor_type))
    assert torch.equal(values, expected.transpose(1, 2))


@pytest.mark.parametrize("name", ["qwen3_5_moe vision", "gemma3 vision", "gemma4 vision"])
def test_towers_and_draft_layers_are_copied_unchanged(name, tmp_path, out):
    source = save_family(name, tmp_path / "model")
    halfbyte("quantize", source, "-o", out, *ENGINES)
    written = tensors(out)
    outside = {key: value for key, value in tensors(source).items() if "language_model" not in key}
    assert any("mtp." in key for key in outside) == name.startswith("qwen")
    for key, value in outside.items():
        assert torch.equal(written[key], value), key


@pytest.mark.parametrize("name", FAMILIES)
def test_a_gguf_has_only_tensors_that_llama_cpp_names_and_drops_none_silently(name, tmp_path):
    """bench/families.py has llama.cpp run these files."""
    source, file = save_family(name, tmp_path / "model"), tmp_path / "model.gguf"
    command = ["quantize", source, "-o", file, "--format", "q8_0"]
    if name in ["llama yarn", "qwen3_moe dense layers"]:
        refused(*command, naming=["gguf cannot hold", "choose another layout"])
        return
    notes = halfbyte(*command).stderr
    reader = gguf.GGUFReader(file)
    [architecture] = [
        key
        for key, text in gguf.MODEL_ARCH_NAMES.items()
        if text == reader.fields["general.architecture"].contents()
    ]
    known = {gguf.TENSOR_NAMES[kind] for kind in gguf.MODEL_TENSORS[architecture]}
    # llama.cpp reads these too, though the gguf package does not list them for the architecture.
    known |= {name for name in gguf.TENSOR_NAMES.values() if ".nextn." in name}
    if architecture == gguf.MODEL_ARCH.GEMMA4:
        known |= {"blk.{bid}.ffn_gate_exps", "blk.{bid}.ffn_up_exps"}
    for tensor in reader.tensors:
        parts = ["{bid}" if part.isdigit() else part for part in tensor.name.split(".")]
        assert {".".join(parts), ".".join(parts[:-1])} & known, tensor.name

    written = sum(tensor.n_elements for tensor in reader.tensors if "rope_f" not in tensor.name)
    stored = sum(tensor.numel() for tensor in tensors(reference_of(source)).values())
    assert (written < stored) == ("leaving out" in notes)
    assert written <= stored


@pytest.mark.parametrize("name", ["granitemoe", "qwen3_5_moe apart", "gemma4 mixture"])
def test_convert_gives_the_gguf_that_quantize_does(name, tmp_path, out):
    source = save_family(name, tmp_path / "model")
    halfbyte("quantize", source, "-o", tmp_path / "direct.gguf", "--format", "q4_0")
    halfbyte("quantize", source, "-o", out, "--format", "q4_0")
    shutil.rmtree(source)
    halfbyte("convert", out.rename(source), "-o", tmp_path / "converted.gguf")
    assert (tmp_path / "direct.gguf").read_bytes() == (tmp_path / "converted.gguf").read_bytes()
