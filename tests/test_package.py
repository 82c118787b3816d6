"""The installed package, its command, and the examples."""

import importlib
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ENGLISH, ROOT, SMOL, halfbyte, programs, save_model

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import halfbyte
for name in ["optim", "kv", "KVCache"]:
    try:
        getattr(halfbyte, name)
    except ImportError as error:
        print(error)
"""


def test_the_package_imports_without_torch_and_names_the_extra():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH], text=True)
    assert re.findall(r"halfbyte\[(\w+)\]", output) == ["torch", "torch", "transformers"]


@pytest.mark.parametrize("order", ["halfbyte, {}", "{}, halfbyte"])
def test_importing_the_package_registers_its_attention(order):
    imports = order.format("transformers.modeling_utils as utils")
    check = "assert 'halfbyte' in utils.ALL_ATTENTION_FUNCTIONS"
    subprocess.run([sys.executable, "-c", f"import {imports}; {check}"], check=True)


def test_the_installed_command_is_the_program(llama):
    script = Path(sys.executable).with_name("halfbyte")
    for code, arguments in [(0, ["run", llama, "Hi"]), (1, ["run", llama / "x", "Hi"]), (2, ["x"])]:
        result = subprocess.run([script, *arguments], capture_output=True, text=True)
        expected = halfbyte(*arguments, code=code)
        assert (result.returncode, result.stdout, result.stderr) == (
            code,
            expected.stdout,
            expected.stderr,
        )


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]


def test_the_rust_example_learns():
    first, *_, last = losses(subprocess.check_output([programs()["train"]], text=True))
    assert last < first / 100


def test_the_rust_attention_example_saves_memory():
    output = subprocess.check_output([programs()["attend"]], text=True)
    *_, ratio, difference = map(float, re.findall(r"\d+\.\d+", output))
    assert ratio > 3.2
    assert 0 < difference < 0.15


def test_the_fine_tuning_example_learns_and_its_output_quantizes(llama, out):
    options = ["--model", llama, "-o", out, "--steps", "40", "--lr", "0.01", "--context", "64"]
    command = [sys.executable, ROOT / "examples" / "finetune.py", ENGLISH, *options]
    first, *_, last = losses(subprocess.check_output(command, text=True))
    assert last < first - 1
    halfbyte("quantize", out, "-o", out.with_name("quantized"))
    halfbyte("run", out.with_name("quantized"), "Hi", "--max-tokens", 3)


def test_one_example_goes_from_muon_to_a_4_bit_cache(llama, out):
    options = ["--model", llama, "-o", out, "--steps", "40", "--lr", "0.01"]
    command = [sys.executable, ROOT / "examples" / "whole_way.py", ENGLISH, *options]
    output = subprocess.check_output(command, text=True)
    before, tuned, quantized = losses(output)
    assert tuned < before - 1
    assert 0 < abs(quantized - tuned) < 0.1
    assert "handed 14 matrices" in output
    assert "cache: " in output
    halfbyte("run", out, "Hi", "--max-tokens", 3)


def test_the_commands_in_the_readme_run(tmp_path):
    """On a small model. scripts/check-install covers the installation."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    lines = re.findall(r"(?m)^halfbyte (.*)", "".join(blocks))
    shutil.copy(ENGLISH, tmp_path)
    llama = save_model(tmp_path / "llama", intermediate_size=128)
    for line in lines:
        arguments = shlex.split(line.replace(SMOL, str(llama)), comments=True)
        assert halfbyte(*arguments, cwd=tmp_path, input="Hi").stdout
    assert (tmp_path / "smol.gguf").exists()


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            assert not anchor or anchor in anchors(target), (page, path, anchor)


def test_the_python_page_lists_the_whole_surface():
    package, page = importlib.import_module("halfbyte"), (ROOT / "docs" / "python.md").read_text()
    for name in package.__all__:
        members = getattr(getattr(package, name), "__all__", None)
        for path in [f"{name}.{member}" for member in members] if members else [name]:
            assert f"`{path}`" in page


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("README", "optimizer"),
        ("docs/optimizers", "optimizer"),
        ("docs/finetuning", "optimizer"),
        ("docs/cache", "cache"),
        ("docs/generation", "engine"),
        ("docs/layers", "fused"),
        ("docs/calibration", "report"),
    ],
)
def test_the_snippets_in_the_docs_run(page, made):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / f"{page}.md").read_text(), re.DOTALL)
    scope = {"model": torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))}
    with torch.enable_grad():
        exec("\n".join(snippets), scope)
    assert type(scope[made]).__module__.startswith("halfbyte.")
