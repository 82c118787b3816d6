"""The PyTorch path, and the Triton kernels in their interpreter, against the Rust core."""

import copy
import pickle

import pytest
import torch
import transformers
from support import FOUR_BIT_FORMATS, interpreter_warnings, kl, load, random_tokens, save_model
from torch._subclasses.fake_tensor import FakeTensorMode
from training import (
    assert_identical,
    normal,
    parameters,
    relative_error,
    snapshot,
    tensors_of,
    train,
)

pytest.importorskip("triton", reason="Triton exists only for Linux")

import halfbyte
from halfbyte import KVCache, kv, nn
from halfbyte.kv._attention import attention as attend
from halfbyte.optim import Avalanche4Bit, Muon, _shards, newton_schulz
from halfbyte.optim._tensor import iteration, job, step

SHAPES = [(22, 96), (130, 70), (3, 20, 64), (3, 7, 5), (4, 3, 2, 2), (64,), (45,), (), (0, 4)]
OPTIMIZERS = {
    "avalanche": lambda tensors: Avalanche4Bit(tensors, 0.01),
    "lossless": lambda tensors: Avalanche4Bit(tensors, 0.01, lossless=True, block_size=6, eps=1e-2),
    "nearest": lambda tensors: Avalanche4Bit(
        tensors, 0.01, stochastic_rounding=False, betas=(0.5, 0.3)
    ),
    "original": lambda tensors: Avalanche4Bit(tensors, 0.01, rule="original"),
    "no momentum": lambda tensors: Avalanche4Bit(tensors, 0.01, betas=(0.0, 0.9)),
    "muon": lambda tensors: Muon(
        tensors, adam_lr=0.01, weight_decay=0.1, coefficients="polar_express"
    ),
    "muon 8": lambda tensors: Muon(
        tensors, momentum_bits=8, nesterov=False, adjust_lr="match_rms_adamw"
    ),
    "muon 4": lambda tensors: Muon(tensors, momentum_bits=4, aux="avalanche", adam_lr=0.01),
    "split": lambda tensors: Muon(
        [{"params": [("qkv", tensors[0])], "kind": "transposed"}], split_qkv={"qkv": [64, 32]}
    ),
}
pytestmark = interpreter_warnings


def assert_same_steps(found, expected, dtype=torch.float32, tolerance=0.01):
    starts = parameters(SHAPES, dtype)
    for ours, theirs, start in zip(found, expected, starts, strict=True):
        assert (ours - theirs).float().norm() <= tolerance * (theirs - start).float().norm()


@pytest.mark.parametrize(
    ("backend", "name", "dtype"),
    [
        *(("torch", name, torch.float32) for name in OPTIMIZERS),
        *((b, "avalanche", t) for b in ["torch", "triton"] for t in [torch.bfloat16, torch.half]),
        ("triton", "avalanche", torch.float32),
        *(("triton", name, torch.float32) for name in ["nearest", "muon", "muon 8", "muon 4"]),
        ("triton", "split", torch.float32),
    ],
)
def test_steps_and_state_follow_the_core(use, launches, backend, name, dtype):
    runs = []
    for side in ["native", backend]:
        use(side)
        tensors = parameters(SHAPES, dtype)
        tensors[4].data = tensors[4].contiguous(memory_format=torch.channels_last)
        runs.append((tensors, train(OPTIMIZERS[name](tensors), 4, size=8.0, scale=8.0)))
    assert_same_steps(runs[1][0], runs[0][0], dtype, 0.01 if dtype is torch.float32 else 0.06)
    ours, theirs = snapshot(runs[1][1]), snapshot(runs[0][1])
    assert ours.keys() == theirs.keys()
    for key in (key for key in theirs if isinstance(key, tuple) and key[1] != "residual"):
        if key[1] == "codes":
            assert (ours[key] != theirs[key]).float().mean() < 0.01
        elif key[1].endswith("_codes"):
            assert relative_error(ours[key].view(torch.int8), theirs[key].view(torch.int8)) < 0.01
        else:
            assert (ours[key] - theirs[key]).double().norm() <= 0.01 * theirs[key].double().norm()
    assert bool(launches) == (backend == "triton")


