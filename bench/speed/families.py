"""A mixture of experts and a gated delta net beside llama.cpp's Q4_0.

Run it from bench/ as `python -m speed.families TOOLS`. It needs llama-bench and llama-quantize.
"""

import argparse
import json
import math
import struct
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from harness import ROOT, WORK, print_table

from speed import llama_cpp
from speed.inference import NEW_TOKENS, PROMPT_TOKENS, decode_rate, prefill_rate
from speed.setup import Rows, Setup, medians, ratio

sys.path.insert(0, str(ROOT / "tests"))
import support

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# The text model of Qwen/Qwen3.5-0.8B.
QWEN3_5 = {
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "full_attention_interval": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}


def random_qwen() -> Path:
    folder = WORK / "random" / "Qwen3.5-0.8B"
    weights = folder / "model.safetensors"
    if weights.exists():
        return folder
    config = transformers.AutoConfig.for_model("qwen3_5_text", dtype="bfloat16", **QWEN3_5)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    support.small_tokenizer().save_pretrained(folder)
    unfinished = WORK / "unfinished.safetensors"
    write_random({name: tensor.shape for name, tensor in model.named_parameters()}, unfinished)
    unfinished.rename(weights)
    return folder


def write_random(shapes: dict[str, torch.Size], path: Path) -> None:
    """Writes a safetensors file in bf16, with one tensor in memory at a time."""
    header = {}
    start = 0
    for name, shape in shapes.items():
        end = start + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": [start, end]}
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            values = torch.empty(shape, dtype=torch.bfloat16).normal_(mean_of(name), 0.02)
            values.view(torch.uint8).numpy().tofile(file)


def mean_of(name: str) -> float:
    # The delta net's norm has plain gains, and the other norms have gains of 1 + w.
    if name.endswith("linear_attn.norm.weight"):
        return 1.0
    # A state that decays fast would time denormal numbers.
    return -3.0 if name.endswith("A_log") else 0.0


def families(setup: Setup) -> Rows:
    yield ["Tokens/s", "halfbyte NVFP4", "llama.cpp Q4_0", "Ratio"]
    models = {"Granite 3.1 1B-A400M": GRANITE, "Qwen3.5-0.8B, random weights,": str(random_qwen())}
    for label, model in models.items():
        file = llama_cpp.requantized(model, setup.tools)
        peer = partial(llama_cpp.file_rate, setup, file, "-fa", "0,1")
        measures: dict[str, Callable[[], float]] = {
            "prefill": partial(prefill_rate, setup, model),
            "their prefill": partial(peer, "-p", PROMPT_TOKENS, "-n", 0),
            "decode": partial(decode_rate, setup, model),
            "their decode": partial(peer, "-p", 0, "-n", NEW_TOKENS),
        }
        rates = medians(measures, setup.rounds)
        for phase in ["prefill", "decode"]:
            ours = rates[phase]
            theirs = rates[f"their {phase}"]
            yield [f"{label} {phase}", f"{ours:.1f}", f"{theirs:.1f}", ratio(ours / theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    WORK.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    rows = families(Setup(options.tools.resolve(), options.threads, options.rounds))
    print_table(next(rows), rows)


if __name__ == "__main__":
    main()
