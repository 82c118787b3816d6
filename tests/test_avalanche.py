"""Avalanche4Bit's arithmetic, against its original's outputs and an f64 reference."""

import pytest
import torch
import transformers
from support import SMOL
from training import give_gradients, normal, parameters, relative_error, train, vectors

from halfbyte.optim import Avalanche4Bit

CASES = vectors("avalanche")
ORIGINAL = {"rule": "original", "stochastic_rounding": False}


class Reference:
    """The corrected rule in f64 with exact momentum, on a vector or a stack of matrices."""

    def __init__(self, weights, lr=1e-3, betas=(0.9, 0.999), eps=1e-30, weight_decay=0.01):
        self.p, self.lr, self.betas, self.eps, self.decay = (
            weights.double(),
            lr,
            betas,
            eps,
            weight_decay,
        )
        self.t = self.m = self.v = self.r = self.c = 0

    def step(self, gradient):
        (beta1, beta2), g = self.betas, gradient.double().reshape(self.p.shape)
        self.t += 1
        self.m = beta1 * self.m + (1 - beta1) * g
        if g.ndim < 2:
            v = self.v = beta2 * self.v + (1 - beta2) * g**2
        else:
            self.r = beta2 * self.r + (1 - beta2) * (g**2).mean(-1, keepdim=True)
            self.c = beta2 * self.c + (1 - beta2) * (g**2).mean(-2, keepdim=True)
            v = self.r * self.c / self.r.mean(-2, keepdim=True)
        root = (v / (1 - beta2**self.t)).clamp(min=self.eps).sqrt()
        u = self.m / (1 - beta1**self.t) / (root + self.eps)
        if g.ndim >= 2:
            u = u / (u**2).mean((-2, -1), keepdim=True).sqrt().clamp(min=1)
        self.p = self.p * (1 - self.lr * self.decay) - self.lr * u
        return u


@pytest.mark.parametrize("case", [case for case in CASES if case.startswith("pack")])
def test_packing_matches_the_original(case):
    settings, expected = CASES[case]
    weights = torch.nn.Parameter(torch.zeros_like(expected["input"]))
    optimizer = Avalanche4Bit([weights], block_size=settings["block_size"], **ORIGINAL)
    # The original's first momentum is the gradient itself.
    weights.grad = expected["input"]
    optimizer.step()
    assert torch.equal(optimizer.state[weights]["codes"], expected["packed"].flatten())
    assert torch.equal(optimizer.state[weights]["scales"], expected["scales"])


@pytest.mark.parametrize("case", [case for case in CASES if not case.startswith("pack")])
def test_trajectories_match_the_original(case):
    settings, expected = CASES[case]
    weights = torch.nn.Parameter(expected["init"].clone())
    keys = ["lr", "betas", "eps", "weight_decay", "lossless", "block_size"]
    optimizer = Avalanche4Bit([weights], **{key: settings[key] for key in keys}, **ORIGINAL)
    for gradient, after in zip(expected["grads"], expected["params"], strict=True):
        weights.grad = gradient
        optimizer.step(scale=settings["scale"])
        assert (weights - after).norm() <= 1e-4 * (after - expected["init"]).norm()
    for theirs, ours in [("r", "rows"), ("c", "columns"), ("v", "variance")]:
        if theirs in expected and case != "mat_streaming":
            assert relative_error(optimizer.state[weights][ours], expected[theirs]) < 1e-5


@pytest.mark.parametrize(
    ("shape", "kind", "read_as"),
    [
        ((), None, ()),
        ((1500,), None, (1500,)),
        ((1, 40), None, (1, 40)),
        ((37, 1100), None, (37, 1100)),
        ((200, 2080), None, (200, 2080)),
        ((5, 7, 9), None, (5, 7, 9)),
        ((5, 7, 9), "conv", (5, 63)),
        ((8, 4, 3, 3), None, (8, 36)),
        ((2, 3, 8, 5), "stack", (6, 8, 5)),
    ],
)
@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, 1.0),
        ({}, 1e-13),
        ({}, 1e-20),
        ({}, 1e15),
        ({"betas": (0.0, 0.9), "weight_decay": 0.5}, 1.0),
        ({"betas": (0.8, 0.5), "eps": 1e-2}, 0.1),
    ],
)
def test_the_corrected_rule_matches_f64(shape, kind, read_as, settings, size):
    weights = torch.nn.Parameter(torch.zeros(shape))
    optimizer = Avalanche4Bit(
        [{"params": [weights], "kind": kind}], 0.01, lossless=True, **settings
    )
    reference = Reference(torch.zeros(read_as), 0.01, **settings)
    for step in range(12):
        # Uneven values and a spike make the floor and the clipping bind.
        spike = 30 if step == 7 else 1
        weights.grad = normal(shape, step) * normal(shape, 99).exp() * size * spike / 30
        optimizer.step()
        reference.step(weights.grad)
    assert relative_error(weights.reshape(read_as), reference.p) < 1e-4


def test_a_module_tells_kernels_from_stacks():
    module = torch.nn.Conv1d(7, 5, 9, bias=False)
    assert train(Avalanche4Bit(module), 1).state[module.weight]["columns"].shape == (63,)
    assert train(Avalanche4Bit(module.parameters()), 1).state[module.weight]["columns"].shape == (
        45,
    )