@pytest.mark.parametrize("name", ["avalanche", "muon 4"])
def test_state_passes_from_each_back_end_to_the_next(use, name):
    expected, tensors, saved = parameters(SHAPES), parameters(SHAPES), None
    train(OPTIMIZERS[name](expected), 4)
    for number, backend in enumerate(["native", "triton", "torch", "native"]):
        use(backend)
        optimizer = OPTIMIZERS[name](tensors)
        if saved:
            optimizer.load_state_dict(saved)
        saved = train(optimizer, [number]).state_dict()
    assert_same_steps(tensors, expected)


@pytest.mark.parametrize(
    ("backend", "name"),
    [(b, name) for b in ["torch", "triton"] for name in ["muon 4", "muon", "avalanche"]],
)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_bad_gradient_changes_nothing(use, backend, name, bad):
    use(backend)
    optimizer = train(OPTIMIZERS[name](parameters([(12, 32), (12, 32), (64,), (9, 5)])), 1)
    before = snapshot(optimizer)
    for tensor in tensors_of(optimizer):
        tensor.grad.view(-1)[-1] = bad
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert_identical(snapshot(optimizer), before)


def test_the_iteration_in_bf16_stays_near_the_core(use, monkeypatch):
    matrix = normal((2, 96, 40), 0) * 1e25
    expected = newton_schulz(matrix)
    use("torch")
    monkeypatch.setattr(iteration, "iteration_type", lambda _: torch.bfloat16)
    assert 1e-3 < relative_error(newton_schulz(matrix), expected) < 0.05


def test_no_path_waits_for_a_gpu_or_mixes_devices(use, monkeypatch):
    """A fake tensor raises if its value is read, or if it meets a tensor on another device."""
    use("torch")
    monkeypatch.setattr(step, "count", lambda jobs: [True] * len(jobs))
    monkeypatch.setattr(_shards, "check_steppable", lambda _: None)
    monkeypatch.setattr(job.rounding, "origin", lambda *_: 5)
    cache = KVCache(transformers.LlamaConfig(num_hidden_layers=1), widen_keys=False)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for name in ["avalanche", "lossless", "muon", "muon 4"]:
            tensors = [
                torch.empty(shape, device="cuda", dtype=torch.bfloat16) for shape in SHAPES[1:7:2]
            ]
            for tensor in tensors:
                tensor.grad = torch.empty_like(tensor)
            (optimizer := OPTIMIZERS[name](tensors)).step()
            assert all(
                buffer.is_cuda for state in optimizer.state.values() for buffer in state.values()
            )
        for tokens in [100, 1]:
            new = torch.empty(2, 2, tokens, 48, device="cuda")
            view = cache.layers[0].append(new, new).view
        assert view.attend(new, None, 1.0, None, None).is_cuda


@pytest.mark.parametrize(
    ("backend", "format", "options"),
    [
        *((b, f, {}) for b in ["torch", "triton"] for f in FOUR_BIT_FORMATS),
        ("triton", "nf4", {"range": "minmax", "block_size": 24}),
        ("triton", "int4", {"range": "absmax", "block_size": "tensor"}),
        ("triton", "int4", {"scale_shift": True, "block_size": 7}),
        ("torch", "q8_0", {}),
        ("torch", "int2", {"scale_shift": True, "block_size": 7}),
        ("torch", "nf3", {"block_size": "tensor"}),
        ("torch", "int7", {"range": "absmax"}),
    ],
)
def test_layers_follow_the_core(use, launches, backend, format, options):
    dense = torch.nn.Linear(45 if options else 256, 37)
    core = nn.Linear.from_float(dense, format, compute="float", **options)
    use(backend)
    layer = pickle.loads(pickle.dumps(core))
    assert_identical(
        *(
            {k: v.view(torch.uint8) for k, v in module.state_dict().items()}
            for module in [layer, core]
        )
    )
    for shape in [(1,), (3,), (2, 9), (0,)]:
        x = normal((*shape, dense.in_features), 1).requires_grad_()
        with torch.enable_grad():
            results = [
                (y := module(x), *torch.autograd.grad(y.square().sum(), x))
                for module in [layer, core]
            ]
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    with torch.enable_grad():
        layer(normal((2, 3, dense.in_features), 2).requires_grad_()).relu_().sum().backward()
    x = normal((2, dense.in_features), 2)
    assert relative_error(layer(x.bfloat16()), core(x)) < 0.02
    assert bool(launches) == (backend == "triton")


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_w4a4_rounds_its_input_as_the_core_does(use, launches, backend):
    weights, x = halfbyte.quantize(normal((20, 64), 0)), normal((5, 64), 1) ** 3
    expected = nn.Linear(weights, input_scale=0.004)(x)
    use(backend)
    assert relative_error(nn.Linear(weights, input_scale=0.004)(x), expected) < 1e-5
    assert ("round_input" in launches) == (backend == "triton")


