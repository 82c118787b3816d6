"""The key-value cache's memory, and its speed in transformers."""

import copy
import statistics
from functools import partial

import torch
from harness import SMALL, cost, halfbyte, program, quantized
from transformers import AutoModelForCausalLM, DynamicCache

from halfbyte import KVCache
from speed.inference import DEPTH
from speed.setup import Rows, Setup, seconds

NEW_TOKENS = 32


def cache_memory(_: Setup) -> Rows:
    yield ["Bits", "Reported", "Times smaller than fp16", "Growth of the process"]
    for bits in [4, 8, 16]:
        command = ["bench", quantized(SMALL), "--kv", bits, "--prompt-tokens", 256]
        command += ["--repetitions", 1, "--tokens", 1]
        deep = [*command, "--depth", DEPTH - 1]
        # Both runs have the working memory of a full batch, and one keeps nothing in its cache.
        growth = cost(program(), *deep)[1] - cost(program(), *command)[1]
        result = halfbyte(*deep)
        used = result["kv_bytes"] / 1e6
        ratio = result["kv_fp16_bytes"] / result["kv_bytes"]
        yield [str(bits), f"{used:.1f} MB", f"{ratio:.2f}", f"{growth:.1f} MB"]


@torch.no_grad()
def cache_in_transformers(setup: Setup) -> Rows:
    yield ["Tokens/s", "Prefill", "Decode"]
    model = AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    tokens = torch.randint(model.config.vocab_size, (1, DEPTH + 1))
    cases = {
        "`DynamicCache`, SDPA": ("sdpa", DynamicCache(config=model.config)),
        "`KVCache`, halfbyte attention": ("halfbyte", KVCache(model.config)),
        "`KVCache`, SDPA": ("sdpa", KVCache(model.config)),
    }
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    times: dict[str, list[tuple[float, float]]] = {label: [] for label in cases}
    for _ in range(setup.rounds):
        for label, (attention, empty) in cases.items():
            model.set_attn_implementation(attention)
            cache = copy.deepcopy(empty)
            fill = partial(model, tokens[:, :DEPTH], cache=cache, logits_to_keep=1)
            generate = partial(model.generate, tokens, cache=cache, **options)
            times[label].append((seconds(fill), seconds(generate)))
    for label, pairs in times.items():
        prefill, decode = map(statistics.median, zip(*pairs, strict=True))
        yield [label, f"{DEPTH / prefill:.0f}", f"{NEW_TOKENS / decode:.1f}"]
