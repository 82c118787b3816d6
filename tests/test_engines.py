"""What serving engines would misread. bench/vllm_loading.py has vLLM's own classes load it."""

import pytest
import torch
from safetensors.torch import load_file
from support import ENGLISH, edit_tensors, halfbyte, load, results

UP = "model.layers.1.mlp.up_proj"
# Marlin reads smaller block scales as zero.
LEAST_SCALE = 2**-6


@pytest.mark.parametrize(
    "flags", [[], ["--scale", "max"], ["--calibrate", ENGLISH, "--calibration-windows", 1]]
)
def test_tiny_rows_get_scales_that_marlin_reads(flags, llama, out):
    def shrink(tensors):
        tensors[f"{UP}.weight"] *= torch.logspace(0, -7, 96)[:, None]

    edit_tensors(llama, shrink)
    halfbyte("quantize", llama, "-o", out, *flags)
    scales = load_file(out / "model.safetensors")[f"{UP}.weight_scale"]
    assert scales.float().min() == LEAST_SCALE
    assert results("inspect", out)[0]["faults"] == []


def test_smaller_scales_are_found_and_convert_mends_them(llama, tmp_path, out):
    def shrink(tensors):
        tensors[f"{UP}.weight_scale"].view(torch.uint8)[3, :2] = 4
        tensors[f"{UP}.weight_scale"].view(torch.uint8)[0, 0] = 126

    halfbyte("quantize", llama, "-o", old := tmp_path / "old")
    edit_tensors(old, shrink)
    [fault] = results("inspect", old, code=1)[0]["faults"]
    assert all(words in fault for words in [UP, "read 2 of", "convert"])
    notes = halfbyte("convert", old, "-o", out, "--layout", "compressed-tensors").stderr
    assert "2 blocks" in notes
    assert results("inspect", out)[0]["faults"] == []

    def decoded(folder):
        halfbyte("convert", folder, "-o", dense := folder / "dense", "--layout", "dense")
        return load(dense).get_parameter(f"{UP}.weight").float()

    before, after = decoded(old), decoded(out)
    assert (before != after).any(1).nonzero().flatten().tolist() == [3]
    assert (before - after)[3, :32].norm() < 0.25 * before[3, :32].norm()
