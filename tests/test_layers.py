"""`halfbyte.nn.Linear` and `quantize_model` on plain PyTorch modules."""

import copy
import io

import pytest
import torch
from torch import nn
from training import assert_identical, normal, relative_error

import halfbyte
from halfbyte.nn import Linear


@pytest.fixture
def dense():
    torch.manual_seed(0)
    return nn.Linear(96, 50)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compute", ["int8", "float"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "nf4", "int3", "q4_0", "q8_0"])
def test_outputs_and_gradients_follow_the_decoded_weights(dense, format, compute, dtype):
    layer = Linear.from_float(dense, format, compute=compute)
    weights = layer.quantized().dequantize()
    layer.to(dtype)
    exact = 1e-5 if dtype == torch.float32 else 6e-3
    for shape in [(96,), (2, 3, 2, 96), (0, 96)]:
        x, upstream = normal(shape, 1).to(dtype), normal((*shape[:-1], 50), 2).to(dtype)
        with torch.enable_grad():
            output = layer(x.requires_grad_())
            gradients = torch.autograd.grad(output, [x, layer.bias], upstream)
        assert (output.shape, output.dtype, layer.weight.dtype) == (upstream.shape, dtype, dtype)
        if x.numel():
            expected = x.float() @ weights.T + dense.bias
            assert relative_error(output, expected) < (exact if compute == "float" else 0.015)
            assert relative_error(gradients[0], upstream.float() @ weights) < exact
            assert relative_error(gradients[1], upstream.float().view(-1, 50).sum(0)) < exact


@pytest.mark.parametrize("format", ["nvfp4", "nf4", "int3", "q4_k"])
def test_the_backward_pass_of_many_tokens_and_rows(format):
    layer = Linear(halfbyte.quantize(normal((1100, 512), 0), format))
    upstream, x = normal((1100, 300), 1).T, torch.zeros(300, 512, requires_grad=True)
    with torch.enable_grad():
        layer(x).backward(upstream)
    assert relative_error(x.grad, upstream @ layer.quantized().dequantize()) < 1e-5


@pytest.mark.parametrize("options", [{"input_scale": 0.002}, {"format": "int5", "block_size": 7}])
def test_copies_and_state_dicts_give_the_same_output(dense, options):
    layer, x, file = Linear.from_float(dense, **options), normal((3, 96), 0), io.BytesIO()
    torch.save([layer, layer.state_dict()], file)
    file.seek(0)
    pickled, state = torch.load(file, weights_only=False)
    other = copy.deepcopy(Linear.from_float(nn.Linear(96, 50), **options))
    other.load_state_dict(state)
    for restored in [pickled, other, copy.deepcopy(layer)]:
        assert_identical(restored(x), layer(x))


def test_a_state_dict_of_another_format_is_refused(dense):
    layer = Linear.from_float(dense, "nf4")
    with pytest.raises(RuntimeError, match="saved as.*int4"):
        layer.load_state_dict(Linear.from_float(dense, "int4", range="absmax").state_dict())
    with pytest.raises(RuntimeError, match="Missing key.*weight_packed"):
        layer.load_state_dict(dense.state_dict())


def test_a_write_to_the_weight_holds_or_raises(dense):
    layer = Linear.from_float(dense, "int8")
    for view in [layer.weight.data[0], layer.weight.T, layer.weight.T[1]]:
        with pytest.raises(RuntimeError, match="view"):
            view.zero_()
    with pytest.warns(UserWarning, match="quantized again"):
        layer.weight.data[0] = 0
    assert layer.weight[0].abs().max() < 1e-3 < layer.weight[1].abs().max()


def test_it_compiles_into_one_graph(dense):
    model = nn.Sequential(
        Linear.from_float(dense), nn.ReLU(), Linear(halfbyte.quantize(normal((4, 50), 0), "nf4"))
    )
    x, compiled = (
        normal((3, 96), 0).requires_grad_(),
        torch.compile(model, backend="aot_eager", fullgraph=True),
    )
    with torch.enable_grad():
        results = [(y := run(x), *torch.autograd.grad(y.sum(), x)) for run in [model, compiled]]
    assert_identical(*results)


def test_quantize_model_keeps_ties_and_hooks_and_reports_the_rest():
    parts = {name: nn.Linear(32, 32) for name in ["a", "b", "spared", "decoder"]}
    others = {"odd": nn.Linear(5, 4), "table": nn.Embedding(32, 32), "conv": nn.Conv1d(16, 2, 16)}
    model, calls = nn.ModuleDict(parts | others), []
    model.b.weight, model.decoder.weight = model.a.weight, model.table.weight
    model.a.register_forward_hook(lambda *_: calls.append(1))
    report = halfbyte.quantize_model(model, skip=["spar*"])
    assert report.quantized == ["a.weight", "b.weight"]
    assert report.nbytes_before - report.nbytes_after == 32 * 32 * 4 - model.a.nbytes
    names = dict(model.named_parameters(remove_duplicate=False)).keys()
    assert set(report.skipped) == names - set(report.quantized)
    for name, why in {
        "spared": "skip",
        "decoder": "tied",
        "odd": "width 5",
        "conv": "not a",
    }.items():
        assert why in report.skipped[f"{name}.weight"]
    model.a(torch.ones(32))
    assert calls == [1]
    clone = copy.deepcopy(model)
    halfbyte.nn.dequantize_model(clone)
    assert clone.a.weight is clone.b.weight
    assert_identical(clone.a.weight, model.a.weight.clone())


def test_a_failure_half_way_leaves_the_model_as_it_was():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight[3, 4] = torch.nan
    for options, message in [({}, "1.weight.*row 3, column 4"), ({"skip": ["x"]}, "matches no")]:
        with pytest.raises(ValueError, match=message):
            halfbyte.quantize_model(model, **options)
        assert [type(layer) for layer in model] == [nn.Linear] * 2


def test_torchs_own_transformer_layer_runs():
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval(), normal((2, 5, 32), 0)
    expected = model(x)
    assert len(halfbyte.quantize_model(model, "int8").quantized) == 2
    assert 0 < relative_error(model(x), expected) < 0.01
