"""Packed weights as parameters of plain PyTorch modules."""

import copy
import gc
import io
import subprocess
import sys
import weakref

import pytest
import torch
from support import load, needs_unix
from torch import nn
from training import DATA, assert_identical, normal, relative_error

import halfbyte
from halfbyte.nn import Linear, _spec

X = normal((3, 64), 0)


def make(format="nvfp4", **options):
    torch.manual_seed(0)
    return Linear.from_float(nn.Linear(64, 24), format, **options)


@pytest.fixture(params=["native", "torch"])
def _backends(request, monkeypatch):
    monkeypatch.setenv("HALFBYTE_BACKEND", request.param)


def python(code, *arguments):
    subprocess.run([sys.executable, "-c", code, *arguments], check=True, timeout=300)


@pytest.mark.usefixtures("_backends")
def test_it_is_a_frozen_parameter_that_follows_its_module():
    layer = make()
    weight, expected = layer.weight, layer(X)
    assert [name for name, _ in layer.named_parameters()] == ["weight", "bias"]
    assert isinstance(weight, nn.Parameter)
    with pytest.warns(UserWarning, match="stay frozen"):
        layer.requires_grad_()
    assert (weight.requires_grad, layer.bias.requires_grad) == (False, True)
    assert layer.double().share_memory().float().cpu().weight is weight
    weight.data = weight.data.to(torch.bfloat16)
    assert (weight.dtype, weight.clone().dtype) == (torch.bfloat16, torch.bfloat16)
    assert_identical(layer(X), expected)
    assert halfbyte.optim.Avalanche4Bit(layer).param_groups[0]["param_names"] == ["bias"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_reads_decode_it(mode):
    layer = make("int5")
    dense = layer.quantized().dequantize()
    for read in [
        lambda w: w.T @ w,
        lambda w: w.view(-1)[5:9] + 1,
        lambda w: torch.cat([w, w]),
        lambda w: w.detach().chunk(2)[1].contiguous().clone(),
        lambda w: torch.tensor(w.tolist()),
        lambda w: torch.from_numpy(w[3:].numpy()),
        lambda w: w.long(),
    ]:
        with mode():
            assert_identical(read(layer.weight), read(dense))


WRITES = [
    lambda w: torch.add(torch.ones(24, 64), 1, out=w),
    lambda w: torch._foreach_add_([w], 1.0),
    lambda w: w.detach().mul_(-3),
    lambda w: nn.init.constant_(w, 0.25),
    lambda w: setattr(w, "data", w * 2),
    lambda w: w.__setitem__((slice(None), 0), 1.0),
]


@pytest.mark.usefixtures("_backends")
@pytest.mark.parametrize("write", WRITES)
def test_every_kind_of_write_applies(write):
    layer = make("q8_0")
    dense, twin = layer.quantized().dequantize(), copy.deepcopy(layer)
    with pytest.warns(UserWarning, match="quantized again"):
        write(layer.weight)
    write(dense)
    assert relative_error(layer.quantized().dequantize(), dense) < 0.02
    assert_identical(twin(X), make("q8_0")(X))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.chunk(2)[0].zero_(),
        lambda w: w.view(-1).unbind()[0].add_(1),
        lambda w: torch.ones(64, out=w[0]),
        lambda w: w.t_(),
        lambda w: setattr(w, "data", torch.ones(2, 64)),
    ],
)
def test_a_write_that_would_be_lost_raises(write):
    layer = make()
    with pytest.raises(RuntimeError, match="quantized weights"):
        write(layer.weight)
    assert_identical(layer(X), make()(X))


@pytest.mark.filterwarnings("error")
def test_writing_its_own_values_back_keeps_the_codes():
    layer = make()
    layer.weight.copy_(layer.weight.clone())
    assert_identical(layer.state_dict(), make().state_dict())


