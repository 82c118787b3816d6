import os
import shutil
import signal

# Triton reads this when it is first imported.
os.environ["TRITON_INTERPRET"] = "1"

import pytest
import torch
from support import SMOL, halfbyte, save_model

# Under `nohup` or a script's `&`, programs would inherit the ignoring of signals that tests send.
# They inherit no handler.
for number in [signal.SIGINT, signal.SIGHUP]:
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def pristine_llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def llama(pristine_llama, tmp_path):
    """A small model that the test may change."""
    return shutil.copytree(pristine_llama, tmp_path / "llama")


@pytest.fixture
def out(tmp_path):
    """An output path, alone in its folder."""
    (tmp_path / "outputs").mkdir()
    return tmp_path / "outputs" / "out"


@pytest.fixture(scope="session")
def quantized_smol(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smol") / "nvfp4"
    halfbyte("quantize", SMOL, "-o", folder)
    return folder
