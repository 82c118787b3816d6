"""Calibrated bytes do not depend on the instruction set."""

import pytest
from support import ENGLISH, contents, halfbyte, save_model

FILE = ["--calibrate", "sample.txt"]
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("kind", "settings", "flags"),
    [
        ("llama", {}, ["--self-calibrate"]),
        ("qwen3_moe", EXPERTS, [*FILE, "--activations"]),
        ("gpt2", {"n_inner": 64}, [*FILE, "--format", "nf4"]),
        ("mistral", {}, [*FILE, "--format", "int5", "--block-size", 32]),
    ],
)
def test_scalar_kernels_calibrate_as_the_fastest_do(kind, settings, flags, tmp_path):
    model = save_model(tmp_path / "dense", kind, max_position_embeddings=128, **settings)
    (tmp_path / "sample.txt").write_text(" ".join(ENGLISH.read_text().split()[:60]))

    def written(name, kernels):
        options = ["-o", tmp_path / name, *flags, "--calibration-windows", 1]
        halfbyte("quantize", model, *options, env={"HALFBYTE_KERNELS": kernels}, cwd=tmp_path)
        return contents(tmp_path / name)

    assert written("scalar", "scalar") == written("fastest", "")
