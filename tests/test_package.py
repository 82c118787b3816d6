"""The installed package, its command, and the examples."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import ENGLISH, ROOT, halfbyte, programs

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


@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("README", "optimizer"),
        ("docs/optimizers", "optimizer"),
        ("docs/cache", "cache"),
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
