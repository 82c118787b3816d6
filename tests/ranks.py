"""What each process does in the distributed tests. `ranks.py FOLDER 2 3` runs 2 and then 3, and the
first of each saves what it found. With one rank the model is not sharded."""

import datetime
import importlib.util
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor, init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from training import normal

from halfbyte.nn import Linear
from halfbyte.optim import Avalanche4Bit, Muon
from halfbyte.optim._tensor import iteration

SHAPES = {
    "uneven": (130, 70),
    "even": (48, 64),
    "row": (1, 50),
    "thin": (5, 3),
    "stack": (4, 9, 10),
    "kernel": (7, 3, 2, 2),
    "vector": (45,),
    "unused": (6, 8),
}
# Triton's kernels take these. Only the first rank has part of the last.
KERNEL_SHAPES = {"even": (17, 64), "stack": (3, 8, 32), "vector": (128,), "row": (1, 32)}
OPTIMIZERS = {
    "lossless": lambda model: Avalanche4Bit(model, 0.01, lossless=True),
    "avalanche": lambda model: Avalanche4Bit(model, 0.01),
    "muon": lambda model: Muon(model, adam_lr=0.01, weight_decay=0.1),
    "muon 4": lambda model: Muon(model, momentum_bits=4, aux="avalanche", adam_lr=0.01),
    "split": lambda model: Muon(model, adam_lr=0.01, split_qkv={"even": [16, 32]}),
}


class Model(torch.nn.Module):
    def __init__(self, shapes=SHAPES):
        super().__init__()
        for seed, (name, shape) in enumerate(shapes.items()):
            self.register_parameter(name, torch.nn.Parameter(normal(shape, seed)))

    def forward(self, step):
        pairs = enumerate(weights for name, weights in self.named_parameters() if name != "unused")
        return sum(
            (weights * normal(weights.shape, 100 * step + i)).sin().sum() for i, weights in pairs
        )


def build(name, mesh):
    model = Model() if mesh is None else fully_shard(Model(), mesh=mesh)
    return model, OPTIMIZERS[name](model)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(step).backward()
        optimizer.step()


def whole(model):
    pairs = model.named_parameters()
    return {
        k: (v.full_tensor() if isinstance(v, DTensor) else v).detach().clone() for k, v in pairs
    }


def parts(model, optimizer, options=None):
    states = get_state_dict(model, optimizer, options=options)
    return dict(zip(["model", "optimizer"], states, strict=True))


def restore(model, optimizer, state, options=None):
    states = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(model, optimizer, **states, options=options)


def resumed(name, mesh, folder):
    model, optimizer = build(name, mesh)
    dcp.load(state := parts(model, optimizer), checkpoint_id=folder / name)
    restore(model, optimizer, state)
    # What was loaded must be fit to save again, in parts or whole.
    dcp.save(parts(model, optimizer), checkpoint_id=folder / f"{name}-{dist.get_world_size()}")
    if name != "lossless":
        options = StateDictOptions(full_state_dict=True)
        restore(model, optimizer, parts(model, optimizer, options), options)
    train(model, optimizer, range(3, 6))
    return whole(model)


def sharded(name, mesh, folder):
    model, optimizer = build(name, mesh)
    train(model, optimizer, range(3))
    if dist.get_world_size() == 2:
        dcp.save(parts(model, optimizer), checkpoint_id=folder / name)
    train(model, optimizer, range(3, 6))
    found = {"trained": whole(model), "bytes": optimizer.state_nbytes()}
    found["resumed"] = resumed(name, mesh, folder)
    if mesh is not None:
        # The last rank has a NaN in one gradient, and lacks another.
        is_last = dist.get_rank() == mesh.size() - 1
        model.uneven.grad.to_local()[-1, -1] = torch.nan if is_last else 0
        model.even.grad = None if is_last else model.even.grad
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            optimizer.step()
        assert [str(warning.message).split(": ")[-1] for warning in caught] == ["uneven"]
        found["after a NaN"] = whole(model)
    return found


