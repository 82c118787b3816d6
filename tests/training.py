"""Drives optimizers with seeded gradients, and reads the reference vectors."""

import json
from pathlib import Path

import torch
from safetensors import safe_open

DATA = Path(__file__).parent / "data"
SHAPES = [(), (1,), (77,), (33, 50), (3, 9, 20), (6, 5, 3, 3), (300, 260)]


def vectors(name):
    """Each case's settings and tensors."""
    with safe_open(DATA / f"{name}.safetensors", "pt") as file:
        cases = {case: (json.loads(text), {}) for case, text in file.metadata().items()}
        for key in file.keys():  # noqa: SIM118 (the file is no mapping)
            case, tensor = key.split("/")
            cases[case][1][tensor] = file.get_tensor(key)
    return dict(sorted(cases.items()))


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def parameters(shapes=SHAPES, dtype=torch.float32):
    return [torch.nn.Parameter(normal(shape, i).to(dtype)) for i, shape in enumerate(shapes)]


def give_gradients(tensors, step, size=1.0):
    for i, tensor in enumerate(tensors):
        tensor.grad = (size * normal(tensor.shape, 1000 * step + i + 100)).to(tensor)


def tensors_of(optimizer):
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def train(optimizer, steps, size=1.0, **options):
    for step in range(steps) if isinstance(steps, int) else steps:
        give_gradients(tensors_of(optimizer), step, size)
        optimizer.step(**options)
    return optimizer


def snapshot(optimizer):
    """Copies of every parameter and every tensor of the state."""
    states = optimizer.state_dict()["state"]
    buffers = {(i, key): value.clone() for i in states for key, value in states[i].items()}
    return buffers | {i: p.detach().clone() for i, p in enumerate(tensors_of(optimizer))}


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