@pytest.mark.parametrize("width", [256, 48, 9])
def test_loud_rows_and_columns_do_not_drown_their_neighbours(width):
    weights = torch.nn.Parameter(torch.zeros(256, width))
    optimizer, reference = Avalanche4Bit([weights], 1.0), Reference(weights)
    sizes = torch.tensor([1.0, 1e-4]).repeat(128)[:, None].repeat(1, width)
    sizes[:, ::20] *= 300
    for step in range(30):
        weights.zero_().grad = normal(weights.shape, step) * sizes
        optimizer.step()
        expected = reference.step(weights.grad)
    assert 0.1 < relative_error(-weights, expected) < 0.3


@pytest.mark.parametrize("stochastic", [True, False])
def test_momentum_fades_when_gradients_stop(stochastic):
    [weights] = parameters([(40, 64)])
    optimizer = train(
        Avalanche4Bit([weights], 1.0, weight_decay=0, stochastic_rounding=stochastic), 3
    )
    train(optimizer, 200, size=0.0)
    weights.zero_()
    optimizer.step()
    assert weights.abs().max() < 1e-6


def test_a_variance_that_falls_to_zero_keeps_everything_finite():
    [weights] = parameters([(9, 13)])
    optimizer = Avalanche4Bit([weights], betas=(0.9, 0.0))
    for size in [1e15, 0.0, 1e-20, 0.0, 1.0]:
        train(optimizer, 1, size)
    assert all(tensor.isfinite().all() for tensor in [weights, *optimizer.state[weights].values()])


def test_lazy_modules():
    module = torch.nn.LazyLinear(4)
    optimizer = Avalanche4Bit(module)
    module(torch.ones(6))
    assert train(optimizer, 1).state[module.weight]["columns"].shape == (6,)


def test_stochastic_rounding_is_unbiased():
    [weights] = parameters([(4, 32)])
    give_gradients([weights], 0)
    total = 0
    for seed in range(400):
        optimizer = Avalanche4Bit([weights], rule="original", seed=seed)
        optimizer.step()
        state = optimizer.state[weights]
        codes = torch.stack([state["codes"] & 15, state["codes"] >> 4], 1).view(4, 32)
        total += codes.float() - 8
    assert (total / 400 - weights.grad / state["scales"][:, None]).abs().max() < 0.1


def test_state_size_on_a_real_model():
    config = transformers.AutoConfig.from_pretrained(SMOL)
    with torch.device("meta"):
        shapes = [
            p.shape for p in transformers.AutoModelForCausalLM.from_config(config).parameters()
        ]
    tensors = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    for tensor in tensors:
        tensor.grad = torch.ones(()).expand(tensor.shape)
    count = sum(tensor.numel() for tensor in tensors)
    for settings, limit in [({}, 0.66), ({"lossless": True}, 2.66), ({"betas": (0, 0.9)}, 0.02)]:
        optimizer = Avalanche4Bit(tensors, **settings)
        optimizer.step()
        states = optimizer.state_dict()["state"].values()
        stored = sum(t.untyped_storage().nbytes() for state in states for t in state.values())
        assert stored == optimizer.state_nbytes()
        assert limit - 0.03 < stored / count <= limit


@pytest.mark.parametrize(
    "setting",
    [
        {"lr": 0.1},
        {"betas": (0.5, 0.999)},
        {"betas": (0.9, 0.5)},
        {"eps": 1.0},
        {"weight_decay": 0.5},
        {"lossless": True},
        {"stochastic_rounding": False},
        {"block_size": 10},
        {"rule": "original"},
        {"seed": 1},
    ],
    ids=str,
)
def test_every_setting_works_per_group(setting):
    def second(of_group, shared):
        first, second = parameters([(9, 40), (9, 40)])
        train(Avalanche4Bit([{"params": [first]}, {"params": [second], **of_group}], **shared), 4)
        return second

    assert torch.equal(second(setting, {}), second({}, setting))
    assert not torch.equal(second(setting, {}), second({}, {}))


@pytest.mark.parametrize(
    "setting",
    [
        {"lr": -1},
        {"lr": float("nan")},
        {"lr": "1e-3"},
        {"lr": torch.ones(2)},
        {"betas": (1, 0.9)},
        {"betas": (0.9, -0.1)},
        {"betas": 0.9},
        {"eps": 0},
        {"weight_decay": float("inf")},
        {"block_size": 0},
        {"block_size": 7},
        {"block_size": 32.0},
        {"block_size": 10**9},
        {"rule": "adam"},
        {"lossless": "no"},
        {"seed": -1},
    ],
    ids=str,
)
def test_invalid_settings(setting):
    [name] = setting
    with pytest.raises(ValueError, match=name):
        Avalanche4Bit(parameters(), **setting)
    with pytest.raises(ValueError, match=name):
        Avalanche4Bit([{"params": parameters(), **setting}])


def test_momentum_can_be_switched_on_and_off():
    optimizer = train(Avalanche4Bit(parameters(), betas=(0, 0.999)), 2)
    without = optimizer.state_nbytes()
    optimizer.param_groups[0]["betas"] = (0.9, 0.999)
    optimizer.load_state_dict(optimizer.state_dict())
    assert train(optimizer, 2).state_nbytes() > 5 * without
    optimizer.param_groups[0]["betas"] = (0, 0.999)
    assert train(optimizer, 2).state_nbytes() == without


@pytest.mark.parametrize(
    "setting", [{"rule": "original"}, {"block_size": 64}, {"lossless": True}], ids=str
)
def test_the_storage_cannot_change_under_a_state(setting):
    optimizer = train(Avalanche4Bit(parameters()), 1)
    optimizer.param_groups[0].update(setting)
    with pytest.raises(ValueError, match="state"):
        optimizer.step()
    optimizer.reset_states()
    train(optimizer, 1)
