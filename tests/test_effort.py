"""`--effort high`: its gradients against torch's, its folded scales, and what it gains."""

import json
import subprocess

import pytest
import torch
from families import load_family, reference_of, save_family
from safetensors.torch import load_file
from support import (
    ENGLISH,
    contents,
    halfbyte,
    kl,
    programs,
    random_tokens,
    results,
    save_model,
    their_logits,
)

SAMPLE = ["--calibrate", ENGLISH, "--calibration-windows", 6]
HIGH = [*SAMPLE, "--effort", "high"]
# Between them, these have every kind of sublayer.
FAMILIES = [
    *["gpt2", "llama yarn", "granitemoe", "qwen3_moe", "qwen3_5_moe", "gemma3", "gemma4 small"],
    *["gemma4 mixture", "gpt_oss", "phi3 longrope long", "mistral3 ministral3", "lfm2"],
]


def save(name, folder, **options):
    return (
        save_model(folder, name, **options)
        if name == "gpt2"
        else save_family(name, folder, **options)
    )


def their_gradient(model, tokens):
    layers = next(m for name, m in model.named_modules() if name.endswith(("model.layers", ".h")))
    entering = []

    def set_apart(_, inputs):
        """Gemma 4 has another use for the embeddings, which is no part of the stream."""
        entering.append(inputs[0].clone())
        return (entering[0], *inputs[1:])

    hook = layers[0].register_forward_pre_hook(set_apart)
    with torch.enable_grad():
        total = their_logits(model, tokens).gather(1, tokens[:, None]).sum()
    hook.remove()
    return torch.autograd.grad(total, entering[0])[0][0]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_backward_pass_agrees_with_torch(name, tmp_path):
    folder, windows = save(name, tmp_path / "model"), random_tokens(175).split(150)
    listed = json.dumps([window.tolist() for window in windows])
    output = subprocess.check_output([programs()["gradients"], folder, listed])
    found = torch.frombuffer(bytearray(output), dtype=torch.float32).view(175, -1)
    model = load_family(reference_of(folder))
    expected = torch.cat([their_gradient(model, window) for window in windows])
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1)
    # Each product in seven bits adds about 2%, and a near tie between experts may tip.
    assert errors.median() < 0.1


@pytest.mark.parametrize("name", [*FAMILIES, "mixtral", "qwen3_5 vision fp8", "gpt_oss mxfp4"])
def test_folded_scales_keep_the_function(name, tmp_path):
    folder, tokens = save(name, tmp_path / "model"), random_tokens(100)
    expected, losses, norms = their_logits(load_family(reference_of(folder)), tokens), [], []
    high = ["--calibrate", ENGLISH, "--calibration-windows", 4, "--effort", "high"]
    for out, flags in [(tmp_path / "plain", []), (tmp_path / "high", high)]:
        halfbyte("quantize", folder, "-o", out, "--format", "q8_0", "--layout", "dense", *flags)
        losses.append(kl(expected, their_logits(load_family(out), tokens)).median())
        tensors = load_file(out / "model.safetensors")
        norms.append(torch.cat([tensors[key] for key in sorted(tensors) if tensors[key].ndim == 1]))
    assert (norms[0] - norms[1]).abs().max() > 0.02
    assert losses[1] < 3 * losses[0]


@pytest.mark.parametrize(
    ("name", "output", "flags"),
    [
        ("llama yarn", "a", []),
        ("llama yarn", "a", ["--activations"]),
        ("smollm3", "a.gguf", ["--bits", 5]),
        ("granitemoe", "a.gguf", ["--format", "q4_0"]),
        ("gemma3", "a", ["--format", "int3", "--block-size", 40]),
    ],
)
def test_it_loses_less_than_fast(name, output, flags, tmp_path):
    folder, out = save(name, tmp_path / "model", dtype=torch.bfloat16), tmp_path / output
    options = ["quantize", folder, "-o", out, "--force", *flags, "--evaluate", ENGLISH]
    [fast], [high] = results(*options, *SAMPLE), results(*options, *HIGH)
    assert high["kl"] < 0.95 * fast["kl"]
    assert results("inspect", out)[0]["faults"] == []


def test_threads_change_nothing_and_skipped_layers_stay(llama, tmp_path):
    flags = [*HIGH, "--skip", "0.self_attn.v_proj", "--skip", "1.mlp.up_proj"]
    for threads in "13":
        halfbyte("quantize", llama, "-o", tmp_path / threads, *flags, "--threads", threads)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")
    assert "--effort high" in (tmp_path / "1" / "README.md").read_text()
    before, after = (load_file(folder / "model.safetensors") for folder in [llama, tmp_path / "1"])
    for name in ["model.layers.0.self_attn.v_proj.weight", "model.layers.1.mlp.up_proj.weight"]:
        assert torch.equal(before[name], after[name])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "3", "llama"]


def test_while_loading_and_on_a_tiny_sample(llama, tmp_path, out):
    [stored] = results("quantize", llama, "-o", out, *HIGH, "--evaluate", ENGLISH)
    [loaded] = results("eval", llama, *HIGH, "--text", ENGLISH)
    assert loaded["kl"] == pytest.approx(stored["kl"], rel=0.1)
    (tmp_path / "tiny.txt").write_text("Hi")
    flags = ["--calibrate", tmp_path / "tiny.txt", "--effort", "high", "--evaluate", ENGLISH]
    assert results("quantize", llama, "-o", out, "--force", *flags)[0]["kl"] < 10 * stored["kl"]
    halfbyte("quantize", llama, "-o", out, "--effort", "high", code=2)


def test_a_file_mixes_with_the_models_own_text(llama, tmp_path):
    def written(name, *flags):
        halfbyte("quantize", llama, "-o", tmp_path / name, "--calibration-windows", 2, *flags)
        return (tmp_path / name / "model.safetensors").read_bytes()

    file, generated = ["--calibrate", ENGLISH], ["--self-calibrate"]
    assert (
        len({written("a", *file), written("b", *generated), written("c", *file, *generated)}) == 3
    )
    assert "--calibrate FILE --self-calibrate" in (tmp_path / "c" / "README.md").read_text()
