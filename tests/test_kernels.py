"""What is particular to the Triton kernels, in their interpreter. test_backends.py has the rest."""

import copy
import warnings
import weakref

import peft
import pytest
import torch
import transformers
from support import FOUR_BIT_FORMATS, interpreter_warnings, kl, load, random_tokens, save_model
from training import assert_identical, normal, parameters, relative_error, snapshot, train

pytest.importorskip("triton", reason="Triton exists only for Linux")

import gpu_checks

import halfbyte
from halfbyte import KVCache, _backend, kv, nn
from halfbyte._triton import checks, decoding, small_batch, table
from halfbyte.kv._attention import attention
from halfbyte.nn._weight import PackedWeight
from halfbyte.optim import Avalanche4Bit, Muon

pytestmark = interpreter_warnings


@pytest.fixture
def fresh_checks(monkeypatch):
    monkeypatch.setattr(checks, "_VERDICTS", {})
    checks.decline.cache_clear()
    small_batch.plan.cache_clear()
    yield
    checks.decline.cache_clear()


def kernel_warnings(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(warning.message) for warning in caught if "Triton" in str(warning.message)]


@pytest.mark.parametrize(
    ("format", "options", "dtype", "tokens", "width"),
    [
        *((format, {}, torch.bfloat16, 1, 1280) for format in FOUR_BIT_FORMATS),
        *((format, {}, torch.half, 16, 768) for format in FOUR_BIT_FORMATS),
        ("nvfp4", {}, torch.bfloat16, 2, 2304),
        ("nvfp4", {}, torch.float32, 9, 288),
        ("q4_k", {}, torch.float32, 2, 256),
        ("nf4", {"range": "minmax", "block_size": 16}, torch.bfloat16, 8, 96),
        ("int4", {"range": "absmax", "block_size": 128}, torch.bfloat16, 3, 1024),
        ("int4", {"scale_shift": True, "block_size": 32}, torch.half, 3, 160),
    ],
)
def test_few_tokens_take_one_launch(use, launches, format, options, dtype, tokens, width):
    weights = halfbyte.quantize(normal((70, width), 0) * 0.05, format, **options)
    bias, x = normal((70,), 1), normal((tokens, width), 2).to(dtype)
    expected = nn.Linear(weights, bias, compute="float")(x.float())
    use("triton")
    found = nn.Linear(weights, bias)(x)
    assert (found.dtype, launches) == (dtype, ["product"])
    assert relative_error(found, expected) < max(torch.finfo(dtype).eps, 1e-6)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("input_scale", [None, 0.002])
def test_products_run_in_the_autocast_type(use, backend, input_scale):
    weights, x = halfbyte.quantize(normal((24, 64), 0)), normal((20, 64), 1).requires_grad_()
    results = []
    for name in ["native", backend]:
        use(name)
        layer = nn.Linear(weights, torch.nn.Parameter(normal((24,), 2)), input_scale=input_scale)
        with torch.enable_grad(), torch.profiler.profile(record_shapes=True) as profile:
            with torch.autocast("cpu", torch.bfloat16):
                y = layer(x)
            results.append((y, *torch.autograd.grad(y.float().square().sum(), [x, layer.bias])))
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    assert len(products) >= 2
    assert {event.input_dtypes[1] for event in products} == {"c10::BFloat16"}
    for expected, found in zip(*results, strict=True):
        assert found.dtype == expected.dtype
        assert relative_error(found, expected) < 0.02


