"""Optimizers that step inside the backward pass."""

import copy
import functools
import signal
import threading

import pytest
import torch
import transformers
from support import load, random_tokens
from training import assert_identical, parameters, snapshot, train

from halfbyte import _native
from halfbyte.optim import Avalanche4Bit, Muon, from_training_arguments
from halfbyte.optim._tensor import iteration

BUILDS = [Avalanche4Bit, functools.partial(Muon, momentum_bits=4, aux="avalanche")]
BATCHES = random_tokens(4 * 2 * 12).view(4, 2, 12)


@pytest.fixture(autouse=True)
def _gradients(_no_gradients):
    with torch.enable_grad():
        yield


def small():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))


def backward(model):
    model(torch.ones(3, 8)).square().sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("build", BUILDS)
def test_it_gives_the_bits_of_step_with_ties_checkpoints_and_a_schedule(
    build, dtype, reentrant, llama
):
    def run(in_backward):
        model = load(llama, dtype=dtype).train()
        model.lm_head.weight = model.model.embed_tokens.weight
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        optimizer = build(model, in_backward=in_backward)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for batch in BATCHES:
            model(batch, labels=batch).loss.backward()
            assert all(p.grad is None for p in model.parameters()) == in_backward
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return snapshot(optimizer)

    assert_identical(run(True), run(False))


@pytest.mark.parametrize("name", ["avalanche", "muon"])
def test_trainer_gives_the_same_bits_and_resumes_exactly(name, llama, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in BATCHES.flatten(0, 1)]

    def run(folder, in_backward, resume=None, max_grad_norm=0.0):
        model = load(llama)
        arguments = transformers.TrainingArguments(
            tmp_path / folder,
            max_steps=4,
            save_steps=2,
            per_device_train_batch_size=2,
            max_grad_norm=max_grad_norm,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        optimizer = from_training_arguments(model, arguments, name, in_backward=in_backward)
        optimizers = optimizer, None
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizers=optimizers)
        trainer.train(resume_from_checkpoint=resume)
        return model.state_dict()

    unbroken = run("unbroken", True)
    assert_identical(run("plain", False), unbroken)
    with pytest.warns(UserWarning, match="max_grad_norm has no effect"):
        resumed = run("resumed", True, str(tmp_path / "unbroken" / "checkpoint-2"), 1.0)
    assert_identical(resumed, unbroken)


def test_accumulation_and_late_settings_are_refused(tmp_path):
    model = small()
    optimizer = Avalanche4Bit(model, in_backward=True)
    backward(model)
    backward(model)
    with pytest.raises(RuntimeError, match="no gradient accumulation"):
        optimizer.step()
    for late in [{"lr": 0.1}, {"scale": 8.0}]:
        with pytest.raises(ValueError, match="before the backward pass"):
            optimizer.step(**late)
    arguments = transformers.TrainingArguments(
        tmp_path, gradient_accumulation_steps=2, use_cpu=True
    )
    with pytest.raises(ValueError, match="gradient_accumulation_steps=1"):
        from_training_arguments(model, arguments, in_backward=True)


def test_only_the_newest_living_optimizer_steps():
    model = small()
    first, second = (Avalanche4Bit(model, in_backward=True) for _ in range(2))
    backward(model)
    assert (first.state_nbytes(), len(second.state)) == (0, 6)
    del second
    backward(model)
    assert first.state_nbytes() == 0
    assert all(p.grad is not None for p in model.parameters())


def test_a_layer_that_is_unfrozen_later_steps_too():
    model = small().requires_grad_(False)
    optimizer = Muon(model, in_backward=True)
    model[1].requires_grad_()
    backward(model)
    assert set(optimizer.state) == set(model[1].parameters())
    assert not model[0].weight.requires_grad


def test_an_error_in_the_backward_pass_leaves_each_parameter_with_its_state():
    def fail(_):
        raise KeyboardInterrupt

    model, start = small(), small()
    optimizer = Avalanche4Bit(model, in_backward=True)
    middle = model[0](torch.ones(3, 8))
    middle.register_hook(fail)
    with pytest.raises(KeyboardInterrupt):
        model[1:](middle).square().sum().backward()
    for now, before in zip(model.parameters(), start.parameters(), strict=True):
        assert (now in optimizer.state) == (not now.equal(before))
    assert 0 < len(optimizer.state) < 6
    optimizer.zero_grad()
    backward(model)
    optimizer.step()


def test_ctrl_c_waits_for_the_end_of_a_step(monkeypatch):
    def interrupted(*arguments):
        moved = step(*arguments)
        signal.raise_signal(signal.SIGINT)
        return moved

    expected, optimizer = train(Avalanche4Bit(parameters()), 1), Avalanche4Bit(parameters())
    step, handler = _native.step, signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(_native, "step", interrupted)
    try:
        with pytest.raises(KeyboardInterrupt):
            train(optimizer, 1)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_identical(snapshot(optimizer), snapshot(expected))


@pytest.mark.parametrize("bits", [32, 4])
def test_a_device_that_runs_out_of_memory_leaves_each_parameter_with_its_state(bits, monkeypatch):
    def second_fails(directions, settings):
        if directions.shape[1] == 41:
            raise torch.OutOfMemoryError
        return updates(directions, settings)

    monkeypatch.setenv("HALFBYTE_BACKEND", "torch")
    tensors, updates = parameters([(40, 32), (41, 32)]), iteration.updates
    optimizer = train(Muon([{"params": tensors, "use_muon": True}], momentum_bits=bits), 1)
    before, after = snapshot(optimizer), snapshot(train(copy.deepcopy(optimizer), [1]))
    monkeypatch.setattr(iteration, "updates", second_fails)
    with pytest.raises(torch.OutOfMemoryError):
        train(optimizer, [1])
    for key, value in snapshot(optimizer).items():
        has_moved = key == 0 or isinstance(key, tuple) and key[0] == 0
        assert_identical(value, (after if has_moved else before)[key])


def test_two_threads_take_turns():
    optimizers = [train(Avalanche4Bit(parameters([(600, 512)])), 1) for _ in range(2)]

    def run(optimizer, steps):
        for _ in range(steps):
            optimizer.step()

    threads = [threading.Thread(target=run, args=(optimizers[0], 20)) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    run(optimizers[1], 40)
    assert_identical(*map(snapshot, optimizers))
