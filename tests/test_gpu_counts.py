"""The launches, bytes and binaries of the GPU paths, as bench/gpu_counts.py counts them."""

import json
import os
import re
import subprocess
import sys

import pytest
import torch
import transformers
from support import FOUR_BIT_FORMATS, ROOT
from training import give_gradients, parameters

pytest.importorskip("triton", reason="Triton exists only for Linux")

from gpu_counts import blank_layer, cache_counts, layer_counts, steady

from halfbyte.optim import Avalanche4Bit, Muon


def launches(build, shapes, backend="triton"):
    tensors = parameters(shapes)
    give_gradients(tensors, 0)
    count = steady(build(tensors).step, backend)
    assert count.waits == 1
    return count.launches.total()


@pytest.mark.parametrize(
    ("format", "input_scale"), [*((format, None) for format in FOUR_BIT_FORMATS), ("nvfp4", 1.0)]
)
@pytest.mark.parametrize("tokens", [1, 16, 17])
def test_a_layer_call(format, input_scale, tokens):
    layer = blank_layer(format, 1024, 1024, input_scale)
    forward, backward = layer_counts(layer, torch.zeros(tokens, 1024))
    assert ("product" in forward.launches) == (tokens <= 16)
    for count in [forward, backward]:
        assert 2 <= count.launches.total() <= 3
        assert 0.5 < count.nbytes / 1024**2 <= 5
        assert count.waits == 0


def test_avalanche_takes_no_launch_for_a_parameter_or_a_group():
    def in_groups(tensors):
        return Avalanche4Bit(
            [{"params": [tensor], "lr": 1 / n} for n, tensor in enumerate(tensors, 1)]
        )

    shapes = [(64, 32), (32, 96), (4, 8, 32), (32,)]
    assert launches(in_groups, shapes * 10) == launches(Avalanche4Bit, shapes) <= 13


@pytest.mark.parametrize(("bits", "most"), [(32, 39), (8, 40), (4, 57)])
def test_muon_takes_no_launch_for_a_matrix_or_an_expert(bits, most):
    def build(tensors):
        return Muon(tensors, momentum_bits=bits)

    cases = [[(64, 32)], [(64, 32)] * 20, [(8, 64, 32)], [(128, 64, 32)]]
    [count] = {launches(build, shapes) for shapes in cases}
    assert count <= most


@pytest.mark.parametrize("build", [Avalanche4Bit, Muon, lambda p: Muon(p, momentum_bits=4)])
def test_pytorch_batches_likewise(build):
    shapes = [(64, 32), (32,)]
    assert launches(build, shapes * 2, "torch") == launches(build, shapes * 30, "torch")
    assert launches(build, [(8, 64, 32)], "torch") == launches(build, [(128, 64, 32)], "torch")


@pytest.mark.parametrize("window", [None, 70])
def test_the_cache(window):
    config = transformers.MistralConfig(num_hidden_layers=1, sliding_window=window)
    counts = cache_counts(config, 150, 70)
    assert {(count.launches.total(), count.waits) for count in counts} == {(4, 0)}


def test_the_binaries_of_three_generations():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, ROOT / "tests" / "compile_kernels.py"]
    report = json.loads(subprocess.check_output(command, env=environment))
    source = "".join(path.read_text() for path in ROOT.glob("python/halfbyte/_triton/*.py"))
    kernels = sorted(re.findall(r"@kernel\(.*\)\ndef (\w+)", source))
    assert report["compiled"] == [[name, target] for name in kernels for target in [80, 90, 100]]
    assert report["unchecked"] == report["spilled"] == []
    # What a program may have on the smallest of these GPUs, such as an RTX 3060.
    assert report["shared"] <= 99 << 10
    assert all(2 < count <= 4 for count in report["instructions"])
