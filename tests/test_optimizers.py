"""What every optimizer promises: exact resume, safety, and working with the rest of torch."""

import copy
import functools
import io
import pickle

import numpy
import pytest
import torch
import transformers
from support import load, needs_unix, random_tokens
from torch.optim import lr_scheduler
from training import (
    DATA,
    SHAPES,
    assert_identical,
    give_gradients,
    normal,
    parameters,
    snapshot,
    tensors_of,
    train,
)

from halfbyte.optim import Avalanche4Bit, Muon

OPTIMIZERS = {
    "avalanche": Avalanche4Bit,
    "avalanche-lossless": functools.partial(Avalanche4Bit, lossless=True, block_size=64),
    "avalanche-original": functools.partial(Avalanche4Bit, rule="original"),
    "muon": Muon,
    "muon-8": functools.partial(Muon, momentum_bits=8),
    "muon-4-avalanche": functools.partial(Muon, momentum_bits=4, aux="avalanche"),
}
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(params=OPTIMIZERS)
def build(request):
    return OPTIMIZERS[request.param]


@pytest.fixture(autouse=True)
def _gradients(_no_gradients):
    with torch.enable_grad():
        yield


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_resuming_is_exact_on_any_threads_and_kernels(build, dtype, monkeypatch):
    monkeypatch.setenv("HALFBYTE_THREADS", "1")
    unbroken = train(build(parameters(dtype=dtype), seed=5), 10)
    monkeypatch.setenv("HALFBYTE_THREADS", "4")
    tensors = parameters(dtype=dtype)
    first = train(build(tensors, seed=5), 5)
    saved = through_a_file(first.state_dict())
    monkeypatch.setenv("HALFBYTE_KERNELS", "scalar")
    second = build(copy.deepcopy(tensors), lr=0.5)
    second.load_state_dict(saved)
    assert_identical(snapshot(train(second, range(5, 10))), snapshot(unbroken))
    assert_identical(saved["state"], first.state_dict()["state"])


@pytest.mark.parametrize(
    ("version", "name"),
    [*((1, name) for name in OPTIMIZERS), (2, "muon-8"), (2, "muon-4-avalanche")],
)
def test_stored_states_keep_their_meaning(version, name):
    """The fixtures are never regenerated."""
    stored = torch.load(DATA / f"optimizer-v{version}" / f"{name}.pt", weights_only=True)
    tensors = [torch.nn.Parameter(tensor) for tensor in stored["before"]]
    optimizer = OPTIMIZERS[name](tensors)
    optimizer.load_state_dict(stored["state"])
    for tensor, gradient in zip(tensors, stored["gradients"], strict=True):
        tensor.grad = gradient
    optimizer.step()
    torch.testing.assert_close(tensors, stored["after"], rtol=0, atol=1e-6)


