"""The optimizers under DDP and FSDP2, in real processes that talk over loopback."""

import os
import re
import subprocess
import sys

import pytest
import torch
from ranks import KERNEL_SHAPES, OPTIMIZERS, SHAPES, Model, whole
from support import ENGLISH, ROOT, needs_unix
from training import assert_identical

# The ranks are forked.
pytestmark = needs_unix


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """By the number of ranks. All resume from the checkpoint that two ranks wrote."""
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, ROOT / "tests" / "ranks.py", folder, "2", "3", "1"]
    subprocess.run(command, check=True, timeout=400)
    return {ranks: torch.load(folder / f"found-{ranks}") for ranks in [1, 2, 3]}


def assert_agree(first, second, name):
    # A rounding that tips the other way moves a value by a whole step of 4-bit momentum.
    tolerance = 1e-3 if name in ["lossless", "muon", "split"] else 0.02
    for key, start in whole(Model()).items():
        assert (first[key] - second[key]).norm() <= tolerance * (second[key] - start).norm(), key


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_shards_agree_with_one_process(found, name, ranks):
    ours, alone = found[ranks][name], found[1][name]
    assert_agree(ours["trained"], alone["trained"], name)
    assert ours["bytes"] < 1.15 * alone["bytes"] / ranks + 1000
    moved = [key for key in SHAPES if not ours["after a NaN"][key].equal(ours["trained"][key])]
    assert moved == list(SHAPES)[1:-1]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_checkpoint_resumes_on_any_number_of_ranks(found, name):
    assert_identical(found[2][name]["resumed"], found[2][name]["trained"])
    for ranks in [1, 3]:
        assert_agree(found[ranks][name]["resumed"], found[2][name]["trained"], name)


@pytest.mark.parametrize(("name", "iterations"), [("avalanche", 0), ("muon 4", 40)])
def test_replicas_stay_identical_and_share_the_work(found, name, iterations):
    (first, second), has_moved = found[2]["replicas"][name]
    assert has_moved
    assert_identical(first[0], second[0])
    assert first[1] == second[1] == iterations


def test_a_rank_on_triton_steps_with_one_on_pytorch(found):
    pytest.importorskip("triton", reason="Triton exists only for Linux")
    starts = whole(Model(KERNEL_SHAPES)).values()
    assert len(found[2]["back ends"]) == 5
    for case, runs in found[2]["back ends"].items():
        for mixed, plain, start in zip(runs["both"], runs["torch"], starts, strict=True):
            assert (mixed - plain).norm() <= 0.01 * (plain - start).norm(), case


def test_other_ways_of_sharding_are_refused(found):
    flat, columns, in_backward = found[2]["refusals"]
    assert "fully_shard" in flat
    assert "first dimension" in columns
    assert "before DDP or FSDP2 has averaged" in in_backward


def test_ddp_leaves_packed_weights_as_they_are(found):
    assert found[2]["packed replica"] == (False, True)


def test_a_distributed_checkpoint_of_version_1_loads_in_part(found):
    loaded, saved = found[2]["version 1"]
    for key, values in saved.items():
        is_old = key in ["step", "codes", "scales"]
        assert_identical(loaded[key], values if is_old else torch.zeros_like(values))


def test_the_example_trains_and_resumes_under_torchrun(llama, out):
    def run(ranks, steps):
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        options = [ENGLISH, "--model", llama, "-o", out, "--steps", steps, "--lr", "0.01"]
        command = map(str, [*launcher, ROOT / "examples" / "distributed.py", *options])
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        output = subprocess.check_output(list(command), text=True, env=environment, timeout=300)
        return re.findall(r"step (\d+): loss ([\d.]+)", output)

    first, second = run(2, 8), run(1, 10)
    assert [int(step) for step, _ in first + second] == list(range(1, 11))
    assert float(second[-1][1]) < float(first[0][1]) - 0.5
