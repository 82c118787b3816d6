"""Coming from AdamW, from Trainer's settings, and from other optimizers' scripts."""

import pytest
import torch
import transformers
from support import load, save_model
from torch.optim import lr_scheduler
from training import (
    SHAPES,
    assert_identical,
    give_gradients,
    normal,
    parameters,
    relative_error,
    snapshot,
    train,
)

from halfbyte.optim import Avalanche4Bit, Muon, from_training_arguments


def next_update(optimizer, tensors):
    before = [tensor.clone() for tensor in tensors]
    give_gradients(tensors, 99)
    optimizer.step()
    return [tensor - old for tensor, old in zip(tensors, before, strict=True)]


@pytest.mark.parametrize("settings", [{}, {"lossless": True}, {"block_size": 10}])
def test_avalanche_continues_from_adamw_as_if_it_had_run_all_along(settings):
    shapes = [*SHAPES, (40, 64)]
    adamw = train(torch.optim.AdamW(parameters(shapes), weight_decay=0), 12)
    ours, exact = parameters(shapes), parameters(shapes)
    imported = Avalanche4Bit(ours, weight_decay=0, **settings)
    imported.import_state(adamw.state_dict())
    all_along = train(Avalanche4Bit(exact, weight_decay=0, lossless=True), 12)
    pairs = zip(next_update(imported, ours), next_update(all_along, exact), strict=True)
    for found, expected in pairs:
        assert relative_error(found, expected) < (2e-3 if "lossless" in settings else 0.15)


@pytest.mark.parametrize(("bits", "error"), [(32, 2e-3), (8, 0.03), (4, 0.3)])
def test_muon_continues_from_adamw_though_it_regroups_its_parameters(bits, error):
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(*(torch.nn.Linear(48, 48) for _ in range(3)))

    def run(optimizer, model):
        for step in range(8):
            give_gradients(list(model.parameters()), step)
            optimizer.step()
        return optimizer

    theirs, ours, exact = build(), build(), build()
    adamw = run(torch.optim.AdamW(theirs.parameters(), betas=(0.95, 0.99)), theirs)
    settings = {"adam_betas": (0.95, 0.99), "adam_lr": 0.01}
    imported = Muon(ours, momentum_bits=bits, **settings)
    imported.import_state(adamw.state_dict())
    found = next_update(imported, list(ours.parameters()))
    expected = next_update(run(Muon(exact, **settings), exact), list(exact.parameters()))
    assert max(map(relative_error, found, expected)) < error


def test_names_beat_the_order_and_a_state_that_does_not_fit_changes_nothing():
    named = list(zip("ab", parameters([(4, 32), (4, 32)]), strict=True))
    adamw = train(torch.optim.AdamW(named), 3)
    in_order, turned = Avalanche4Bit(named), Avalanche4Bit(named[::-1])
    for optimizer in [in_order, turned]:
        optimizer.import_state(adamw.state_dict())
    assert_identical(in_order.state[named[0][1]], turned.state[named[0][1]])
    before = snapshot(in_order)
    for other, message in [
        (torch.optim.AdamW(parameters([(4, 32), (5, 32)])), r"b: it is for shape \(5, 32\)"),
        (torch.optim.AdamW(parameters([(4, 32)])), "has 1 parameters"),
        (torch.optim.SGD(parameters([(4, 32)] * 2), 0.1, 0.9), "Adam or AdamW"),
        (Avalanche4Bit(parameters([(4, 32)] * 2)), "load_state_dict"),
    ]:
        with pytest.raises(ValueError, match=message):
            in_order.import_state(train(other, 1).state_dict())
    assert_identical(snapshot(in_order), before)


@pytest.mark.parametrize("name", ["avalanche", "muon"])
def test_training_arguments_give_trainers_rates_decay_and_order(name, tmp_path):
    model = load(save_model(tmp_path / "model", "gpt2"))
    arguments = transformers.TrainingArguments(
        tmp_path, learning_rate=2e-4, weight_decay=0.1, adam_beta2=0.98, use_cpu=True, report_to=[]
    )
    trainer = transformers.Trainer(model, arguments)
    trainer.create_optimizer()
    optimizer = from_training_arguments(model, arguments, name)

    def settings(groups):
        return {p: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]}

    assert settings(optimizer.param_groups) == settings(trainer.optimizer.param_groups)
    optimizer.import_state(train(trainer.optimizer, 1).state_dict())
    gain = model.transformer.h[1].ln_1.weight
    theirs = trainer.optimizer.state[gain]["exp_avg_sq"]
    torch.testing.assert_close(optimizer.state[gain]["variance"], theirs)
    if name == "muon":
        assert optimizer.routing() == Muon(model).routing()
        assert set(optimizer.param_groups[0]["param_kinds"].values()) == {"transposed"}
        assert optimizer.param_groups[0]["adjust_lr"] == "match_rms_adamw"


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_torchs_muon_takes_the_same_step():
    theirs, ours = parameters([(48, 80), (80, 48)]), parameters([(48, 80), (80, 48)])
    reference = torch.optim.Muon(theirs, lr=0.02, weight_decay=0.1)
    optimizer = Muon([reference.param_groups[0] | {"params": ours, "use_muon": True}])
    found, expected = next_update(optimizer, ours), next_update(reference, theirs)
    # torch iterates in bf16.
    assert max(map(relative_error, found, expected)) < 0.05


