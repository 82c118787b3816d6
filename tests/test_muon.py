"""Muon's arithmetic, against its original's outputs, torch and an f64 reference."""

import copy

import pytest
import torch
from torch.optim import lr_scheduler
from training import (
    assert_identical,
    give_gradients,
    normal,
    parameters,
    relative_error,
    snapshot,
    tensors_of,
    train,
    vectors,
)

from halfbyte.optim import Muon, newton_schulz

CASES = vectors("muon")


def cases(*prefixes):
    return pytest.mark.parametrize("case", [case for case in CASES if case.startswith(prefixes)])


def reference(matrix, steps=5):
    x = matrix.double()
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(steps):
        a = x @ x.mT
        x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
    return x


def reference_update(direction):
    return reference(direction) * max(1, direction.shape[-2] / direction.shape[-1]) ** 0.5


def first_update(gradient, group=None, momentum_in=None, **settings):
    weights = torch.nn.Parameter(torch.zeros_like(gradient))
    optimizer = Muon([{"params": [weights], "use_muon": True, **(group or {})}], 1.0, **settings)
    if momentum_in is not None:
        optimizer.state[weights] = {
            "step": torch.tensor(1),
            "momentum": momentum_in.flatten().clone(),
        }
    weights.grad = gradient
    optimizer.step()
    return -weights.detach(), optimizer.state[weights]


@cases("ns")
def test_the_iteration_matches_the_original(case):
    settings, tensors = CASES[case]
    result = newton_schulz(tensors["input"], settings["ns_steps"])
    assert relative_error(result, tensors["output"]) < 0.1
    assert relative_error(result, reference(tensors["input"], settings["ns_steps"])) < 1e-4


@cases("update", "qkv")
def test_updates_match_the_original(case):
    settings, tensors = CASES[case]
    update, state = first_update(
        tensors["grad"],
        momentum_in=tensors["momentum_in"],
        nesterov=settings["nesterov"],
        split_qkv=case.startswith("qkv"),
        match_joint_norm=settings.get("match_joint_frobenius", True),
    )
    assert relative_error(update.flatten(), tensors["update"].flatten()) < 0.1
    assert relative_error(state["momentum"], tensors["momentum_out"].flatten()) < 1e-6


@cases("hybrid")
def test_a_run_with_a_handoff_matches_the_original(case):
    settings, tensors = CASES[case]
    names = [name for group in settings["groups"] for name in group["params"]]
    named = {name: torch.nn.Parameter(tensors[f"{name}.init"].clone()) for name in names}
    optimizer = Muon(
        named.items(),
        weight_decay=0.05,
        adam_lr=3e-3,
        adam_weight_decay=0.1,
        split_qkv=settings["build"]["muon_split_qkv"],
        overrides={"logit_prior": {"lr": 0.01, "weight_decay": 0.0}},
    )
    hidden = settings["groups"][2]["params"]
    assert [name for name, rule in optimizer.routing().items() if rule == "muon"] == hidden
    for step in range(settings["steps"]):
        if step == settings["handoff_after"]:
            assert optimizer.handoff_to_adam(**settings["handoff"]) == settings["switched"]
        before = {name: p.detach().clone() for name, p in named.items()}
        for name, p in named.items():
            p.grad = tensors[f"{name}.grads"][step]
        optimizer.step()
        for name, p in named.items():
            expected = tensors[f"{name}.params"][step]
            if name in hidden and step < settings["handoff_after"]:
                assert relative_error(p - before[name], expected - before[name]) < 0.1
                p.copy_(expected)
            assert (p - expected).abs().max() < 1e-6


@pytest.mark.parametrize(
    "shape", [(200, 200), (576, 192), (130, 700), (2, 3, 40, 33), (1, 9), (0, 4)]
)
@pytest.mark.parametrize("steps", [1, 3, 5, 9])
def test_the_iteration_matches_f64(shape, steps):
    matrix = normal(shape, 0)
    result, expected = newton_schulz(matrix, steps), reference(matrix, steps)
    assert (result - expected).norm() <= 1e-4 * expected.norm()
    assert torch.equal(matrix, normal(shape, 0))