def test_a_write_between_the_passes_is_noticed():
    layer = make()
    with torch.enable_grad():
        loss = layer(X.clone().requires_grad_()).sum()
    with pytest.warns(UserWarning, match="quantized again"):
        layer.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_a_layer_made_in_inference_mode_passes_gradients_later():
    with torch.inference_mode():
        layer = Linear(halfbyte.quantize(normal((24, 64), 1)))
    x = X.clone().requires_grad_()
    with torch.enable_grad():
        layer(x).sum().backward()
    torch.testing.assert_close(x.grad[0], layer.weight.sum(0))


def test_deleted_layers_and_models_are_freed_at_once(llama):
    halfbyte.quantize_model(model := load(llama))
    layer = make()
    gc.collect()
    gc.disable()
    try:
        alive = [weakref.ref(layer.weight.packed), weakref.ref(model.model.layers[0].mlp.up_proj)]
        del layer, model
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()


def test_an_exported_program_holds_its_weights_and_runs_in_another_process(tmp_path):
    model = nn.Sequential(nn.Embedding(9, 64), make("nf4"), nn.Linear(24, 8))
    halfbyte.quantize_model(model, "int5", overrides={"0": "nvfp4"})
    tokens = torch.arange(6)
    program = torch.export.export(model, (tokens,))
    assert_identical(program.module()(tokens), model(tokens))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_identical(compiled(tokens), model(tokens))
    torch.export.save(program, tmp_path / "model.pt2")
    torch.save(model(tokens), tmp_path / "expected.pt")
    code = """
import sys, torch, halfbyte.nn
found = torch.export.load(f"{sys.argv[1]}/model.pt2").module()(torch.arange(6))
assert found.equal(torch.load(f"{sys.argv[1]}/expected.pt"))"""
    python(code, tmp_path)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "q8_0", "nf4", "int3", "iq4_nl"])
def test_bytes_can_be_read_without_having_been_tiled_here(format, monkeypatch):
    layer = make(format)
    expected = layer(X)
    monkeypatch.setattr(_spec, "_BLUEPRINTS", {})
    _spec.parse.cache_clear()
    assert_identical(layer(X), expected)


def test_a_pickle_holds_no_tiles(monkeypatch):
    layer, file = make(), io.BytesIO()
    torch.save(layer, file)
    file.seek(0)
    monkeypatch.setenv("HALFBYTE_BACKEND", "torch")
    loaded = torch.load(file, weights_only=False)
    assert (layer.weight.spec.is_tiled, loaded.weight.spec.is_tiled) == (True, False)
    assert_identical(loaded.state_dict(), layer.state_dict())


@needs_unix
def test_a_forked_child_may_be_the_first_to_use_a_layer():
    python("""
import multiprocessing, sys, torch, halfbyte
torch.set_num_threads(2)
dense = torch.nn.Linear(128, 128)
torch.randn(600, 600).exp().sum()
use = lambda: halfbyte.nn.Linear.from_float(dense)(torch.ones(4, 128))
child = multiprocessing.get_context("fork").Process(target=use)
child.start()
child.join(120)
code = child.exitcode
child.kill()
sys.exit(code != 0)""")


def test_two_of_torchs_threads_give_the_bits_of_one():
    layer, x = Linear(halfbyte.quantize(normal((700, 512), 0))), normal((70, 512), 1)
    results, threads = [], torch.get_num_threads()
    try:
        for count in [1, 2]:
            torch.set_num_threads(count)
            results.append([layer(x.exp()), layer(x[:1]), layer.weight.clone()])
    finally:
        torch.set_num_threads(threads)
    assert_identical(*results)


def test_a_module_that_was_pickled_before_weights_were_parameters_opens():
    """The fixture is never regenerated."""
    stored = torch.load(DATA / "pickled-module.pt", weights_only=False)
    model, x = stored["model"], stored["input"]

    def outputs():
        return [model.up(x), nn.functional.linear(x, model.experts.down_proj[1])]

    torch.testing.assert_close(outputs(), stored["outputs"])
    assert_identical(dict(model.state_dict()), dict(stored["state"]))
    assert len(list(model.parameters())) == 3
    model.load_state_dict(stored["state"])
    halfbyte.nn.dequantize_model(model)
    assert type(model.experts.down_proj) is nn.Parameter
    assert max(map(relative_error, outputs(), stored["outputs"])) < 0.02
