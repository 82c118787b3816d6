"""The native module checks the tensors that it is lent, whatever Python passes."""

import pytest
import torch
from torch.utils.dlpack import to_dlpack as lend

from halfbyte import _cpu, _native, nn


@pytest.fixture
def store():
    layer = nn.Linear.from_float(torch.nn.Linear(32, 32), "nvfp4")
    return layer.weight.matrices[0]


def multiply(store, inputs, outputs):
    _native.forward(_cpu.current(), [store.lent()], lend(inputs), lend(outputs), False)


@pytest.mark.parametrize(
    "scattered",
    [
        torch.zeros(32, 2).T,
        torch.zeros(2, 64)[:, ::2],
        torch.zeros(32).expand(2, 32),
        # It spans 64 elements, like the tensor that is due.
        torch.zeros(64)[::63],
    ],
)
def test_tensors_must_be_contiguous(scattered, store):
    for call in [
        lambda: multiply(store, scattered, torch.zeros(2, 32)),
        lambda: multiply(store, torch.zeros(2, 32), scattered),
        lambda: _native.newton_schulz(_cpu.current(), lend(scattered), (1, 2, 32), 5, "jordan"),
    ]:
        with pytest.raises(ValueError, match="make it contiguous"):
            call()


def test_an_axis_of_one_may_have_any_stride(store):
    inputs, (expected, outputs) = torch.randn(32), torch.zeros(2, 32)
    multiply(store, inputs, expected)
    multiply(store, inputs.as_strided((1, 32, 1), (7, 1, 5)), outputs)
    assert torch.equal(outputs, expected)


def test_an_output_may_overlap_nothing(store):
    memory = torch.ones(64)
    for inputs, outputs in [(0, 0), (0, 31), (31, 0)]:
        with pytest.raises(ValueError, match="shares memory"):
            multiply(store, memory[inputs:][:32], memory[outputs:][:32])
    assert memory.eq(1).all()
    multiply(store, memory[:32], memory[32:])
