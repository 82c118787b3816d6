"""Calibration from the command line and from Python, judged by transformers."""

import json

import pytest
import torch
from families import load_family, save_family
from support import (
    ENGLISH,
    contents,
    english_tokens,
    halfbyte,
    kl,
    load,
    refused,
    results,
    save_model,
    their_logits,
)
from transformers import AutoTokenizer

from halfbyte import nn, quantize_model
from halfbyte.nn import _calibration

FILE = ["--calibrate", ENGLISH]
LINES = [line.strip() for line in ENGLISH.read_text().splitlines() if line.strip()]


def damage(dense, model):
    tokens = english_tokens(dense, 500)
    return kl(their_logits(load(dense), tokens), their_logits(model, tokens)).mean()


@pytest.mark.parametrize(
    ("kind", "flags", "calibration"),
    [
        ("llama", [], FILE),
        ("llama", [], ["--self-calibrate", "--calibration-windows", 4]),
        ("qwen3", ["--format", "q4_0"], FILE),
        ("gpt2", ["--format", "nf4"], FILE),
        ("mistral", ["--format", "int4", "--block-size", 40], FILE),
    ],
)
def test_calibration_lowers_the_damage(tmp_path, kind, flags, calibration):
    dense, losses = save_model(tmp_path / "dense", kind), []
    for name, sample in [("plain", []), ("calibrated", calibration)]:
        halfbyte("quantize", dense, "-o", tmp_path / name, "--layout", "dense", *flags, *sample)
        losses.append(damage(dense, load(tmp_path / name)))
    assert losses[1] < 0.85 * losses[0]


def test_the_seed_decides_the_result_and_the_threads_do_not(llama, tmp_path):
    def written(name, *flags):
        sample = ["--self-calibrate", "--calibration-windows", 2, *flags]
        halfbyte("quantize", llama, "-o", tmp_path / name, *sample)
        return contents(tmp_path / name)

    assert written("a", "--threads", 1) == written("b", "--threads", 3) != written("c", "--seed", 1)


def test_w4a4_scales_fit_the_inputs_and_are_the_same_while_loading(llama, out):
    halfbyte("quantize", llama, "-o", out, *FILE, "--activations")
    theirs, ours = load(out), load(llama)
    tokens = torch.tensor(AutoTokenizer.from_pretrained(llama)(ENGLISH.read_text()).input_ids)
    inputs = ours.model.layers[0].input_layernorm(ours.model.embed_tokens(tokens))
    assert theirs(tokens[None, :64]).logits.isfinite().all()
    for name in ["q_proj", "k_proj", "v_proj"]:
        scale = theirs.model.layers[0].self_attn.get_submodule(name).input_global_scale
        headroom = 2688 / inputs.abs().max().item() / scale.item()
        assert headroom in [pytest.approx(factor, rel=1e-4) for factor in [1, 1.19, 1.41, 1.68]]
    measure = ["--text", ENGLISH, "--windows", 1]
    [stored] = results("eval", out, "--against", llama, *measure)
    [loaded] = results("eval", llama, *FILE, "--activations", *measure)
    assert stored["activations"]
    assert loaded["kl"] == pytest.approx(stored["kl"], rel=0.1)
    halfbyte("quantize", llama, "-o", out, "--activations", code=2)
    refused("run", llama, "Hi", *FILE, "--activations", "--format", "nf4", naming=["nvfp4"])


@pytest.mark.parametrize("chat", [False, True])
def test_json_lines_as_users_save_them(llama, tmp_path, chat):
    records = [
        {"messages": [{"role": "user", "content": line}]} if chat else {"text": line, "id": 1}
        for line in LINES
    ]
    text, outputs = "\n".join(map(json.dumps, records)), []
    for name, data in [
        ("plain.jsonl", text.encode()),
        ("windows.txt", ("\ufeff" + text.replace("\n", "\r\n\r\n")).encode()),
        ("wide.jsonl", (text + "\n").encode("utf-16")),
    ]:
        (file := tmp_path / name).write_bytes(data)
        notes = halfbyte("quantize", llama, "-o", tmp_path / file.stem, "--calibrate", file).stderr
        assert "short of 32 windows" in notes
        outputs.append(contents(tmp_path / file.stem))
    assert outputs[0] == outputs[1] == outputs[2]


@pytest.mark.parametrize(
    ("name", "data", "line"),
    [
        ("a.txt", b"one\ntwo\n\x89PNG", 3),
        ("a.txt", b"one\n\x01\x02", 2),
        ("a.txt", b'{"text": "a"}\n\n{"text": "b"', 3),
        ("a.jsonl", b'{"text": "a"}\n{"text": b}', 2),
        ("a.jsonl", b'{"text": ""}\n{"messages": [{"role": "user", "content": ""}]}', 1),
        ("a.jsonl", b'{"text": "a"}\r\r\n{"text": "b"}\r\r\n]', 3),
        ("a.jsonl", b'{"text": "a"}\n{"messages": [{"role": "user"}]}', 2),
    ],
)
def test_a_bad_file_is_refused_by_line(llama, tmp_path, out, name, data, line):
    (tmp_path / name).write_bytes(data)
    refused("quantize", llama, "-o", out, "--calibrate", tmp_path / name, naming=[f"line {line}"])
    assert list(out.parent.iterdir()) == []


