"""`quantize_model` at high effort."""

import copy
import tempfile

import pytest
import torch
from families import load_family, save_family
from support import english_tokens, kl, load, save_model, their_logits

from halfbyte import nn, quantize_model
from halfbyte.nn import _blocks, _calibration, _original, _watcher


def damage(model, batches, unseen, format="nvfp4", **options):
    quantize_model(quantized := copy.deepcopy(model), format, calibration=batches, **options)
    return sum(
        kl(their_logits(model, batch), their_logits(quantized, batch)).mean() for batch in unseen
    )


def sample(folder):
    *batches, unseen = english_tokens(folder, 2000).view(8, 1, 250)
    return batches, unseen


@pytest.mark.parametrize(
    ("name", "options", "share"),
    [
        ("llama yarn", {}, 0.97),
        ("gemma4 small", {}, 0.95),
        ("llama yarn", {"activations": True}, 0.95),
        # Experts get only some of the methods, which must do no harm.
        ("qwen3_moe", {"format": "int4"}, 1.05),
    ],
)
def test_it_loses_a_share_of_what_fast_does(name, options, share, tmp_path):
    model = load_family(save_family(name, tmp_path))
    batches = list(english_tokens(tmp_path, 1750).view(7, 1, 250))
    unseen = english_tokens(tmp_path, 2750)[1750:].view(4, 250)

    def total_damage(effort):
        # A last bit that differs between processors changes one rounding's loss by 3%.
        orders = [batches[first:] + batches[:first] for first in range(3)]
        return sum(damage(model, order, unseen, effort=effort, **options) for order in orders)

    assert total_damage("high") < share * total_damage("fast")


def test_redone_blocks_have_the_whole_models_gradients(tmp_path):
    model = load(dense := save_model(tmp_path / "dense", "gpt2"))
    batches = sample(dense)[0][:2]
    weights = [block.mlp.c_proj.weight.detach().mT for block in model.transformer.h]
    layers = [_watcher.Layer("layer", matrix, None, 0.0, False) for matrix in weights]
    with _watcher.observable(model), torch.no_grad():
        blocks = _blocks.Blocks.find(model, lambda: model(batches[0]))
        original = _original.Original(model, batches, blocks, tmp_path)
        for index, layer in enumerate(layers):
            [redone], [whole] = (original.uses([layer], block, 1) for block in [index, None])
            assert torch.equal(redone.input, whole.input)
            assert (redone.gradient - whole.gradient).norm() < 0.01 * whole.gradient.norm()


def test_the_gradients_covariance_is_the_hessian_of_the_kl():
    logits = torch.tensor([2.0, 0.0, -1.0, 1.0])
    result = type("Result", (), {"logits": logits.expand(20_000, 4)})
    _, slopes = _original._objective(result, batch=None, seed=0)
    hessian = torch.func.hessian(lambda logits: logits.logsumexp(0))(logits)
    torch.testing.assert_close(slopes.T @ slopes / len(slopes), hessian, atol=0.005, rtol=0)


def test_padding_passes_and_modes_change_little(llama, monkeypatch, tmp_path):
    model, (batches, unseen) = load(llama), sample(llama)
    expected = damage(model, batches, unseen, effort="high")
    monkeypatch.setattr(_calibration, "PASS_BYTES", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(work := tmp_path / "work"))
    work.mkdir()
    mask = (torch.arange(300) < 250)[None]
    padded = [torch.nn.functional.pad(batch, (0, 50), value=7) for batch in batches]
    inputs = [{"input_ids": batch, "attention_mask": mask} for batch in padded]
    assert damage(model, inputs, unseen, effort="high") < 1.25 * expected
    assert list(work.glob("halfbyte*")) == []
    with torch.inference_mode():
        quantize_model(model, calibration=batches[:1], effort="high")
    assert model.model.norm.weight.requires_grad
    assert model.model.norm.weight.grad is None


def test_any_module_is_fitted_to_its_own_output():
    torch.manual_seed(0)
    linear = torch.nn.Linear
    model = torch.nn.Sequential(linear(64, 64), torch.nn.ReLU(inplace=True), linear(64, 4))
    *batches, unseen = torch.randn(9, 500, 64)
    errors = {}
    for effort in ["fast", "high"]:
        quantize_model(
            quantized := copy.deepcopy(model), "int3", calibration=batches, effort=effort
        )
        errors[effort] = (quantized(unseen) - model(unseen)).square().mean()
    assert errors["high"] < 0.9 * errors["fast"]


def test_bad_requests_leave_the_model_as_it_was():
    class Counter(torch.nn.Sequential):
        def forward(self, input):
            return super().forward(input).argmax(-1)

    model, batch = Counter(torch.nn.Linear(16, 16)), torch.randn(40, 16)
    for options, message in [
        ({"effort": "high"}, "needs calibration"),
        ({"effort": "max", "calibration": batch}, '"fast" or "high"'),
        ({"effort": "high", "calibration": batch}, 'use effort="fast"'),
        ({"activations": True, "calibration": batch / 0}, "cannot calibrate 0.weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            quantize_model(model, **options)
        assert not isinstance(model[0], nn.Linear)
        assert model[0].weight.requires_grad