@pytest.mark.parametrize("coefficients", ["jordan", "polar_express"])
@pytest.mark.parametrize("columns", [96, 400])
@pytest.mark.parametrize("size", [1e-30, 1e-12, 1.0, 1e30])
def test_degenerate_matrices_stay_bounded(coefficients, columns, size):
    u, _, v = torch.linalg.svd(normal((96, columns), 0), full_matrices=False)
    spectra = [torch.eye(96)[0], torch.logspace(0, -9, 96), torch.zeros(96)]
    matrices = torch.stack([size * u * spectrum @ v for spectrum in spectra])
    result = newton_schulz(matrices, coefficients=coefficients)
    assert torch.linalg.matrix_norm(result, 2).max() < 1.3
    assert not result[2].any()
    if coefficients == "jordan":
        assert relative_error(result, reference(matrices)) < 2e-3


def test_polar_express_converges():
    matrix = normal((50, 120), 0)
    u, _, v = torch.linalg.svd(matrix, full_matrices=False)
    assert relative_error(newton_schulz(matrix, 9, coefficients="polar_express"), u @ v) < 1e-4
    update, _ = first_update(matrix, ns_steps=9, coefficients="polar_express")
    assert relative_error(update, u @ v) < 1e-4


def test_the_iteration_keeps_the_type_and_refuses_bad_input():
    matrix = normal((9, 20), 0).bfloat16().T
    assert torch.equal(newton_schulz(matrix), newton_schulz(matrix.float()).bfloat16())
    for bad, words in [(torch.ones(3), "2-D"), (matrix / 0, "NaN"), (matrix.long(), "real")]:
        with pytest.raises(ValueError, match=words):
            newton_schulz(bad)
    with pytest.raises(ValueError, match="steps"):
        newton_schulz(matrix, 0)


def test_a_run_matches_f64_and_torchs_adamw():
    matrix, vector = parameters([(70, 30), (4000,)])
    expected, momentum, twin = matrix.double(), 0, copy.deepcopy(vector)
    ours = Muon([matrix, vector], weight_decay=0.1, adam_lr=0.01)
    theirs = torch.optim.AdamW([twin], 0.01, betas=(0.9, 0.95), eps=1e-10, weight_decay=0.1)
    for step in range(8):
        train(ours, [step])
        twin.grad, momentum = vector.grad, 0.95 * momentum + 0.05 * matrix.grad.double()
        theirs.step()
        expected = expected * 0.998 - 0.02 * reference_update(0.05 * matrix.grad + 0.95 * momentum)
    assert (matrix - expected).abs().max() < 2e-6
    assert (vector - twin).abs().max() < 2e-6


def test_shapes_decide_the_size_of_the_step():
    gradient = normal((60, 20), 0)
    for update, factor in [
        (first_update(gradient)[0], 3**0.5),
        (first_update(gradient.T)[0].T, 1),
        (first_update(gradient.T, {"kind": "transposed"})[0].T, 3**0.5),
        (first_update(gradient.view(60, 4, 5), {"kind": "conv"})[0].flatten(1), 3**0.5),
        (first_update(gradient.view(60, 2, 5, 2, 1))[0].flatten(1), 3**0.5),
        (first_update(gradient.T, adjust_lr="match_rms_adamw")[0].T, 0.2 * 60**0.5),
    ]:
        assert relative_error(update, factor * reference(gradient)) < 1e-4


@pytest.mark.parametrize("kind", [None, "transposed"])
@pytest.mark.parametrize("match", [False, True])
def test_unequal_parts(kind, match):
    gradient, sizes = normal((70, 25), 0), (50, 10, 10)
    expected = torch.cat([reference_update(part) for part in gradient.split(sizes)])
    if match:
        expected *= reference_update(gradient).norm() / expected.norm()
    turn = torch.t if kind else torch.clone
    update, _ = first_update(
        turn(gradient), {"kind": kind}, split_qkv={"*": sizes}, match_joint_norm=match
    )
    assert relative_error(turn(update), expected) < 1e-4


@pytest.mark.parametrize("bits", [32, 8, 4])
def test_a_stack_of_experts_equals_separate_runs(bits):
    [stack] = parameters([(3, 9, 21)])
    experts = [torch.nn.Parameter(expert.clone()) for expert in stack]
    together, apart = (Muon(tensors, momentum_bits=bits) for tensors in [[stack], experts])
    for step in range(4):
        train(together, [step])
        for expert, gradient in zip(experts, stack.grad, strict=True):
            expert.grad = gradient
        apart.step()
    assert torch.equal(stack, torch.stack(experts))