def replicated(name):
    """Whether all replicas end alike although their data differs, and each rank's iterations."""
    torch.manual_seed(0)
    layers = [torch.nn.Linear(*sides) for sides in [(8, 40), (40, 40), (40, 24), (24, 24), (24, 1)]]
    model = DistributedDataParallel(torch.nn.Sequential(*layers).bfloat16())
    optimizer, start, calls = OPTIMIZERS[name](model), layers[1].weight.clone(), []
    iterate = iteration.updates
    iteration.updates = lambda *arguments: calls.append(1) or iterate(*arguments)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(20):
        optimizer.zero_grad()
        model(torch.randn(4, 8).bfloat16()).square().mean().backward()
        optimizer.step()
    iteration.updates, everyone = iterate, [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (whole(model), len(calls)))
    return everyone, not start.equal(layers[1].weight)


def by_each_back_end(name, mesh):
    """Two steps of shards or replicas. Under "both", the ranks differ in their back end."""
    found = {}
    mixed = ["triton", "torch"][dist.get_rank()]
    for label, backend in {"torch": "torch", "both": mixed}.items():
        with mock.patch.dict(os.environ, HALFBYTE_BACKEND=backend), warnings.catch_warnings():
            warnings.filterwarnings("error", "halfbyte's Triton kernel")
            model = Model(KERNEL_SHAPES)
            model = (
                DistributedDataParallel(model) if mesh is None else fully_shard(model, mesh=mesh)
            )
            train(model, OPTIMIZERS[name](model), range(2))
            found[label] = list(whole(model).values())
    return found


def refusals(mesh):
    flat = FullyShardedDataParallel(Model(), device_id=torch.device("cpu"), use_orig_params=True)
    columns = torch.nn.Parameter(distribute_tensor(torch.ones(4, 4), mesh, [dist.tensor.Shard(1)]))
    messages = []
    for given in [flat, [columns]]:
        try:
            Avalanche4Bit(given).step()
        except ValueError as error:
            messages.append(str(error))
    try:
        Avalanche4Bit(Model(), in_backward=True)
    except ValueError as error:
        messages.append(str(error))
    return messages


def packed_replica():
    """DDP copies every parameter from the first rank, which must leave the codes alone."""
    torch.manual_seed(0)
    layer = Linear.from_float(torch.nn.Linear(64, 8))
    before = layer.state_dict()
    DistributedDataParallel(layer)(torch.ones(64)).sum().backward()
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, layer.weight.is_rewritten)
    return any(everyone), before["weight_packed"].equal(layer.state_dict()["weight_packed"])


def from_version_1(mesh, folder):
    """The state that is loaded from a checkpoint without version 2's buffers, and the saved one."""
    model, optimizer = build("muon 4", mesh)
    train(model, optimizer, range(2))
    saved = parts(model, optimizer)
    for group in saved["optimizer"]["param_groups"]:
        group["format_version"] = 1
    states = saved["optimizer"]["state"]
    for name in (name for name, rule in optimizer.routing().items() if rule == "muon"):
        states[name] = {key: states[name][key] for key in ["step", "codes", "scales"]}
    dcp.save(saved, checkpoint_id=folder / "version-1")
    model, again = build("muon 4", mesh)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state := parts(model, again), checkpoint_id=folder / "version-1", planner=planner)
    restore(model, again, state)
    return again.state[model.uneven], optimizer.state[optimizer.param_groups[0]["params"][0]]


def work(rank, folder, ranks):
    torch.set_num_threads(1)
    store, patience = f"file://{folder}/store-{ranks}", datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store, patience, ranks, rank)
    mesh = init_device_mesh("cpu", (ranks,)) if ranks > 1 else None
    found = {name: sharded(name, mesh, folder) for name in OPTIMIZERS}
    if ranks == 2:
        found["replicas"] = {name: replicated(name) for name in ["avalanche", "muon 4"]}
        found["back ends"] = {
            (name, kind): by_each_back_end(name, shards)
            for name in ["avalanche", "muon", "muon 4"]
            for kind, shards in {"fsdp": mesh, "ddp": None}.items()
            if importlib.util.find_spec("triton") and (name, kind) != ("avalanche", "ddp")
        }
        found["refusals"] = refusals(mesh)
        found["packed replica"] = packed_replica()
        found["version 1"] = from_version_1(mesh, folder)
    if rank == 0:
        torch.save(found, folder / f"found-{ranks}")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for ranks in map(int, sys.argv[2:]):
        arguments = Path(sys.argv[1]), ranks
        torch.multiprocessing.start_processes(work, arguments, ranks, start_method="fork")