@pytest.mark.parametrize(
    ("backend", "size", "window", "options"),
    [
        ("torch", 64, None, {}),
        ("torch", 24, 150, {"bits": (8, 4)}),
        ("torch", 32, None, {"bits": (16, 8), "values": kv.Scheme("tensor", symmetric=True)}),
        (
            "torch",
            20,
            40,
            {"keys": kv.Scheme("token"), "values": kv.Scheme("channel", symmetric=True, scale=0.4)},
        ),
        ("triton", 64, None, {}),
        ("triton", 48, 150, {"bits": (8, 4)}),
        ("triton", 16, 40, {"bits": (16, 8)}),
        ("triton", 32, None, {"bits": (4, 16)}),
    ],
)
def test_caches_follow_the_core(use, launches, backend, size, window, options):
    config = transformers.MistralConfig(num_hidden_layers=1, head_dim=size, sliding_window=window)
    keys, values = normal((2, 2, 2, 420, size), 0)
    query, padding, runs = normal((2, 4, 420, size), 1), torch.tensor([0, 70]), []

    def feed(cache, start, end):
        pair = cache.update(keys[:, :, start:end], values[:, :, start:end], 0)
        held, queried = torch.arange(end - pair[0].shape[2], end), torch.arange(start, end)[:, None]
        mask = (
            (held <= queried)
            & (held > queried - (window or end))
            & (held >= padding.view(2, 1, 1, 1))
        )
        extras = {"softcap": 3.0, "s_aux": torch.arange(4.0)} if window else {}
        module = type("Attention", (), {"num_key_value_groups": 2})
        return attend(module, query[:, :, start:end], *pair, mask, **extras)[0]

    for side in ["native", backend]:
        use(side)
        feed(cache := KVCache(config, **options), 0, 200)
        feed(cache, 200, 351)
        found = [feed(cache, 351, 352), feed(copy.deepcopy(cache), 352, 353), *cache.read(0)]
        cache.crop(-20 if window else -100)
        start = cache.get_seq_length() - (10 if window else 150)
        cache.overwrite(values[:, :, :5], keys[:, :, :5], 0, start)
        cache.reorder_cache(torch.tensor([1, 1, 0]))
        runs.append([*found, *cache.read(0), torch.tensor(cache.get_seq_length())])
    for found, expected in zip(*runs, strict=True):
        assert relative_error(found, expected) < 0.01
    assert bool(launches) == (backend == "triton")


def test_offset_keys_widen_as_in_the_core(use):
    config = transformers.LlamaConfig(num_hidden_layers=1)
    keys = normal((1, 1, 130, 32), 0)
    keys[..., :4] += 60 * torch.arange(130.0).sin()[:, None]
    widths = []
    for backend in ["native", "torch"]:
        use(backend)
        (cache := KVCache(config)).update(keys, keys, 0)
        widths.append(cache.memory_usage()["key_bits"])
    assert widths[0] == widths[1] != [4]


def test_a_model_generates_alike(use, tmp_path):
    folder, tokens, runs = (
        save_model(tmp_path, "mixtral", num_local_experts=2),
        random_tokens(110),
        [],
    )
    for backend in ["native", "torch"]:
        use(backend)
        config = halfbyte.HalfbyteConfig("int4", compute="float")
        model = load(folder, quantization_config=config, attn_implementation="halfbyte").cpu()
        model(tokens[None, :90], cache=(cache := KVCache(model.config)))
        steps = [model(token[None], cache=cache).logits[0] for token in tokens[90:].split(1)]
        runs.append(torch.cat(steps))
        model.generate(tokens[None], cache=KVCache(model.config), num_beams=2, max_new_tokens=3)
    assert kl(*runs).mean() < 1e-4