def test_copies_are_independent_and_continue_alike(build):
    original = train(build(parameters()), 3)
    copies = [copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    expected = snapshot(train(original, 3))
    for other in copies:
        assert_identical(snapshot(train(other, 3)), expected)


def test_torchs_generator_is_neither_used_nor_needed(build):
    torch.manual_seed(1)
    before = torch.get_rng_state()
    first = snapshot(train(build(parameters(dtype=torch.bfloat16)), 3))
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(2)
    assert_identical(snapshot(train(build(parameters(dtype=torch.bfloat16)), 3)), first)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(
    ("kind", "group"),
    [
        (Avalanche4Bit, {"lr": 1e-4}),
        (Muon, {"lr": 1e-4, "use_muon": False}),
        # The step is this over 64, times the 0.696 that five iterations make of 1.
        (Muon, {"lr": 64e-4 / 0.696}),
    ],
)
def test_small_steps_on_16_bit_weights_add_up(kind, group, dtype):
    weights = torch.nn.Parameter(torch.ones(64, 64, dtype=dtype))
    optimizer = kind([{"params": [weights], **group}], weight_decay=0)
    weights.grad = torch.ones_like(weights)
    for _ in range(1000):
        optimizer.step()
    assert weights.float().mean().item() == pytest.approx(0.9, abs=0.002)


def test_memory_layouts_change_nothing(build):
    shapes = [(130, 300), (6, 5, 3, 3), (4, 9), (8, 8)]
    plain = parameters(shapes)
    views = [
        plain[0].T.contiguous().T,
        plain[1].contiguous(memory_format=torch.channels_last),
        plain[2].repeat_interleave(2, 1)[:, ::2],
        plain[3].clone(),
    ]
    odd = [torch.nn.Parameter(view.detach()) for view in views]
    assert [p.is_contiguous() for p in odd] == [False, False, False, True]
    optimizer = build(odd)
    for step in range(3):
        give_gradients(tensors_of(optimizer), step)
        odd[3].grad = odd[3].grad.T.contiguous().T
        optimizer.step()
    assert_identical(snapshot(optimizer), snapshot(train(build(plain), 3)))


def test_parameters_that_share_memory_take_turns(build):
    joint = normal((8, 12), 0)
    shared = [torch.nn.Parameter(half) for half in joint.split(6, 1)]
    separate = [torch.nn.Parameter(half.detach().clone()) for half in shared]
    train(build(shared), 2)
    train(build(separate), 2)
    assert torch.equal(joint, torch.cat(separate, 1))


def test_the_arguments_of_step(build):
    def at_rate(lr):
        optimizer = build(parameters())
        for group in optimizer.param_groups:
            group["lr"] = lr
        return optimizer

    expected = snapshot(train(at_rate(0.25), 3))
    assert_identical(snapshot(train(at_rate(torch.tensor(0.25)), 3)), expected)
    optimizer = train(at_rate(0.125), 3, size=1024.0, lr=0.25, scale=1024.0)
    torch.testing.assert_close(snapshot(optimizer), expected)
    assert optimizer.param_groups[0]["lr"] == 0.125
    for arguments in [{"scale": 0}, {"scale": float("inf")}, {"lr": -1}]:
        with pytest.raises(ValueError, match=next(iter(arguments))):
            optimizer.step(**arguments)


def test_a_closure_clipping_and_accumulation(build):
    torch.manual_seed(0)
    model, inputs = torch.nn.Linear(16, 4, bias=False), normal((64, 16), 0)
    optimizer = build(model, lr=0.01)

    def closure():
        optimizer.zero_grad(set_to_none=False)
        losses = [(model(half) - half[:, :4] / 4).square().mean() for half in inputs.chunk(2)]
        for loss in losses:
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        return sum(losses).item()

    with torch.no_grad():
        losses = [optimizer.step(closure) for _ in range(150)]
    assert losses[-1] < 0.1 * losses[0]


@pytest.mark.parametrize("rate", [float, torch.tensor])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 8),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 4),
    ],
)
def test_schedulers_act_as_settings_made_by_hand(build, schedule, rate):
    scheduled, manual = build(parameters(), lr=rate(0.01)), build(parameters())
    scheduler = schedule(scheduled)
    for step in range(6):
        for ours, theirs in zip(manual.param_groups, scheduled.param_groups, strict=True):
            ours.update(
                {key: theirs[key] for key in ours if key != "params"}, lr=float(theirs["lr"])
            )
        train(scheduled, [step])
        train(manual, [step])
        scheduler.step()
    assert_identical(snapshot(scheduled), snapshot(manual))
    assert not torch.equal(
        tensors_of(manual)[3], tensors_of(train(build(parameters(), lr=0.01), 6))[3]
    )


def test_frozen_and_late_parameters_count_their_own_steps(build):
    model = torch.nn.Linear(8, 8)
    optimizer, frozen = build(model), model.bias.detach().clone()
    for step in range(3):
        give_gradients([model.weight], step)
        optimizer.step()
    assert torch.equal(model.bias, frozen)
    assert model.bias not in optimizer.state
    [late] = parameters([(4, 4)])
    optimizer.add_param_group({"params": late, "lr": 0.1, "note": "mine"})
    train(optimizer, 1)
    assert [optimizer.state[p]["step"] for p in [model.weight, model.bias, late]] == [4, 1, 1]
    assert optimizer.param_groups[-1]["note"] == "mine"


def test_reset_states_starts_afresh(build):
    tensors = parameters()
    optimizer = train(build(tensors), 3)
    optimizer.reset_states()
    assert optimizer.state_nbytes() == 0
    fresh = build(copy.deepcopy(tensors))
    assert_identical(snapshot(train(optimizer, 2)), snapshot(train(fresh, 2)))


