"""KL from f32 of calibrated checkpoints as transformers decodes them, with time and memory.

Calibration reads CALIBRATION.txt. Each checkpoint is then judged on TEST.txt, on Python's own
argparse.py, and on chats that another model wrote. Needs GNU time.

With --peer, `gptq` and the `autoround` recipes are llm-compressor's. Every recipe that reads text
then gets the same windows.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from harness import ROOT, SMALL, WORK, cost, halfbyte, print_table, program
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

CONTEXT, SAMPLE_WINDOWS = 512, 32
WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"
PEER_RECIPES = ["gptq", "autoround", "autoround-light"]
SUBJECTS = """how vaccines work; a three-day trip to Lisbon; saving for a house; baking bread
without yeast; asking for a pay rise; why the Roman Empire fell; training a puppy; learning the
guitar; sleeping better; repairing a bicycle; black holes; a wedding speech; growing tomatoes;
solving 3x + 7 = 22; choosing a laptop; the rules of chess; running a marathon; renting a flat"""


def chats() -> str:
    cached = WORK / "chats.txt"
    tokenizer = AutoTokenizer.from_pretrained(WRITER)
    if not cached.exists():
        texts = []
        options = ["--format", "int6", "--temperature", 0.8, "--max-tokens", 260]
        for subject in " ".join(SUBJECTS.split()).split("; "):
            question = f"Could you help me with {subject}? Please go into detail."
            answer = halfbyte("run", WRITER, question, "--seed", 0, *options)["text"]
            turns = [("user", question), ("assistant", answer)]
            messages = [{"role": role, "content": content} for role, content in turns]
            texts.append(tokenizer.apply_chat_template(messages, tokenize=False))
        cached.write_text("".join(texts))
    return cached.read_text()


def recipes(text: Path) -> dict[str, list[object]]:
    int4 = ["--format", "int4", "--range", "absmax", "--layout", "compressed-tensors"]
    return {
        "standard": ["--scale", "max"],
        "search": [],
        "calibrated": ["--calibrate", text],
        "calibrated-max": ["--calibrate", text, "--scale", "max"],
        "calibrated-high": ["--calibrate", text, "--effort", "high"],
        "self": ["--self-calibrate"],
        "mixed": ["--calibrate", text, "--self-calibrate"],
        "high": ["--self-calibrate", "--effort", "high"],
        "w4a4": ["--calibrate", text, "--activations"],
        "w4a4-high": ["--calibrate", text, "--activations", "--effort", "high"],
        "nf4": ["--calibrate", text, "--format", "nf4"],
        "int4": ["--calibrate", text, *int4],
    }


def shared_sample(tokenizer: Any, source: Path) -> Path:
    """A file that holds just one sample, from all over the source, so that no tool has a choice."""
    tokens = tokenizer(source.read_text(), add_special_tokens=False).input_ids
    stride = len(tokens) // SAMPLE_WINDOWS
    starts = range(0, SAMPLE_WINDOWS * stride, stride)
    # Tokens may merge where pieces meet, so each piece has one to spare.
    pieces = [tokenizer.decode(tokens[start : start + CONTEXT + 1]) for start in starts]
    path = WORK / "sample.txt"
    path.write_text("".join(pieces))
    return path


def quantize(options: argparse.Namespace, name: str, text: Path, folder: Path) -> list[str]:
    """The seconds and the peak megabytes."""
    if name in PEER_RECIPES:
        script = ROOT / "bench" / "llm_compressor.py"
        figures = cost(options.peer, script, name, options.model, text, folder)
    else:
        command = [options.program or program(), "quantize", options.model, "-o", folder]
        figures = cost(*command, "--force", *recipes(text)[name])
    return [f"{figure:.0f}" for figure in figures]


def load(name: str, folder: Path) -> Any:
    """W4A4 runs in compressed-tensors' simulation, which needs bf16."""
    if name.startswith("w4a4"):
        return AutoModelForCausalLM.from_pretrained(folder)
    if (
        json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
        == "halfbyte"
    ):
        # transformers has no layers for some models' experts, so it gets their decoded values.
        halfbyte("convert", folder, "-o", WORK / "decoded", "--layout", "dense", "--force")
        return AutoModelForCausalLM.from_pretrained(WORK / "decoded", dtype=torch.float32)
    options = (
        {} if name == "nf4" else {"quantization_config": CompressedTensorsConfig(dequantize=True)}
    )
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", **options
    )


def rows(options: argparse.Namespace) -> Iterator[list[str]]:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    len_ = options.windows * CONTEXT
    texts = [options.test.read_text(), Path(argparse.__file__).read_text(), chats()]
    tokens = (tokenizer(text[: 16 * len_], add_special_tokens=False).input_ids for text in texts)
    windows = [torch.tensor(ids[:len_]).view(options.windows, 1, CONTEXT) for ids in tokens]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    references = [[model(window).logits.log_softmax(-1) for window in text] for text in windows]
    sample = options.calibration.resolve()
    if options.peer:
        sample = shared_sample(tokenizer, sample)
    for name in options.recipes:
        folder = WORK / f"{Path(options.model).name}-{name}"
        spent = quantize(options, name, sample, folder)
        model = load(name, folder)
        figures = []
        for text, expected in zip(windows, references, strict=True):
            found = (model(window).logits.float().log_softmax(-1) for window in text)
            total = sum((p.exp() * (p - q)).sum() for p, q in zip(expected, found, strict=True))
            figures.append(f"{total / len_:.4f}")
        yield [name, *figures, *spent]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", type=Path)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--windows", type=int, default=8)
    ours = list(recipes(Path()))
    parser.add_argument("--recipes", nargs="+", choices=ours + PEER_RECIPES, default=ours)
    parser.add_argument("--peer", type=Path, help="a Python that has llm-compressor")
    parser.add_argument("--program", type=Path, help="a halfbyte to use, not the release build")
    options = parser.parse_args()
    if set(options.recipes) & set(PEER_RECIPES) and not options.peer:
        parser.error("llm-compressor's recipes need --peer")
    torch.set_grad_enabled(False)
    WORK.mkdir(parents=True, exist_ok=True)
    print_table(["Recipe", "Test", "Code", "Chat", "Seconds", "Peak MB"], rows(options))


if __name__ == "__main__":
    main()
