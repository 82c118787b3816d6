import os
import shutil
import signal

# Triton reads this when it is first imported.
os.environ.setdefault("TRITON_INTERPRET", "1")

import pytest
import torch
from support import SMOL, halfbyte, save_model

# Under `nohup` or a script's `&`, programs would inherit the ignoring of signals that tests send.
# They inherit no handler.
for number in [signal.SIGINT, signal.SIGHUP] if os.name == "posix" else []:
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


@pytest.fixture
def use(monkeypatch):
    """Chooses the back end. Chunks are small, so that their seams are tested."""
    for name, value in {
        "optim._tensor.job.CHUNK_VALUES": 4000,
        "optim._tensor.job.BATCH_VALUES": 3000,
        "nn._tensor_matrix.SLAB_VALUES": 1000,
        "kv._tensor_view.CHUNK_TOKENS": 128,
        "kv._tensor_pages.CHUNK_TOKENS": 128,
    }.items():
        monkeypatch.setattr(f"halfbyte.{name}", value)
    return lambda backend: monkeypatch.setenv("HALFBYTE_BACKEND", backend)


@pytest.fixture
def launches():
    from gpu_checks import recorded_launches

    with recorded_launches() as names:
        yield names
