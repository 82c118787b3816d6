"""A signal that was ignored at the start stays ignored."""

import os
import signal
import subprocess
import sys

import pytest
from support import command

if os.name != "posix":
    pytest.skip("needs Unix", allow_module_level=True)

STOPS = [signal.SIGHUP, signal.SIGINT, signal.SIGTERM]


@pytest.mark.parametrize("front", ["program", "python"])
@pytest.mark.parametrize("ignored", STOPS)
def test_an_ignored_signal_stays_ignored_and_the_others_stop_a_job(ignored, front, llama, out):
    program = command() if front == "program" else [sys.executable, "-m", "halfbyte"]
    config = (llama / "config.json").read_bytes()
    (llama / "config.json").unlink()
    os.mkfifo(llama / "config.json")

    def start():
        return subprocess.Popen(
            [*program, "quantize", llama, "-o", out, "--force"],
            preexec_fn=lambda: signal.signal(ignored, signal.SIG_IGN),
        )

    # Opening the pipe waits for the program, which by then has set its handlers.
    with start() as job, open(llama / "config.json", "wb"):
        job.send_signal(STOPS[STOPS.index(ignored) - 1])
        assert job.wait() == 130
    with start() as job, open(llama / "config.json", "wb") as pipe:
        job.send_signal(ignored)
        pipe.write(config)
    assert job.returncode == 0
    assert (out / "model.safetensors").exists()
