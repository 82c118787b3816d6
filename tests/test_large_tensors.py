"""Each kernel's last programs, on tensors of over 2³¹ values of which only the end is touched."""

import mmap

import pytest
import torch
from support import interpreter_warnings
from training import normal, relative_error

pytest.importorskip("triton", reason="Triton exists only for Linux")

from gpu_counts import blank_layer
from triton.runtime.interpreter import GridExecutor, interpreter_builder

import halfbyte
from halfbyte._triton import activations, decoding, small_batch, table
from halfbyte._triton.adamw import FusedAdamW
from halfbyte._triton.avalanche import FusedAvalanche
from halfbyte._triton.muon import FusedMuon
from halfbyte.nn._spec import parse
from halfbyte.nn._tensor_matrix import TensorMatrix, round_to_nvfp4
from halfbyte.optim import Avalanche4Bit, Muon, _state
from halfbyte.optim._shards import Shard
from halfbyte.optim._tensor.step import job_for

pytestmark = interpreter_warnings
WIDTH = 256
# Past what even an unsigned 32-bit index reaches.
ROWS = (1 << 32) // WIDTH + 64


def untouched(shape, dtype):
    """Zeros that take no memory until they are written."""
    length = torch.Size(shape).numel() * dtype.itemsize
    memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@pytest.fixture(autouse=True)
def _last_program_alone(monkeypatch):
    call, set_index = GridExecutor.__call__, interpreter_builder.set_grid_idx

    def run_last(executor, *arguments, **options):
        grid = (*executor.grid, 1, 1)[:3]

        def set_last(*_):
            interpreter_builder.set_grid_dim(*grid)
            set_index(*(size - 1 for size in grid))

        monkeypatch.setattr(interpreter_builder, "set_grid_idx", set_last)
        executor.grid = (1,)
        return call(executor, *arguments, **options)

    monkeypatch.setattr(GridExecutor, "__call__", run_last)
    for owner, name in [(torch.Tensor, "new_empty"), (torch, "empty")]:
        monkeypatch.setattr(owner, name, lazily(getattr(owner, name)))


def lazily(allocate):
    def allocate_lazily(*arguments, **options):
        wanted = allocate(*arguments, **options | {"device": "meta"})
        if wanted.numel() < 1 << 20:
            return allocate(*arguments, **options)
        return untouched(wanted.shape, wanted.dtype)

    return allocate_lazily


@pytest.mark.parametrize("format", ["nvfp4", "q4_k"])
def test_layers(use, format):
    use("torch")
    small = halfbyte.nn.Linear(halfbyte.quantize(normal((16, WIDTH), 0), format)).weight
    source = small.matrices[0].untiled
    storage, text = blank_layer(format, ROWS, WIDTH)
    matrix = TensorMatrix(parse(text), storage)
    matrix.factor[:] = source.factor
    for name, section in source.sections.items():
        matrix.sections[name][-len(section) :] = section
    expected, x = small.decode(), normal((1, WIDTH), 1).half()
    assert relative_error(decoding.decode(storage, parse(text), torch.half)[-16:], expected) < 1e-3
    product = small_batch.plan(text, x.shape, x.dtype, x.device, None, 0)(storage, x, None, None)
    assert relative_error(product[:, -16:], x.float() @ expected.T) < 2e-3


def test_activations():
    x = untouched((ROWS, WIDTH), torch.half)
    x[-8:] = normal((8, WIDTH), 0)
    found = activations.round_to_nvfp4(x, 0.01, torch.half)[-8:]
    assert relative_error(found, round_to_nvfp4(x[-8:], 0.01)) < 1e-3


@pytest.mark.parametrize(
    ("kind", "build"),
    [
        (FusedAvalanche, Avalanche4Bit),
        (FusedAdamW, lambda tensors: Muon([{"params": tensors, "use_muon": False}])),
        (FusedMuon, lambda tensors: Muon([{"params": tensors, "use_muon": True}])),
    ],
)
def test_optimizers(monkeypatch, kind, build):
    """The last matrix of a long stack moves as it does alone."""
    band = table.READ_ROWS.value
    monkeypatch.setattr(table, "TALLEST_BAND", band)
    monkeypatch.setattr("halfbyte._triton.batch.add_totals", Zeroing())
    results = []
    for count in [1, ROWS // band]:
        tensor = untouched((count, band, WIDTH), torch.float32)
        tensor.grad = untouched(tensor.shape, tensor.dtype)
        tensor.grad[-1] = normal((band, WIDTH), 0)
        optimizer = build([tensor])
        [(member, method)] = optimizer._members(optimizer.param_groups)
        layout = _state.layout(method, member).items()
        state = {key: untouched(shape, dtype) for key, (dtype, shape) in layout}
        batch, _ = kind.of([job_for(Shard.of(member), method, state, 0, 1.0)])
        batch.measure()
        batch.prepare()
        if kind is FusedMuon:
            batch.move(batch.advance())
        else:
            batch.apply()
        results.append(tensor[-1].clone())
    assert results[0].abs().min() > 0
    torch.testing.assert_close(*results)


class Zeroing:
    """Stands in for the kernel that adds up all tiles, of which only one has run."""

    arg_names = ()

    def __getitem__(self, grid):
        return lambda *arguments, **_: arguments[-1].zero_()