def test_grad_scaler(build):
    def run(scaler, factors):
        [weights] = parameters([(5, 6)])
        optimizer = build([weights])
        for factor in factors:
            optimizer.zero_grad()
            scaler.scale(weights.square().sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return snapshot(optimizer)

    plain = run(torch.amp.GradScaler("cpu", enabled=False), [1, 1])
    assert_identical(run(torch.amp.GradScaler("cpu"), [1, float("inf"), 1]), plain)


def test_autograd_notices_the_update(build):
    [weights] = parameters([(5, 6)])
    loss = weights.square().sum()
    train(build([weights]), 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@needs_unix
def test_forked_workers_can_step_too(build):
    optimizer = train(build(parameters([(300, 260)])), 1)
    loader = torch.utils.data.DataLoader(
        [0],
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
        collate_fn=lambda _: snapshot(train(optimizer, 1))[0].numpy(),
    )
    [in_worker] = loader
    assert (in_worker == snapshot(train(optimizer, 1))[0].numpy()).all()


def test_trainer_resumes_exactly(build, llama, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in random_tokens(16 * 12).view(16, 12)]

    def run(folder, resume=None):
        model = load(llama)
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=6,
            save_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, optimizers=(build(model), None)
        )
        trainer.train(resume_from_checkpoint=resume)
        return model.state_dict()

    unbroken = run("unbroken")
    assert_identical(run("resumed", str(tmp_path / "unbroken" / "checkpoint-3")), unbroken)
    assert not torch.equal(unbroken["lm_head.weight"], load(llama).lm_head.weight)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("sizes", [[0, 1], [1e-20] * 3, [1e15] * 3, [1e15, 0, 1e-20], [1e-40, 1]])
def test_extreme_gradients_stay_finite_and_unchanged(build, dtype, sizes):
    tensors = parameters([*SHAPES, (0,), (0, 4), (3, 0), (0, 2, 2)], dtype)
    optimizer = build(tensors)
    for step, size in enumerate(sizes):
        give_gradients(tensors, step, size)
        # Most rows of an embedding get no gradient.
        tensors[6].grad[step + 1 :] = 0
        gradients = [tensor.grad.clone() for tensor in tensors]
        optimizer.step()
        assert_identical([tensor.grad for tensor in tensors], gradients)
    assert all(tensor.isfinite().all() for tensor in snapshot(optimizer).values())
    assert all(
        (p - start).abs().le(0.5).all()
        for p, start in zip(tensors, parameters(dtype=dtype), strict=False)
    )


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_bad_gradient_skips_only_its_parameter(build, bad, steps_before):
    model = torch.nn.Sequential(torch.nn.Linear(40, 9), torch.nn.Linear(9, 5))
    optimizer = train(build(model), steps_before)
    twin = copy.deepcopy(optimizer)
    give_gradients(tensors_of(optimizer), 9)
    give_gradients(tensors_of(twin), 9)
    for ours, theirs in zip(tensors_of(optimizer), tensors_of(twin), strict=True):
        if ours is model[0].weight or ours is model[1].bias:
            ours.grad.view(-1)[-1], theirs.grad = bad, None
    with pytest.warns(RuntimeWarning, match=r": 0\.weight, 1\.bias$"):
        optimizer.step()
    twin.step()
    assert_identical(snapshot(optimizer), snapshot(twin))


@pytest.mark.parametrize(
    ("words", "gradient"),
    [
        ("sparse", torch.eye(3).to_sparse()),
        ("complex", torch.eye(3, dtype=torch.complex64)),
        ("float64", torch.eye(3, dtype=torch.float64)),
    ],
)
def test_unsupported_gradients_raise_before_anything_changes(build, words, gradient):
    good, odd = parameters([(3, 3)])[0], torch.nn.Parameter(torch.zeros(3, 3, dtype=gradient.dtype))
    optimizer = build([("good", good), ("odd", odd)])
    good.grad, odd.grad = torch.ones(3, 3), gradient
    before = snapshot(optimizer)
    with pytest.raises(RuntimeError, match=f"odd.*{words}"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_a_gradient_that_is_its_own_parameter_is_refused(build):
    optimizer = train(build(parameters()), 1)
    last = tensors_of(optimizer)[-1]
    last.grad, before = last.detach(), snapshot(optimizer)
    with pytest.raises(ValueError, match="shares memory"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_a_state_that_does_not_fit_is_refused(build):
    def saved(shapes=SHAPES, change=lambda state: None):
        state = copy.deepcopy(train(build(parameters(shapes), lr=0.5), 1).state_dict())
        change(state)
        return state

    def spoil(spoiled):
        def change(state):
            buffers = state["state"][3]
            key = next(key for key in buffers if buffers[key].is_floating_point())
            buffers[key] = spoiled(buffers[key])

        return change

    optimizer = train(build(parameters()), 2)
    before, rate = snapshot(optimizer), optimizer.param_groups[0]["lr"]
    for words, state in [
        ("does not fit", saved([*SHAPES[:-1], (260, 300)])),
        ("parameters", saved(SHAPES[:-1])),
        ("NaN", saved(change=spoil(lambda buffer: buffer * torch.nan))),
        ("float32", saved(change=spoil(torch.Tensor.bfloat16))),
        ("does not fit", saved(change=lambda state: state["state"][3].pop("step"))),
        ("does not fit", saved(change=lambda state: state["state"][3].popitem())),
        ("upgrade", saved(change=lambda state: state["param_groups"][0].update(format_version=99))),
        ("not saved by", train(torch.optim.AdamW(parameters()), 1).state_dict()),
        ("not saved by", {"weight": torch.ones(1)}),
    ]:
        with pytest.raises(ValueError, match=words):
            optimizer.load_state_dict(state)
        assert_identical(snapshot(optimizer), before)
        assert optimizer.param_groups[0]["lr"] == rate


def test_named_parameters_in_another_order_are_refused(build):
    named = list(zip("ab", parameters([(4, 4), (4, 4)]), strict=True))
    with pytest.raises(ValueError, match="another order"):
        build(named[::-1]).load_state_dict(train(build(named), 1).state_dict())


def test_numpy_settings_are_saved_as_plain_numbers(build):
    saved = through_a_file(train(build(parameters(), lr=numpy.float64(0.5)), 1).state_dict())
    assert saved["param_groups"][0]["lr"] == 0.5


def test_bad_parameter_lists(build):
    [weights] = parameters([(2, 2)])
    for given in [[], torch.nn.ReLU(), [weights, weights], [{"params": weights, "maximize": True}]]:
        with pytest.raises(ValueError, match="parameter|maximize"):
            build(given)
