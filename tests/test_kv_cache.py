"""`halfbyte.KVCache` and `--kv`, against transformers' own cache and attention."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support import (
    ENGLISH,
    SMOL,
    edit_tensors,
    english_tokens,
    halfbyte,
    kl,
    load,
    random_tokens,
    results,
    save_model,
    untimed,
)
from training import assert_identical, normal, relative_error

from halfbyte import KVCache, kv
from halfbyte.kv import _native_pages

MIXED = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "gpt2": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen2": MIXED | {"use_sliding_window": True},
    "gemma2": MIXED | {"head_dim": 24, "attn_logit_softcapping": 0.3},
    "gpt_oss": MIXED | {"head_dim": 16, "num_local_experts": 2, "num_experts_per_tok": 2},
}
GREEDY = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False, "pad_token_id": 0}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def build(kind="llama", attention="halfbyte"):
        folder = save_model(tmp_path_factory.mktemp(kind), kind, **MODELS[kind])
        return load(folder, attn_implementation=attention)

    return build


@pytest.fixture
def _never_decodes(monkeypatch):
    monkeypatch.setattr(
        _native_pages.NativeView, "read", lambda *_: pytest.fail("the cache was decoded")
    )


def logits_in_chunks(model, tokens, chunks, cache):
    return torch.cat([model(part[None], cache=cache).logits[0] for part in tokens.split(chunks)])


def padded_batch(*lengths):
    tokens = random_tokens(max(lengths) * len(lengths)).view(len(lengths), -1)
    mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
    return {"input_ids": tokens * mask, "attention_mask": mask.long()}


def contents(cache):
    return [cache.read(layer) for layer in range(len(cache))], cache.memory_usage()


@pytest.mark.usefixtures("_never_decodes")
@pytest.mark.parametrize("kind", MODELS)
def test_packed_attention_follows_eager_however_the_prompt_is_chunked(tiny, kind):
    model, tokens = tiny(kind), random_tokens(240)
    expected = tiny(kind, "eager")(tokens[None]).logits[0]
    assert relative_error(model(tokens[None]).logits[0], expected) < 1e-4
    errors = {}
    for bits in [16, 8, 4]:
        cache = KVCache(model.config, bits)
        whole = logits_in_chunks(model, tokens, 240, cache)
        assert cache.memory_usage() == kv.estimate(model.config, 240, bits=bits)
        parts = logits_in_chunks(model, tokens, [3, 92, 1, 1, 100, 43], KVCache(model.config, bits))
        errors[bits] = relative_error(whole, expected)
        assert relative_error(parts, whole) < max(errors[bits] / 5, 1e-3)
    assert errors[16] < errors[8] < errors[4] < 0.15
    assert errors[16] < 2e-3


@pytest.mark.parametrize(("kind", "other"), [("llama", "sdpa"), ("qwen2", "eager")])
def test_other_attentions_see_the_same_tokens(tiny, kind, other):
    tokens, chunks = random_tokens(170), [90, *[1] * 10, 55, *[1] * 15]
    ours, theirs = (
        logits_in_chunks(model, tokens, chunks, KVCache(model.config))
        for model in [tiny(kind), tiny(kind, other)]
    )
    assert relative_error(theirs, ours) < 5e-3


@pytest.mark.parametrize("attention", ["halfbyte", "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "qwen2"])
@pytest.mark.parametrize(
    "strategy",
    [{}, {"do_sample": True, "top_k": 3}, {"num_beams": 3, "num_return_sequences": 2}],
    ids=["greedy", "sampled", "beams"],
)
def test_padded_generation_matches_the_stock_cache(tiny, strategy, kind, attention):
    model, inputs = tiny(kind, attention), padded_batch(150, 5, 90) | GREEDY | strategy
    torch.manual_seed(0)
    expected = tiny(kind, "sdpa").generate(**inputs)
    torch.manual_seed(0)
    assert_identical(model.generate(**inputs, cache=KVCache(model.config, 16)), expected)
    cache = KVCache(model.config)
    assert model.generate(**inputs, cache=cache).shape == expected.shape
    assert cache.get_seq_length() == 173


@pytest.mark.usefixtures("_never_decodes")
@pytest.mark.parametrize("chunk", [230, 50])
def test_left_padding_costs_no_accuracy(tiny, chunk):
    model, inputs = tiny(), padded_batch(230, 166)
    tokens, mask, cache = inputs["input_ids"], inputs["attention_mask"], KVCache(tiny().config)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    parts = [
        model(tokens[:, new], mask[:, : new.stop], positions[:, new], cache=cache).logits[1]
        for new in (slice(start, start + chunk) for start in range(0, 230, chunk))
    ]
    alone = logits_in_chunks(model, tokens[1, 64:], 166, KVCache(model.config))
    assert relative_error(torch.cat(parts)[64:], alone) < 5e-3


@pytest.mark.parametrize("kind", ["llama", "qwen2"])
def test_assisted_generation_gives_the_greedy_tokens(tiny, kind):
    model, inputs = tiny(kind), padded_batch(150) | GREEDY
    expected = model.generate(**inputs, cache=KVCache(model.config))
    for help in [{"assistant_model": tiny("gpt2", "sdpa")}, {"prompt_lookup_num_tokens": 40}]:
        cache = KVCache(model.config)
        assert_identical(model.generate(**inputs, **help, cache=cache), expected)
        assert cache.memory_usage() == kv.estimate(model.config, cache.get_seq_length())


def test_operations_on_the_cache(tiny):
    schemes = {"keys": kv.Scheme("tensor", symmetric=True, scale=0.04), "values": None}
    cache, data = KVCache(tiny().config, (8, [4, 16]), **schemes), normal((2, 2, 200, 16), 0)
    for layer in range(2):
        keys, _ = cache.update(data.bfloat16(), data.bfloat16(), layer)
    assert (keys.dtype, keys.shape) == (torch.bfloat16, data.shape)
    assert relative_error(keys, data) < 3e-3
    assert 0.03 < relative_error(cache.read(0)[1], data) < 0.1
    assert_identical(cache.layers[1].values, data.bfloat16())
    steps = cache.read(0)[0][:, :, 16:128].float() / 0.04
    assert (steps - steps.round()).abs().mean() < 0.05

    original, before = copy.deepcopy(cache), contents(cache)
    cache.overwrite(data[:, :, :3], data[:, :, :3], 1, start=100)
    cache.reorder_cache(torch.tensor([1, 1, 0]))
    cache.crop(-50)
    data[:, :, 100:103] = data[:, :, :3]
    assert relative_error(cache.read(1)[1], data[[1, 1, 0], :, :150]) < 3e-3
    cache.reset()
    assert (cache.nbytes, cache.get_seq_length()) == (0, 0)
    assert_identical(contents(original), before)


def test_refusals_leave_the_cache_as_it_was(tiny):
    model, good = copy.deepcopy(tiny("qwen2")), normal((1, 2, 2, 16), 0)
    cache = KVCache(model.config, capacity=226)
    model(random_tokens(223)[None], cache=cache)
    before = contents(cache)
    whole_mask = {
        kind: torch.ones(1, 1, 1, seen, dtype=torch.bool)
        for kind, seen in zip(MIXED["layer_types"], [40, 224], strict=True)
    }
    model.model.layers[1].self_attn.k_proj.bias[20] = torch.inf
    with_whole_mask = (lambda: model(random_tokens(1)[None], whole_mask, cache=cache), "layer 1")
    for attempt, message in [
        # docs/python.md gives this limit of older versions.
        *[with_whole_mask] * (not transformers.__version__.startswith("5.16.")),
        (lambda: model(random_tokens(2)[None], cache=cache), "layer 1 .* key at position 223"),
        (lambda: model(random_tokens(4)[None], cache=cache), "capacity of 226"),
        (lambda: cache.update(good, good[:, :, :1], 0), r"\[1, 2, 1, 16\]"),
        (lambda: cache.update(good[..., :8], good[..., :8], 0), r"\[1, 2, 16\]"),
        (lambda: cache.overwrite(good, good, 1, start=224), "gap"),
        (lambda: cache.crop(-150), "freed"),
    ]:
        with pytest.raises(ValueError, match=message):
            attempt()
        assert_identical(contents(cache), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 5}, "4, 8, 16"),
        ({"bits": (4, 4, 4)}, "pair"),
        ({"bits": ([4], 4)}, "there are 2"),
        ({"bits": 16, "keys": kv.Scheme("token")}, "no scales"),
        ({"values": kv.Scheme("token", symmetric=True, scale=1.0)}, "values.*per token"),
        ({"keys": kv.Scheme("channel", symmetric=True, scale=[1.0] * 3)}, "there are 16"),
        ({"capacity": 0}, "capacity"),
    ],
)
def test_bad_options_are_refused_at_construction(tiny, options, message):
    with pytest.raises(ValueError, match=message):
        KVCache(tiny().config, **options)


@pytest.mark.parametrize("attention", ["halfbyte", "sdpa"])
def test_a_backward_pass_is_refused(tiny, attention):
    model = copy.deepcopy(tiny("llama", attention))
    with torch.enable_grad():
        model(random_tokens(5)[None]).logits.sum().backward()
        logits = model(random_tokens(5)[None], cache=KVCache(model.config)).logits
        with pytest.raises(RuntimeError, match="without a cache"):
            logits.sum().backward()


def test_a_refusal_puts_recurrent_layers_back_too(tiny):
    model, tokens = tiny("lfm2"), random_tokens(11)[None]
    cache = KVCache(model.config, capacity=12)
    model(tokens[:, :10], cache=cache)
    with pytest.raises(ValueError, match="capacity"):
        model(tokens, cache=cache)
    logits = model(tokens[:, 10:], cache=cache).logits
    assert relative_error(logits, model(tokens).logits[:, 10:]) < 2e-3


def test_only_a_forward_pass_is_undone(tiny):
    cache, data = KVCache(tiny("qwen2").config), normal((1, 2, 71, 16), 0)
    cache.get_mask_sizes(1, 0)
    for _ in range(2):
        cache.update(data, data, 0)
    with pytest.raises(ValueError, match="NaN"):
        cache.update(data * torch.nan, data, 1)
    cache.crop(103)
    assert cache.read(0)[0].shape[2] == 39


def test_padding_cannot_be_overwritten(tiny):
    cache, data = KVCache(tiny().config), normal((2, 2, 1, 16), 0)
    tiny()(**padded_batch(9, 5), cache=cache)
    with pytest.raises(ValueError, match="position 3 of sequence 1 is padding"):
        cache.overwrite(data, data, 0, start=3)


def test_a_repeated_token_widens_nothing(tiny):
    cache = KVCache(tiny().config)
    tiny()(torch.ones(1, 100, dtype=torch.long), cache=cache)
    assert cache.memory_usage()["key_bits"] == [4, 4]


def test_a_model_with_its_own_attention_refuses_ours():
    config = transformers.BloomConfig(vocab_size=400)
    model = transformers.AutoModel.from_config(config, attn_implementation="halfbyte")
    with pytest.raises(ValueError, match="BloomConfig"):
        model(random_tokens(4)[None])


def test_a_compiled_model_decodes_with_a_warning(tiny):
    model, tokens = tiny(), random_tokens(9)[None]
    with pytest.warns(UserWarning, match="torch.compile"):
        logits = torch.compile(model, backend="eager")(tokens, cache=KVCache(model.config)).logits
    assert relative_error(logits, model(tokens).logits) < 2e-3


def test_a_mask_with_biases_is_honoured_with_a_warning(tiny):
    model, tokens, mask = tiny(), random_tokens(9)[None], normal((1, 1, 9, 9), 0)
    with pytest.warns(UserWarning, match="decodes the cache"):
        logits = model(tokens, mask, cache=KVCache(model.config)).logits
    assert relative_error(logits, tiny("llama", "eager")(tokens, mask).logits) < 2e-3


def test_keys_with_a_large_bias_are_kept_wider_and_reported(tmp_path):
    folder = save_model(tmp_path, "qwen2")
    edit_tensors(folder, lambda all: all["model.layers.1.self_attn.k_proj.bias"][::16].add_(600))
    model, tokens = load(folder, attn_implementation="halfbyte"), random_tokens(200)[None]
    cache, narrow = KVCache(model.config), KVCache(model.config, widen_keys=False)
    expected = model(tokens).logits
    wide_error, narrow_error = (
        relative_error(model(tokens, cache=pages).logits, expected) for pages in [cache, narrow]
    )
    assert wide_error < narrow_error
    usage = cache.memory_usage()
    assert (usage["key_bits"], narrow.memory_usage()["key_bits"]) == ([4, 16], [4, 4])
    assert usage == kv.estimate(model.config, 200, bits=(usage["key_bits"], usage["value_bits"]))
    options = ["--depth", 100, "--tokens", 1, "--prompt-tokens", 1, "--format", "none"]
    assert "1 of the layers" in halfbyte("bench", folder, *options).stderr


def test_the_command_line_takes_widths(tmp_path):
    folder = save_model(tmp_path, "qwen2", **MODELS["qwen2"])
    config = transformers.AutoConfig.from_pretrained(folder)
    lengths = ["--depth", 200, "--tokens", 150, "--prompt-tokens", 8, "--repetitions", 2]
    for option, bits in [([], (8, 4)), (["--kv", "16"], 16), (["--kv", "4"], 4)]:
        [result] = results("bench", folder, *lengths, *option)
        assert result["kv_bytes"] == kv.estimate(config, 350, bits=bits)["nbytes"]
    command = ["eval", folder, "--text", ENGLISH, "--format", "none", "--windows", 1]
    plain, eight, four = (
        results(*command, *option)[0]["kl"] for option in [[], ["--kv", 8], ["--kv", 4]]
    )
    assert 0 == plain < eight < four / 50
    command = ["run", folder, ENGLISH.read_text()[:600], "--raw", "--max-tokens", 60]
    widths = [[], ["--kv", "8,4"], ["--kv", 16]]
    default, usual, plain = (results(*command, *bits)[0] for bits in widths)
    assert untimed(default) == untimed(usual) != untimed(plain)
    for bad in ["5", "4,4,4", "4,"]:
        assert "16, 8 or 4" in halfbyte("run", folder, "Hi", "--kv", bad, code=2).stderr


def test_a_real_model_loses_little_and_alike_on_both_fronts(tmp_path):
    model = load(SMOL, attn_implementation="halfbyte", dtype=torch.float32)
    tokens, cache = english_tokens(SMOL, 384), KVCache(model.config)
    ours = kl(model(tokens[None]).logits[0], model(tokens[None], cache=cache).logits[0]).mean()
    assert ours < 0.008
    assert cache.memory_usage() == kv.estimate(model.config, 384)
    assert all(kv.estimate(model.config, n)["ratio"] > 3.2 for n in [4096, 4097, 4127, 4128])

    (text := tmp_path / "text").write_text(" ".join(ENGLISH.read_text().split()))
    options = ["--format", "none", "--kv", 4, "--context", 384, "--windows", 1]
    assert results("eval", SMOL, "--text", text, *options)[0]["kl"] == pytest.approx(ours, rel=0.25)


def test_a_second_thread_is_refused_during_a_pass_and_welcome_after_it(llama):
    def elsewhere():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(model, tokens, cache=cache).exception()

    model, tokens, errors = load(llama), random_tokens(9)[None], []
    cache = KVCache(model.config)
    with model.model.layers[1].register_forward_pre_hook(lambda *_: errors.append(elsewhere())):
        model(tokens, cache=cache)
    assert "give each thread its own" in str(*errors)
    assert elsewhere() is None
    assert cache.get_seq_length() == 18


def test_two_of_torchs_threads_attend_as_one_does(llama):
    model, tokens = load(llama, attn_implementation="halfbyte"), random_tokens(200)
    found, threads = [], torch.get_num_threads()
    try:
        for count in [1, 2]:
            torch.set_num_threads(count)
            cache = KVCache(model.config)
            found.append([model(part[None], cache=cache).logits for part in tokens.split(199)])
    finally:
        torch.set_num_threads(threads)
    assert max(map(relative_error, *found)) < 0.01