def test_a_tiny_sample_is_damped_with_a_message(llama, tmp_path, out):
    (tmp_path / "tiny.txt").write_text("Hello there")
    notes = halfbyte("quantize", llama, "-o", out, "--calibrate", tmp_path / "tiny.txt").stderr
    assert "fewer tokens" in notes
    assert results("inspect", out)[0]["faults"] == []


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_python_calibrates_any_model(tmp_path, kind, monkeypatch):
    experts = {"num_local_experts": 3, "num_experts_per_tok": 3}
    dense = save_model(tmp_path, kind, **(experts if kind in ["mixtral", "gpt_oss"] else {}))
    batches = english_tokens(dense, 2000).view(4, 1, 500)
    quantize_model(plain := load(dense))
    quantize_model(model := load(dense).train(), calibration=iter(batches))
    assert model.training
    assert damage(dense, model.eval()) < 0.85 * damage(dense, plain)
    # Neither padding nor the number of passes changes anything.
    monkeypatch.setattr(_calibration, "PASS_BYTES", 60_000)
    padded = [torch.nn.functional.pad(batch, (0, 12), value=7) for batch in batches]
    mask = (torch.arange(512) < 500)[None]
    inputs = [{"input_ids": batch, "attention_mask": mask} for batch in padded]
    quantize_model(again := load(dense), calibration=inputs)
    assert damage(dense, again) == pytest.approx(damage(dense, model), rel=0.25)


@pytest.mark.parametrize(("name", "is_chain"), [("qwen3_5", True), ("gemma4 small", False)])
def test_python_goes_block_by_block_on_quantized_inputs(name, is_chain, tmp_path):
    model = load_family(save_family(name, tmp_path))
    batch, layers = english_tokens(tmp_path, 200)[None], model.model.layers
    inputs, first_runs = [], []
    layers[-1].register_forward_pre_hook(lambda _, given: inputs.append(given[0].clone()))
    layers[0].mlp.register_forward_pre_hook(lambda *_: first_runs.append(1))
    quantize_model(model, calibration=[batch], compute="float")
    assert (len(first_runs) < len(layers) + 2) == is_chain
    calibrated_on, original = inputs[-1], inputs[0]
    model(batch)
    assert (inputs[-1] - calibrated_on).norm() < 0.05 * (inputs[-1] - original).norm()


def test_an_expert_that_is_never_chosen_is_rounded_plainly(tmp_path, out):
    dense = save_model(tmp_path / "dense", "mixtral", num_local_experts=4, num_experts_per_tok=1)
    model, tokens = load(dense), torch.tensor([[5, 6]])
    with pytest.warns(UserWarning, match="damp|plainly") as caught:
        quantize_model(model, calibration=[tokens], activations=True)
    assert any("experts" in str(w.message) and "plainly" in str(w.message) for w in caught)
    model.save_pretrained(out)
    logits = model(torch.arange(99)[None]).logits
    assert logits.isfinite().all()
    assert torch.equal(load(out)(torch.arange(99)[None]).logits, logits)


def test_a_model_calibrated_in_python_converts_for_serving(llama, tmp_path, out):
    batches = english_tokens(llama, 500)[None]
    quantize_model(model := load(llama), calibration=batches, activations=True)
    model.save_pretrained(tmp_path / "saved")
    halfbyte("convert", tmp_path / "saved", "-o", out, "--layout", "modelopt")
    [found] = results("inspect", out)
    assert (found["activations"], found["faults"]) == (True, [])


def test_bad_batches_leave_the_model_as_it_was():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16))
    for batches in [[], ["text"], [torch.full((2, 16), torch.nan)]]:
        with pytest.raises(ValueError, match="calibrat"):
            quantize_model(model, calibration=batches)
        assert not isinstance(model[0], nn.Linear)


def test_a_templates_date_and_length_leave_the_sample_alone(llama, tmp_path):
    def written(name, preamble):
        template = preamble + "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
        (llama / "chat_template.jinja").write_text(template)
        halfbyte(
            "quantize", llama, "-o", tmp_path / name, "--self-calibrate", "--calibration-windows", 4
        )
        return (tmp_path / name / "model.safetensors").read_bytes()

    assert written("a", "{{ strftime_now('%Y-%m-%d %H') }}") == written("b", "2026-01-01 00")
    # Only the ends of a long preamble are kept.
    padding = "the work " * 100
    assert written("c", f"{padding}license {padding}") == written("d", f"{padding}notice {padding}")


def test_a_dry_run_estimates_more_for_more_work(llama, out):
    def estimate(*flags):
        [report] = results("quantize", llama, "-o", out, "--dry-run", *flags)
        return report["estimated_seconds"], report["estimated_memory"]

    assert estimate() == (None, None)
    small = estimate("--self-calibrate", "--calibration-windows", 1)
    large = estimate("--self-calibrate", "--calibration-windows", 4096, "--effort", "high")
    assert 0 < small[0] < large[0]
    assert 0 < 100 * small[1] < large[1]
    assert not list(out.parent.iterdir())