@pytest.mark.parametrize(
    ("bits", "size", "errors"), [(8, 1.146, (1e-3, 0.02)), (4, 0.831, (0.02, 0.25))]
)
def test_low_bit_momentum_is_small_and_close(bits, size, errors):
    [start], exact = parameters([(192, 200)]), train(Muon(parameters([(192, 200)])), 10)
    rounded = train(Muon(parameters([(192, 200)]), momentum_bits=bits), 10)
    assert rounded.state_nbytes() / start.numel() == pytest.approx(size, abs=1e-3)
    moves = [tensors_of(optimizer)[0] - start for optimizer in [rounded, exact]]
    assert errors[0] < relative_error(*moves) < errors[1]


@pytest.mark.parametrize("aux", ["adamw", "avalanche"])
def test_a_handoff_happens_once_and_survives_saving(aux):
    optimizer = train(Muon(parameters(), aux=aux), 3)
    [vector] = [p for p in tensors_of(optimizer) if p.shape == (77,)]
    moments = copy.deepcopy(optimizer.state[vector])
    with pytest.raises(ValueError, match="betas"):
        optimizer.handoff_to_adam(1e-3, betas=(2, 0.9))
    assert [optimizer.handoff_to_adam(lr) for lr in [1e-3, 0.5]] == [4, 0]
    assert_identical(optimizer.state[vector], moments)
    assert set(optimizer.routing().values()) == {aux}
    assert optimizer.param_groups[0]["lr"] == 1e-3

    fresh = Muon(parameters())
    train(optimizer, 2)
    fresh.load_state_dict(optimizer.state_dict())
    for ours, theirs in zip(tensors_of(fresh), tensors_of(optimizer), strict=True):
        ours.copy_(theirs)
    assert_identical(snapshot(train(fresh, 2)), snapshot(train(optimizer, 2)))
    count = sum(p.numel() for p in tensors_of(fresh))
    assert (fresh.state_nbytes() < count) == (aux == "avalanche")


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 - step / 10),
        lambda o: lr_scheduler.CosineAnnealingLR(o, 10),
        lambda o: lr_scheduler.OneCycleLR(o, [0.02, 1e-3], total_steps=10),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.03, 4),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [5]
        ),
    ],
)
def test_a_scheduler_carries_on_from_the_handoff(schedule):
    def start():
        optimizer = Muon(parameters([(4, 4), (4,)]))
        give_gradients(tensors_of(optimizer), 0)
        return optimizer, schedule(optimizer)

    def rates(optimizer, scheduler, steps):
        seen = []
        for _ in range(steps):
            optimizer.step()
            scheduler.step()
            seen.append([group["lr"] for group in optimizer.param_groups])
        return torch.tensor(seen)

    plain, (optimizer, scheduler) = rates(*start(), 8), start()
    rates(optimizer, scheduler, 3)
    optimizer.handoff_to_adam(1e-4)
    resumed, resumed_scheduler = start()
    rates(resumed, resumed_scheduler, 3)
    resumed.load_state_dict(optimizer.state_dict())
    expected = plain[3:] * torch.tensor([1e-4 / plain[2, 0], 1])
    for pair in [(optimizer, scheduler), (resumed, resumed_scheduler)]:
        torch.testing.assert_close(rates(*pair, 5), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.CosineAnnealingLR(o, 10, eta_min=2e-3),
        lambda o: torch.optim.swa_utils.SWALR(o, 0.01, anneal_epochs=4),
    ],
)
def test_a_schedules_floor_does_not_undo_the_handoff(schedule):
    optimizer = Muon(parameters([(4, 4)]))
    scheduler = schedule(optimizer)
    for step in range(9):
        if step == 2:
            optimizer.handoff_to_adam(3e-4)
        train(optimizer, 1)
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] < 3e-4


@pytest.mark.parametrize(
    "setting",
    [
        {"lr": -1},
        {"momentum": 1},
        {"nesterov": None},
        {"ns_steps": 0},
        {"ns_steps": 2.5},
        {"weight_decay": -1},
        {"adam_lr": -1},
        {"adam_betas": (0.9, 1)},
        {"adam_eps": 0},
        {"adam_weight_decay": -1},
        {"momentum_bits": 16},
        {"aux": "sgd"},
        {"adjust_lr": "x"},
        {"coefficients": "x"},
        {"split_qkv": "yes"},
        {"split_qkv": {"*": 3}},
        {"overrides": ["*"]},
        {"overrides": {"absent": {}}},
        {"overrides": {"*": {}, "parameter*": {}}},
        {"split_qkv": {"absent": (1, 2)}},
    ],
    ids=str,
)
def test_invalid_settings(setting):
    [name] = setting
    with pytest.raises(ValueError, match=name.removeprefix("adam_")):
        Muon(parameters(), **setting)
