"""The optimizers on a GPU, against the Rust core."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import on_a_gpu
from test_backends import OPTIMIZERS, SHAPES
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from training import assert_identical, normal, parameters, relative_error, snapshot, train

from halfbyte.optim import Avalanche4Bit, Muon

pytestmark = on_a_gpu
# Several bands and strips, with ragged ends.
LARGE = [(1030, 4128), (3, 70, 2080), (4100, 96), (100_000,)]
RULES = ["avalanche", "muon", "muon 4"]


def moved(tensors):
    return [torch.nn.Parameter(tensor.detach().cuda()) for tensor in tensors]


def assert_same_steps(found, expected, starts, tolerance):
    for ours, theirs, start in zip(found, expected, starts, strict=True):
        assert (ours.cpu() - theirs).float().norm() <= tolerance * (theirs - start).float().norm()


@pytest.mark.parametrize(
    ("backend", "name", "dtype", "shapes"),
    [
        *((b, name, torch.float32, SHAPES) for b in ["torch", "triton"] for name in OPTIMIZERS),
        *(("triton", name, torch.float32, LARGE) for name in [*RULES, "muon 8"]),
        *(("triton", n, t, LARGE) for n in RULES for t in [torch.bfloat16, torch.half]),
    ],
)
def test_steps_follow_the_core_and_repeat(use, backend, name, dtype, shapes):
    expected, runs = parameters(shapes, dtype), []
    train(OPTIMIZERS[name](expected), 3, size=8.0, scale=8.0)
    use(backend)
    for _ in range(2):
        tensors = moved(parameters(shapes, dtype))
        runs.append(snapshot(train(OPTIMIZERS[name](tensors), 3, size=8.0, scale=8.0)))
    assert_identical(*runs)
    # Muon iterates in bf16 here, and then 16-bit weights round some values the other way.
    tolerance = 0.1 if "momentum_bits" in OPTIMIZERS[name](tensors).defaults else 0.01
    tolerance = tolerance if dtype is torch.float32 else 4 * tolerance
    assert_same_steps(tensors, expected, parameters(shapes, dtype), tolerance)


@pytest.mark.parametrize("name", RULES)
def test_state_passes_between_devices(name):
    expected, tensors, saved = parameters(SHAPES), parameters(SHAPES), None
    train(OPTIMIZERS[name](expected), 4)
    for step, device in enumerate(["cpu", "cuda", "cuda", "cpu"]):
        tensors = [torch.nn.Parameter(tensor.to(device)) for tensor in tensors]
        optimizer = OPTIMIZERS[name](tensors)
        if saved:
            optimizer.load_state_dict(saved)
        saved = train(optimizer, [step]).state_dict()
    assert_same_steps(tensors, expected, parameters(SHAPES), 0.1)


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("shapes", [LARGE, [(12, 32), (9, 5), (9, 5)]])
def test_a_bad_gradient_changes_nothing(name, shapes):
    tensors = moved(parameters(shapes))
    optimizer = train(OPTIMIZERS[name](tensors), 1)
    before = snapshot(optimizer)
    for bad in [torch.nan, torch.inf, 1e30]:
        for tensor in tensors:
            tensor.grad.view(-1)[-1] = bad
        with pytest.warns(RuntimeWarning, match=f"skipped.*parameter {len(shapes) - 1}"):
            optimizer.step()
    assert_identical(snapshot(optimizer), before)


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Tanh(), torch.nn.Linear(96, 32))


def fit(model, optimizer, scaler=None):
    for step in range(5):
        optimizer.zero_grad()
        with torch.enable_grad():
            loss = model(normal((16, 64), step).cuda()).square().mean()
            (scaler.scale(loss) if scaler else loss).backward()
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("build", [Avalanche4Bit, Muon])
def test_in_backward_and_a_loss_scaler(build):
    models = [network().cuda() for _ in range(3)]
    expected = fit(models[0], build(models[0]))
    assert_identical(fit(models[1], build(models[1], in_backward=True)), expected)
    assert_identical(fit(models[2], build(models[2]), torch.amp.GradScaler()), expected)


@pytest.mark.parametrize("name", RULES)
def test_ddp_and_fsdp2_on_one_rank(name):
    model = network().cuda()
    copies = copy.deepcopy(model), copy.deepcopy(model)
    expected = fit(model, OPTIMIZERS[name](model))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    try:
        replica = DistributedDataParallel(copies[0])
        replicated = fit(replica, OPTIMIZERS[name](replica))
        shard = fully_shard(copies[1], mesh=init_device_mesh("cuda", (1,)))
        sharded = [part.full_tensor() for part in fit(shard, OPTIMIZERS[name](shard))]
    finally:
        dist.destroy_process_group()
    for found, wanted in zip(replicated + sharded, 2 * expected, strict=True):
        assert relative_error(found, wanted) < 0.01


@pytest.mark.parametrize("name", ["avalanche", "muon 4"])
def test_more_values_than_32_bits_count(name):
    """The last matrix of a long stack moves as it does alone."""
    results = []
    for count in [1, (1 << 15) + 1]:
        tensor = torch.zeros(count, 32, 2048, dtype=torch.bfloat16, device="cuda")
        tensor.grad = torch.zeros_like(tensor)
        tensor.grad[-1] = normal((32, 2048), 0)
        if torch.cuda.mem_get_info()[1] < 16 * tensor.numel():
            pytest.skip("the GPU is too small")
        OPTIMIZERS[name]([tensor]).step()
        assert not tensor[:-1].any()
        results.append(tensor[-1].clone())
    assert relative_error(*results) < 0.05
