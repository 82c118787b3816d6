"""The cache on a GPU, against the Rust core."""

import copy

import pytest
import torch
import transformers
from support import on_a_gpu
from training import normal, relative_error

from halfbyte import KVCache, kv
from halfbyte.kv._attention import attention

pytestmark = on_a_gpu


@pytest.mark.parametrize(
    ("size", "window", "options"),
    [
        (64, None, {}),
        (128, None, {"bits": (8, 4)}),
        (256, None, {"bits": 8}),
        (48, 150, {"bits": (8, 4)}),
        (16, 40, {"bits": (16, 8)}),
        (32, None, {"bits": (4, 16)}),
        (20, 40, {"keys": kv.Scheme("token"), "values": kv.Scheme("channel", symmetric=True)}),
    ],
)
def test_caches_follow_the_core(size, window, options):
    config = transformers.MistralConfig(num_hidden_layers=1, head_dim=size, sliding_window=window)
    padding, runs = torch.tensor([0, 70]).view(2, 1, 1, 1), []

    def feed(cache, start, end):
        pair = cache.update(keys[:, :, start:end], values[:, :, start:end], 0)
        held, asking = torch.arange(end - pair[0].shape[2], end), torch.arange(start, end)[:, None]
        mask = (held <= asking) & (held > asking - (window or end)) & (held >= padding)
        extras = {"softcap": 3.0, "s_aux": torch.arange(4.0).to(device)} if window else {}
        module = type("Attention", (), {"num_key_value_groups": 2})
        return attention(module, query[:, :, start:end], *pair, mask.to(device), **extras)[0]

    for device in ["cpu", "cuda"]:
        keys, values = normal((2, 2, 2, 420, size), 0).to(device)
        query = normal((2, 4, 420, size), 1).to(device)
        feed(cache := KVCache(config, **options), 0, 200)
        feed(cache, 200, 340)
        found = [feed(cache, token, token + 1) for token in range(340, 410)]
        found += [feed(copy.deepcopy(cache), 410, 411), *cache.read(0)]
        cache.crop(-20 if window else -100)
        start = cache.get_seq_length() - (10 if window else 150)
        cache.overwrite(values[:, :, :5], keys[:, :, :5], 0, start)
        cache.reorder_cache(torch.tensor([1, 1, 0]))
        runs.append([*found, *cache.read(0)])
    for expected, found in zip(*runs, strict=True):
        assert relative_error(found.cpu(), expected) < 0.01


@pytest.mark.parametrize(
    ("heads", "group", "tokens", "size"), [(8, 4, 30_000, 128), (1, 11, 4_300_000, 16)]
)
def test_long_attention_is_that_of_the_decoded_cache(launches, heads, group, tokens, size):
    torch.manual_seed(0)
    keys, values = torch.randn(2, 1, heads, tokens, size, dtype=torch.bfloat16, device="cuda")
    query = 3 * torch.randn(1, heads * group, 1, size, device="cuda")
    cache = KVCache(transformers.LlamaConfig(num_hidden_layers=1), widen_keys=False)
    cache.update(keys, values, 0)
    pair = cache.update(keys[:, :, :1], values[:, :, :1], 0)
    found = attention(torch.nn.Module(), query, *pair, None)[0]
    held_keys, held_values = (part.float() for part in cache.read(0))
    assert relative_error(held_values[:, :, :tokens], values) < 0.15
    scores = query.view(1, heads, group, size) @ held_keys.mT * size**-0.5
    assert relative_error(found.flatten(), (scores.softmax(-1) @ held_values).flatten()) < 0.01
    assert "attend_in_spans" in launches