@pytest.mark.parametrize(
    ("kind", "key", "value", "replacement"),
    [
        (Avalanche4Bit, "momentum", 0.9, "betas"),
        (Avalanche4Bit, "decoupled_weight_decay", False, "always decoupled"),
        (Avalanche4Bit, "use_muon", True, "optim.Muon"),
        (Muon, "adjust_lr_fn", "match_rms_adamw", "adjust_lr"),
        (Muon, "ns_coefficients", (1.5, -0.5, 0.0), "coefficients"),
        (Muon, "betas", (0.9, 0.95), "momentum"),
        (Muon, "wd", 0.1, "weight_decay"),
    ],
)
def test_other_optimizers_settings_get_their_replacement(kind, key, value, replacement):
    group = {"params": parameters([(4, 4)])} | ({"use_muon": True} if kind is Muon else {})
    with pytest.raises(ValueError, match=f"{key};.*{replacement}"):
        kind([group | {key: value}])
    with pytest.raises(TypeError, match=f"{key}';.*{replacement}"):
        kind([group], **{key: value})


def test_the_originals_betas_are_honoured_in_a_group():
    spelled = [{"beta1": 0.5, "beta2": 0.9}, {"betas": (0.5, 0.9)}]
    runs = (train(Avalanche4Bit([{"params": parameters(), **keys}]), 3) for keys in spelled)
    assert_identical(*map(snapshot, runs))
    with pytest.raises(TypeError, match=r"betas=\(beta1, beta2\)"):
        Avalanche4Bit(parameters(), beta1=0.5)


def test_the_handoff_moves_the_given_schedulers_alone():
    def build():
        optimizer = Muon([{"params": parameters([(4, 4)]), "use_muon": True, "base_lr": 0.02}])
        phases = [lr_scheduler.LambdaLR(optimizer, lambda _, f=f: f) for f in [1.0, 0.5]]
        return optimizer, lr_scheduler.SequentialLR(optimizer, phases, [2])

    optimizer, schedule = build()
    with pytest.raises(ValueError, match="not a torch scheduler of this optimizer"):
        optimizer.handoff_to_adam(1e-4, schedulers=[build()[1]])
    assert optimizer.handoff_to_adam(1e-4, schedulers=[schedule]) == 1
    rates = []
    for _ in range(2):
        train(optimizer, 1)
        schedule.step()
        rates += schedule.get_last_lr()
    assert [*rates, optimizer.param_groups[0]["base_lr"]] == pytest.approx([1e-4, 5e-5, 1e-4])


def test_a_hook_may_unwrap_a_saved_state():
    first, second = train(Avalanche4Bit(parameters()), 1), Avalanche4Bit(parameters())
    second.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    second.load_state_dict({"wrapped": first.state_dict()})
    assert_identical(second.state_dict()["state"], first.state_dict()["state"])


@pytest.mark.parametrize(("bits", "least"), [(8, 0.99), (4, 0.9)])
@pytest.mark.parametrize("backend", ["native", "torch"])
def test_low_bit_muon_survives_outlier_columns_and_loud_directions(
    bits, least, backend, monkeypatch
):
    def run(bits):
        weight = torch.nn.Parameter(torch.zeros(192, 288))
        optimizer = Muon([{"params": [weight], "use_muon": True}], momentum_bits=bits)
        columns = (1.5 * normal(288, 0)).exp()
        loud = normal((192, 4), 1) @ normal((4, 288), 2)
        for step in range(24):
            weight.grad = (normal((192, 288), 10 + step) + 10 * normal((), step) * loud) * columns
            optimizer.step()
        return weight.detach().flatten()

    monkeypatch.setenv("HALFBYTE_BACKEND", backend)
    assert torch.cosine_similarity(run(bits), run(32), 0) > least
