"""The help's examples, shell completion, what the reports say, and remedies that name a command."""

import re
import shlex
import shutil
import subprocess

import pytest
from support import ENGLISH, edit_json, halfbyte, load, random_tokens, refused, results, save_model

COMMANDS = ["run", "quantize", "eval", "bench", "inspect", "convert"]


@pytest.mark.parametrize("name", COMMANDS)
def test_help_opens_with_examples_that_work(name, tmp_path):
    about, examples, usage, _, *groups = halfbyte(name, "--help").stdout.strip().split("\n\n")
    assert about.count("\n") == 0
    assert usage.startswith("Usage:")
    assert len(groups) >= 2
    model = save_model(tmp_path / "MODEL", intermediate_size=128, num_hidden_layers=1)
    edit_json(model / "config.json", max_position_embeddings=1024)
    halfbyte("quantize", model, "-o", tmp_path / "QUANTIZED")
    for text in ["book.txt", "sample.txt"]:
        shutil.copy(ENGLISH, tmp_path / text)
    (tmp_path / "notes.txt").write_text("A note.")
    (tmp_path / "questions.jsonl").write_text('{"prompt": "Why?"}\n')
    title, *lines = examples.splitlines()
    assert (title, len(lines) >= 2) == ("Examples:", True)
    for line in lines:
        # Calibration's sample is cut short, to save time.
        brief = ["--calibration-windows", 2] * ("calibrate" in line)
        assert halfbyte(*shlex.split(line)[1:], *brief, cwd=tmp_path, input="Hello").stdout


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(
    ("typed", "offered"),
    [("qu", "quantize"), ("run --no-t", "--no-think"), ("convert --layout gg", "gguf")],
)
def test_bash_completes(typed, offered):
    words = ["halfbyte", *typed.split()]
    call = f"COMP_WORDS=({' '.join(words)}); COMP_CWORD={len(words) - 1}"
    call += f"; _halfbyte halfbyte {words[-1]} {words[-2]}; echo ${{COMPREPLY[@]}}"
    script = halfbyte("completions", "bash").stdout + call
    assert subprocess.check_output(["bash"], input=script, text=True).split() == [offered]


@pytest.mark.parametrize("suffix", ["", ".gguf"])
def test_the_reported_size_is_that_on_disk(llama, out, suffix):
    out = out.with_suffix(suffix)
    printed = halfbyte("quantize", llama, "-o", out).stdout
    size = sum(path.stat().st_size for path in ([out] if suffix else out.iterdir()))
    assert f"Size: {size / 1000:.1f} kB on disk" in printed


def test_skipped_tensors_are_grouped_by_their_reason(llama, out):
    printed = halfbyte("quantize", llama, "-o", out, "--skip", "mlp").stdout
    [report] = results("quantize", llama, "-o", out, "--skip", "mlp", "--dry-run", "--force")
    reasons = [entry["reason"] for entry in report["skipped"]]
    groups = re.findall(r"(?m)^Skipped (\d+): (.*)", printed)
    assert groups == [(str(reasons.count(reason)), reason) for reason in sorted(set(reasons))]
    assert "  model.layers.*.mlp.down_proj.weight (2 tensors)\n" in printed


def test_inspect_shows_the_worst_layers_first(tmp_path, out):
    model = save_model(tmp_path / "model", num_hidden_layers=4)
    halfbyte(
        "quantize",
        model,
        "-o",
        out,
        "--format",
        "int8",
        "--override",
        "layers.3.mlp.down_proj=int3",
    )
    printed = halfbyte("inspect", out, "--against", model).stdout
    rows = re.findall(r"(?m)^  (model\S+) +([\d.]+)%", printed)
    assert rows[0][0].startswith("model.layers.3.mlp.down_proj")
    assert [float(error) for _, error in rows] == sorted((float(e) for _, e in rows), reverse=True)
    assert (len(rows), "and 8 more" in printed) == (20, True)


def test_what_convert_sends_to_quantize_is_taken_there(llama, out):
    options = [llama, "-o", out, "--layout", "modelopt"]
    refused("convert", *options, naming=["use `halfbyte quantize`"])
    halfbyte("quantize", *options)


def test_a_family_that_does_not_run_loads_in_transformers_as_advised(tmp_path, out):
    model = save_model(tmp_path / "model", "starcoder2")
    refused("run", model, "Hi", naming=["`halfbyte quantize`", "transformers"])
    halfbyte("quantize", model, "-o", out)
    assert load(out)(random_tokens(4)[None]).logits.isfinite().all()