@pytest.mark.parametrize(
    ("counts", "kernel"),
    [([2, 0, 1], "product"), ([0, 35, 5], "product"), ([30, 0, 40], "decode_weights")],
)
def test_experts_take_one_launch(use, launches, counts, kernel):
    use("triton")
    stack = PackedWeight.encode(normal((3, 72, 64), 0), halfbyte._encoding.Encoding(), "int8")
    x, ends = normal((sum(counts), 64), 1), torch.tensor(counts).cumsum(0, dtype=torch.int32)
    results = []
    for weights in [stack, stack.decode()]:
        with torch.enable_grad():
            y = torch.nn.functional.grouped_mm(
                x.requires_grad_(), weights.transpose(-2, -1), offs=ends
            )
            results.append((y, *torch.autograd.grad(y.square().sum(), x)))
    assert launches == [kernel, "decode_weights"]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_a_mixture_and_its_adapter_train_alike(use, launches, tmp_path, family):
    config = transformers.AutoConfig.for_model(
        family,
        **{"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "head_dim": 16},
        **{"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 64},
        **{"num_local_experts": 4, "num_experts_per_tok": 2},
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    tokens, results = torch.arange(6)[None], []
    for backend in ["native", "triton"]:
        use(backend)
        model = load(tmp_path, quantization_config=halfbyte.HalfbyteConfig(compute="float"))
        plain = model(tokens).logits
        torch.manual_seed(0)
        lora = peft.LoraConfig(
            target_modules=[], target_parameters=targets, init_lora_weights=False
        )
        adapted = peft.get_peft_model(model, lora)
        with torch.enable_grad():
            adapted(tokens, labels=tokens).loss.backward()
        results.append([plain, *(p.grad for p in adapted.parameters() if p.requires_grad)])
    assert (
        model.model.layers[0].mlp.experts.get_base_layer().config._experts_implementation
        == "grouped_mm"
    )
    # Two passes, each with q, o and two stacks.
    assert launches.count("product") == 8
    assert len(results[0]) == 5
    for expected, found in zip(*results, strict=True):
        assert relative_error(found, expected) < 1e-4


def test_a_model_generates_alike(use, tmp_path):
    folder, tokens, runs = save_model(tmp_path, num_hidden_layers=1), random_tokens(99), []
    for backend in ["native", "triton"]:
        use(backend)
        model = load(folder, attn_implementation="halfbyte")
        model(tokens[None, :94], cache=(cache := KVCache(model.config)))
        runs.append(
            torch.cat([model(token[None], cache=cache).logits[0] for token in tokens[94:].split(1)])
        )
    assert kl(*runs).mean() < 1e-4


@pytest.mark.parametrize(("window", "bits"), [(None, 4), (20, (8, 16)), (130, 4)])
def test_pages_are_those_of_pytorch_after_every_append(use, window, bits):
    config = transformers.MistralConfig(num_hidden_layers=1, head_dim=16, sliding_window=window)
    keys, values = normal((2, 2, 1, 400, 16), 0) ** 3
    values[1] += 40
    caches = {}
    for backend in ["torch", "triton"]:
        use(backend)
        caches[backend] = KVCache(config, bits, widen_keys=False)
        caches[backend].layers[0].lazy_initialization(keys, values)
        caches[backend].layers[0].pages.set_padding([0, 70])
    start = 0
    for count in [5, 75, 15, 1, 1, 200, 1, 102]:
        new = keys[:, :, start : start + count], values[:, :, start : start + count]
        expected, found = ([*cache.update(*new, 0), *cache.read(0)] for cache in caches.values())
        for ours, theirs in zip(found, expected, strict=True):
            assert relative_error(ours + 1e-9, theirs + 1e-9) < 1e-3
        assert caches["triton"].nbytes == caches["torch"].nbytes
        start += count


@pytest.mark.parametrize(("group", "magnitude"), [(1, 1.0), (11, 1e6)])
def test_attention_takes_any_group_and_queries_beyond_half_precision(use, group, magnitude):
    keys, values = normal((2, 1, 2, 170, 32), 0)
    query, results = normal((1, 2 * group, 1, 32), 1) * magnitude, []
    for backend in ["torch", "triton"]:
        use(backend)
        cache = KVCache(transformers.LlamaConfig(num_hidden_layers=1), widen_keys=False)
        pair = cache.update(keys, values, 0) and cache.update(keys[:, :, :1], values[:, :, :1], 0)
        results.append(attention(torch.nn.Module(), query, *pair, None, scaling=0.2 / magnitude)[0])
    assert relative_error(*results) < 2e-3
    with pytest.raises(ValueError, match="do not fit"):
        attention(torch.nn.Module(), normal((1, 3, 1, 32), 1), *pair, None)
    with pytest.raises(ValueError, match="1 sink scores"):
        attention(torch.nn.Module(), query, *pair, None, s_aux=torch.ones(1))


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("magnitude", [2e-4, 15000])
def test_attention_takes_tiny_and_huge_values(use, bits, magnitude):
    keys, values = normal((2, 1, 1, 170, 32), 0)
    values = values.clamp(-4, 4) * magnitude
    query, results = normal((1, 2, 1, 32), 1), []
    for backend in ["torch", "triton"]:
        use(backend)
        cache = KVCache(transformers.LlamaConfig(num_hidden_layers=1), bits, widen_keys=False)
        pair = cache.update(keys, values, 0) and cache.update(keys[:, :, :1], values[:, :, :1], 0)
        results.append(attention(torch.nn.Module(), query, *pair, None)[0])
    assert relative_error(*results) < 4e-3


@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("build", [Avalanche4Bit, Muon, lambda p: Muon(p, momentum_bits=4)])
def test_a_batch_keeps_its_members_apart(use, monkeypatch, backend, build):
    """They differ in their rates, their steps so far, and whether their gradients are usable."""
    shapes, runs = [(12, 288), (12, 288), (12, 288), (32,), (32,)], []
    monkeypatch.setattr(table, "WANTED_TILES", 2)
    for name in ["native", backend]:
        use(name)
        monkeypatch.setattr("halfbyte.optim._tensor.job.BATCH_VALUES", 1 << 20)
        tensors = parameters(shapes, torch.bfloat16)
        optimizer = build([{"params": tensors[:2]}, {"params": tensors[2:], "lr": 0.05}])
        train(optimizer, 1)
        tensors[0].grad[3, 3] = torch.nan
        tensors[3].grad = None
        with pytest.warns(RuntimeWarning, match="skipped.*: parameter 0 of group 0$"):
            optimizer.step()
        runs.append((tensors, train(optimizer, [2])))
    assert [int(runs[1][1].state[tensor]["step"]) for tensor in runs[1][0]] == [2, 3, 3, 2, 3]
    for expected, found, start in zip(runs[0][0], runs[1][0], parameters(shapes), strict=True):
        assert (found - expected).float().norm() <= 0.06 * (expected - start).norm()


def test_the_table_is_built_once_and_again_when_a_tensor_moves(use):
    runs = []
    for is_moved in [False, True]:
        use("triton")
        tensors = parameters([(8, 32), (32,)])
        optimizer = train(Avalanche4Bit(tensors), 1)
        builds = table.build.cache_info().misses
        train(optimizer, [1])
        assert table.build.cache_info().misses == builds
        old = tensors[0].data, optimizer.state[tensors[0]]["codes"]
        if is_moved:
            tensors[0].data = old[0].clone()
            optimizer.state[tensors[0]]["codes"] = old[1].clone()
        runs.append(snapshot(train(optimizer, [2])))
    assert_identical(*runs)


def test_a_known_job_follows_its_settings_and_holds_no_memory(use):
    runs = []
    for backend in ["native", "triton"]:
        use(backend)
        [tensor] = parameters([(8, 32)])
        optimizer = train(Avalanche4Bit([tensor]), 2)
        for step, change in enumerate([{"lr": 0.3}, {"seed": 5}, {"betas": (0.0, 0.9)}], 2):
            optimizer.param_groups[0].update(change)
            train(optimizer, [step], size=4.0, scale=4.0)
        optimizer.param_groups[0]["betas"] = (0.5, 0.9)
        train(optimizer, [5, 6])
        held = weakref.ref(tensor.grad), weakref.ref(optimizer.state[tensor]["codes"])
        optimizer.zero_grad()
        optimizer.reset_states()
        assert [reference() for reference in held] == [None, None]
        runs.append(tensor)
    assert relative_error(*runs) < 1e-5
    train(optimizer, 2).state[tensor]["codes"] = torch.zeros(3, dtype=torch.uint8)
    with pytest.raises(ValueError, match="does not fit"):
        optimizer.step()


def test_unaligned_and_strided_tensors_give_the_same_results(use):
    use("triton")
    weights = halfbyte.quantize(normal((64, 32), 0))
    layer, x = nn.Linear(weights), normal((65,), 1)[1:].view(2, 32)
    assert_identical(layer(x), layer(x.clone()))
    assert_identical(layer(x.T.contiguous().T), layer(x.clone()))
    tensors = [torch.zeros(8, 32), torch.zeros(8, 32)]
    tensors[0].grad = normal((257,), 2)[1:].view(32, 8).T
    tensors[1].grad = tensors[0].grad.contiguous()
    for tensor in tensors:
        Avalanche4Bit([tensor]).step()
    assert_identical(*tensors)


def use_twice(case):
    if case == "3 bits":
        layer = nn.Linear.from_float(torch.nn.Linear(64, 8), "int3")
        return [layer(normal((tokens, 64), 0)) for tokens in [1, 40]]
    if case in ("head size", "scheme"):
        scheme = kv.Scheme("token") if case == "scheme" else None
        cache = KVCache(transformers.LlamaConfig(num_hidden_layers=1), keys=scheme)
        new = normal((1, 1, 1, 32 if scheme else 24), 0)
        return [
            attention(torch.nn.Module(), new, *cache.update(new, new, 0), None)[0] for _ in "12"
        ]
    tensors = {
        "width": lambda: parameters([(8, 20), (8, 24)]),
        "lossless": lambda: parameters([(8, 32)]),
        "transposed": lambda: [normal((32, 32), 0).T],
        "unaligned": lambda: [normal((65,), 0)[1:]],
    }[case]()
    train(Avalanche4Bit(tensors, lossless=case == "lossless"), 2)
    return tensors


@pytest.mark.parametrize(
    "case", ["3 bits", "head size", "scheme", "width", "lossless", "transposed", "unaligned"]
)
def test_what_no_kernel_takes_goes_to_pytorch_with_one_warning(use, launches, fresh_checks, case):
    results = []
    for backend, count in [("torch", 0), ("triton", 1)]:
        use(backend)
        torch.manual_seed(0)
        assert len(kernel_warnings(lambda: results.append(use_twice(case)))) == count
    assert launches == []
    assert_identical(*results)


@pytest.mark.parametrize(("capability", "backend"), [((7, 5), "torch"), ((8, 0), "triton")])
def test_an_old_gpu_goes_to_pytorch_with_one_warning(monkeypatch, capability, backend):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    device, found = torch.device("cuda", capability[0]), []
    messages = kernel_warnings(lambda: found.extend(map(_backend.of, [device, device])))
    assert (found, len(messages)) == ([backend] * 2, int(backend == "torch"))


def test_a_kernel_that_disagrees_yields_with_a_warning(use, monkeypatch, launches, fresh_checks):
    dense, x = torch.nn.Linear(64, 64), normal((1, 64), 0)
    expected = nn.Linear.from_float(dense, compute="float")(x)
    use("triton")
    multiply, layer = small_batch.Product.__call__, nn.Linear.from_float(dense)
    monkeypatch.setattr(small_batch.Product, "__call__", lambda *given: 1.01 * multiply(*given))
    [message] = kernel_warnings(
        lambda: [torch.testing.assert_close(layer(x), expected) for _ in "12"]
    )
    assert "failed its check" in message
    assert "product" not in launches
    use("cuda")
    with pytest.raises(ValueError, match="native, torch or triton"):
        nn.Linear.from_float(dense)


@pytest.mark.parametrize(
    ("checked_first", "error"),
    [
        (False, torch.OutOfMemoryError("CUDA out of memory")),
        (False, RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")),
        (True, torch.OutOfMemoryError("CUDA out of memory")),
    ],
)
def test_a_passing_lack_of_memory_is_forgotten(
    use, monkeypatch, launches, fresh_checks, checked_first, error
):
    def lack_memory(*_):
        raise error

    use("triton")
    layer, x = nn.Linear.from_float(torch.nn.Linear(64, 8)), normal((20, 64), 0)
    if checked_first:
        copy.deepcopy(layer)(x)
    results = []
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "decode", lack_memory)
        [message] = kernel_warnings(lambda: results.append(layer(x)))
    assert "memory" in message
    launches.clear()
    torch.testing.assert_close(layer(x), results[0])
    assert launches == ["decode_weights"]


def test_the_check_for_a_gpu_passes_in_the_interpreter_and_can_fail(monkeypatch):
    [name, *_] = gpu_checks.CHECKS
    assert gpu_checks.run(name, torch.device("cpu"))[-1] == "ok"
    monkeypatch.setattr(checks, "is_sound", lambda *_: False)
    assert gpu_checks.run(name, torch.device("cpu"))[-1].startswith("FAILED")
