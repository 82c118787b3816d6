"""The first release's README and examples, unchanged. `data/first-release` is never edited."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from support import ENGLISH, SMOL, halfbyte, save_model
from training import DATA

RELEASE = DATA / "first-release"


def snippets(language):
    text = (RELEASE / "README.md").read_text()
    return "".join(re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL))


def test_its_commands_run(tmp_path):
    shutil.copy(ENGLISH, tmp_path)
    llama = save_model(tmp_path / "llama", intermediate_size=128)
    lines = re.findall(r"(?m)^(?:halfbyte|cargo run --release --) (.*)", snippets("sh"))
    assert len(lines) == 7
    for line in lines:
        arguments = shlex.split(line.replace(SMOL, str(llama)), comments=True)
        assert halfbyte(*arguments, cwd=tmp_path, input="Hi").stdout


def test_its_python_runs(capsys):
    scope = {"model": torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))}
    exec(snippets("python"), scope)
    assert len(capsys.readouterr().out.removeprefix("The sky is").split()) > 3
    assert scope["cache"].get_seq_length() > 8


@pytest.mark.parametrize("name", ["finetune", "qlora", "whole_way", "distributed"])
def test_its_examples_run(name, llama, out):
    launcher = [sys.executable]
    if name == "distributed":
        launcher += ["-m", "torch.distributed.run", "--nproc-per-node=1", "--rdzv-backend=c10d"]
        launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = [ENGLISH, "--model", llama, "-o", out, "--steps", "4"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run([*launcher, RELEASE / f"{name}.py", *options], check=True, env=environment)
    assert any(out.iterdir())
