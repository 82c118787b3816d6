"""Memory and time of fine-tuning steps, and what an exported adapter keeps of its gain.

Each row of `full` and `qlora` is a process of its own. Needs Linux and glibc.
"""

import argparse
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import peft
import torch
from harness import SMALL, WORK, output, print_table
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import halfbyte

Setup = tuple[Any, torch.optim.Optimizer]
Rows = Iterator[list[str]]
LORA = {"r": 16, "target_modules": "all-linear"}


def full(name: str, optimizer: str, is_chunked: bool) -> Setup:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable()
    if is_chunked:
        halfbyte.nn.chunk_loss(model)
    if optimizer == "adamw":
        return model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    return model, halfbyte.optim.Avalanche4Bit(model, 1e-5, in_backward=optimizer == "backward")


def qlora(name: str, config: Any, is_chunked: bool = False) -> Setup:
    """peft's usual recipe."""
    base = AutoModelForCausalLM.from_pretrained(name, quantization_config=config, device_map="cpu")
    model = peft.get_peft_model(peft.prepare_model_for_kbit_training(base), peft.LoraConfig(**LORA))
    if is_chunked:
        halfbyte.nn.chunk_loss(model)
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)


def bitsandbytes(dtype: torch.dtype) -> Any:
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )


RECIPES: dict[str, dict[str, Callable[[str], Setup]]] = {
    "full": {
        "`AdamW(fused=True)`": lambda name: full(name, "adamw", False),
        "`Avalanche4Bit`": lambda name: full(name, "step", False),
        "With `in_backward` and `chunk_loss`": lambda name: full(name, "backward", True),
    },
    "qlora": {
        "bitsandbytes NF4, f32": lambda name: qlora(name, bitsandbytes(torch.float32)),
        "bitsandbytes NF4, bf16": lambda name: qlora(name, bitsandbytes(torch.bfloat16)),
        "halfbyte NF4": lambda name: qlora(name, halfbyte.HalfbyteConfig("nf4")),
        "With `chunk_loss`": lambda name: qlora(name, halfbyte.HalfbyteConfig("nf4"), True),
    },
}


def resident_mib(field: str) -> float:
    [kilobytes] = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024


def train(model: Any, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    model.train()(batch, labels=batch, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def measure(options: argparse.Namespace) -> None:
    """Prints one recipe's figures. The first step makes the optimizer's state, and is left out."""
    # What the libraries import on first use belongs to the idle process.
    import bitsandbytes  # noqa: F401
    import transformers.models.llama.modeling_llama  # noqa: F401

    _ = halfbyte.optim, halfbyte.nn
    idle = resident_mib("VmRSS")
    model, optimizer = RECIPES[options.task][options.recipe](options.model)
    batch = torch.randint(model.config.vocab_size, (1, options.tokens))
    train(model, optimizer, batch[:, :16])
    Path("/proc/self/clear_refs").write_text("5")
    seconds = []
    for _ in range(options.steps):
        start = time.perf_counter()
        train(model, optimizer, batch)
        seconds.append(time.perf_counter() - start)
    peak = resident_mib("VmHWM")
    print(json.dumps([peak - idle, peak, statistics.median(seconds)]))


def steps(options: argparse.Namespace) -> Rows:
    # Otherwise glibc keeps freed tensors, and the peak depends on their order.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    flags = ["--model", options.model, "--tokens", options.tokens, "--steps", options.steps]
    for recipe in list(RECIPES[options.task])[options.first :]:
        printed = output(sys.executable, __file__, options.task, "--recipe", recipe, *flags)
        above, peak, seconds = json.loads(printed.splitlines()[-1])
        yield [recipe, f"{above:,.0f}", f"{peak:,.0f}", f"{seconds:.1f}"]


def exports(options: argparse.Namespace) -> Rows:
    """Trains an adapter on NVFP4 weights, and judges it on other windows of the same text."""

    @torch.no_grad()
    def loss(model: Any) -> float:
        return statistics.fmean(model.eval()(row, labels=row).loss.item() for row in held_out)

    def row(label: str, model: Any) -> list[str]:
        found = loss(model)
        return [label, f"{found:.3f}", f"{(before - found) / (before - tuned):.0%}"]

    def exported(model: Any, **flags: Any) -> Any:
        halfbyte.export(model, WORK / "exported", layout="halfbyte", force=True, **flags)
        return AutoModelForCausalLM.from_pretrained(WORK / "exported", dtype=torch.float32)

    tokens = AutoTokenizer.from_pretrained(options.model)(options.text.read_text(), verbose=False)
    windows = torch.tensor(tokens.input_ids).unfold(0, 256, 256)[:, None]
    torch.manual_seed(0)
    training = windows[torch.randperm(len(windows) // 2)[:30]]
    held_out = windows[-16:]
    model, optimizer = qlora(options.model, halfbyte.HalfbyteConfig("nvfp4"))
    before = loss(model)
    for batch in training:
        train(model, optimizer, batch)
    tuned = loss(model)
    yield ["Untuned NVFP4", f"{before:.3f}", "0%"]
    yield ["With its adapter", f"{tuned:.3f}", "100%"]
    yield row("`export`", exported(model))
    yield row(
        "`export(calibrate=…)`", exported(model, calibrate=options.text, calibration_windows=8)
    )
    yield row("`merge_and_unload`", model.merge_and_unload())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*RECIPES, "export"])
    parser.add_argument("--text", type=Path, help="what `export` trains on")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--first", type=int, default=0, help="the number of rows to leave out")
    parser.add_argument("--recipe", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.recipe:
        measure(options)
    elif options.task != "export":
        print_table(["Recipe", "MiB above idle", "MiB resident", "Seconds"], steps(options))
    elif options.text:
        print_table(["Model", "Held-out loss", "Gain kept"], exports(options))
    else:
        parser.error("export needs --text")


if __name__ == "__main__":
    main()
