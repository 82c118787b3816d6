"""`--size` and `--bits`, and what `quantize` does for publishers."""

import re

import pytest
import torch
from families import save_family
from huggingface_hub import ModelCard
from support import ENGLISH, contents, edit_tensors, halfbyte, refused, results, save_model

SAMPLE = ["--calibrate", ENGLISH, "--calibration-windows", 4]
LAYOUTS = {"gguf": "a.gguf", "halfbyte": "a", "compressed-tensors": "a"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The MLP of its first layer hardly matters."""
    sizes = {"hidden_size": 256, "intermediate_size": 320, "num_hidden_layers": 3}
    folder = save_model(tmp_path_factory.mktemp("budget") / "model", dtype=torch.bfloat16, **sizes)

    def soften(tensors):
        for name, tensor in tensors.items():
            tensor *= 0.4 if tensor.ndim > 1 else 1
            tensor *= 0.01 if "layers.0.mlp.down" in name else 1

    edit_tensors(folder, soften)
    return folder


def size_on_disk(path):
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())


def formats(path):
    [found] = results("inspect", path)
    return {name: group["format"] for group in found["formats"] for name in group["modules"]}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_output_fills_its_size(layout, model, tmp_path):
    out, size = tmp_path / LAYOUTS[layout], 1_500_000 if layout[0] == "c" else 1_000_000
    [report] = results("quantize", model, "-o", out, "--layout", layout, "--size", size, *SAMPLE)
    assert 0.985 * size <= size_on_disk(out) == report["file_bytes"] <= size
    affordable = [skipped for skipped in report["skipped"] if "leaves room" in skipped["reason"]]
    assert len(report["formats"]) > 1 or affordable
    assert report["estimated_kl"] <= report["uniform"]["estimated_kl"]


def test_a_mix_beats_one_format_and_knows_what_it_loses(model, tmp_path):
    uniform, mixed = tmp_path / "uniform.gguf", tmp_path / "mixed.gguf"
    judged = ["--evaluate", ENGLISH]
    flags = ["--format", "q5_0", "--override", "lm_head=q5_0", "--override", "embed_tokens=q5_0"]
    [plain] = results("quantize", model, "-o", uniform, *flags, *judged)
    [chosen] = results("quantize", model, "-o", mixed, "--size", plain["file_bytes"], *judged)
    assert chosen["kl"] < 0.9 * plain["kl"]
    assert chosen["estimated_kl"] == pytest.approx(chosen["kl"], rel=0.6)
    assert formats(mixed)["model.layers.0.mlp.up_proj"] == "q3_k"
    [measured] = results("eval", mixed, "--against", model, "--text", ENGLISH)
    assert measured["kl"] == chosen["kl"]


def test_bits_overrides_and_threads(model, tmp_path):
    flags = ["--bits", 5.25, "--override", "o_proj=int3", "--skip", "2.mlp.down_proj"]
    [report] = results("quantize", model, "-o", tmp_path / "a", *flags, "--threads", 1)
    assert 0.985 * 5.25 <= 8 * report["bytes_after"] / report["weights"] <= 5.25
    found = formats(tmp_path / "a")
    assert found["model.layers.1.self_attn.o_proj"].startswith("int3")
    assert "model.layers.2.mlp.down_proj" not in found
    halfbyte("quantize", model, "-o", tmp_path / "b", *flags, "--threads", 3)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")


@pytest.mark.parametrize("name", ["granitemoe", "mixtral", "gemma4 small", "qwen3_5 vision"])
def test_other_families(name, tmp_path):
    folder, file = save_family(name, tmp_path / "model"), tmp_path / "a.gguf"
    flags = ["--bits", 6.5, "--calibrate", ENGLISH, "--calibration-windows", 1]
    [report] = results("quantize", folder, "-o", file, *flags, "--evaluate", ENGLISH)
    assert 0.985 * 6.5 <= 8 * report["bytes_after"] / report["weights"] <= 6.5
    assert report["kl"] < 0.1


@pytest.mark.parametrize(("flag", "small"), [("--size", "1KB"), ("--bits", 2)])
def test_a_size_that_cannot_be_met_names_one_that_can(flag, small, model, tmp_path):
    file = tmp_path / "a.gguf"
    [line] = halfbyte("quantize", model, "-o", file, flag, small, code=1).stderr.splitlines()
    assert not list(tmp_path.iterdir())
    halfbyte("quantize", model, "-o", file, *re.findall(r"least is (.*)", line)[0].split())


def test_what_does_not_go_with_a_size(model, tmp_path, out):
    refused("quantize", model, "-o", out, "--bits", 4, "--block-size", 32, naming=["--block-size"])
    refused("quantize", model, "-o", out, "--bits", 5, "--layout", "modelopt", naming=["modelopt"])
    refused("quantize", model, "-o", out, "--bits", "nan", naming=["--bits"])
    other = save_model(tmp_path / "other", "starcoder2")
    refused("quantize", other, "-o", out, "--bits", 5, naming=["--bits", "--format"])
    halfbyte("quantize", model, "-o", out, "--bits", 5, "--format", "q4_k", code=2)
    assert "no wider format" in halfbyte("quantize", model, "-o", out, "--size", "9MB").stderr


def test_a_dry_run_knows_the_size_and_writes_nothing(model, out):
    [planned] = results("quantize", model, "-o", out, "--dry-run")
    named = halfbyte("quantize", model, "-o", out, "--format", "Q4_K_M", "--dry-run")
    assert not list(out.parent.iterdir())
    assert "--bits 4.89" in named.stderr
    assert named.stdout.startswith("Would write")
    assert [planned] == results("quantize", model, "-o", out)


def test_the_card(llama, tmp_path, out):
    original = '---\nlicense: other\nlicense_name: "a\\n---\\n<b>"\nwidget: []\n---\n# Mine\n'
    (llama / "README.md").write_text(original)
    flags = ["--skip", "0.mlp.*", "--evaluate", ENGLISH]
    printed = halfbyte("quantize", llama, "-o", out, *flags).stdout
    assert "--self-calibrate" in printed
    card = ModelCard.load(out / "README.md")
    assert card.data.to_dict() == {"license": "other", "license_name": "a\n---\n<b>"}
    assert "    halfbyte quantize MODEL -o FOLDER --skip '0.mlp.*'\n" in card.text
    assert re.findall(r"Measured KL: ([\d.]+)", printed)[0] in card.text
    assert str(tmp_path) not in card.text

    halfbyte("convert", out, "-o", again := tmp_path / "again", "--layout", "modelopt")
    assert "halfbyte convert" in (again / "README.md").read_text()
    assert (again / "ORIGINAL_README.md").read_text() == original
    (short := tmp_path / "short.txt").write_text("Hi")
    refused("quantize", llama, "-o", tmp_path / "b", "--evaluate", short, naming=[short])
