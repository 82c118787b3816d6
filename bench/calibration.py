"""KL from f32 of calibrated checkpoints as transformers decodes them, with time and memory.

Calibration reads CALIBRATION.txt. Each checkpoint is then judged on TEST.txt, on Python's own
argparse.py, and on chats that another model wrote. Needs GNU time.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from harness import SMALL, WORK, cost, halfbyte, print_table, program
from transformers import AutoModelForCausalLM, AutoTokenizer, CompressedTensorsConfig

CONTEXT, WRITER = 512, "HuggingFaceTB/SmolLM2-360M-Instruct"
SUBJECTS = """how vaccines work; a three-day trip to Lisbon; saving for a house; baking bread
without yeast; asking for a pay rise; why the Roman Empire fell; training a puppy; learning the
guitar; sleeping better; repairing a bicycle; black holes; a wedding speech; growing tomatoes;
solving 3x + 7 = 22; choosing a laptop; the rules of chess; running a marathon; renting a flat"""


def chats() -> str:
    cached, tokenizer = WORK / "chats.txt", AutoTokenizer.from_pretrained(WRITER)
    if not cached.exists():
        texts, options = [], ["--format", "int6", "--temperature", 0.8, "--max-tokens", 260]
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
        "self": ["--self-calibrate"],
        "mixed": ["--calibrate", text, "--self-calibrate"],
        "high": ["--self-calibrate", "--effort", "high"],
        "w4a4": ["--calibrate", text, "--activations"],
        "w4a4-high": ["--calibrate", text, "--activations", "--effort", "high"],
        "nf4": ["--calibrate", text, "--format", "nf4"],
        "int4": ["--calibrate", text, *int4],
    }


def quantize(model: str, folder: Path, flags: list[object]) -> list[str]:
    """The seconds and the peak megabytes."""
    return [f"{x:.0f}" for x in cost(program(), "quantize", model, "-o", folder, "--force", *flags)]


def load(name: str, folder: Path) -> Any:
    """W4A4 runs in compressed-tensors' simulation, which needs bf16."""
    if name.startswith("w4a4"):
        return AutoModelForCausalLM.from_pretrained(folder)
    options = (
        {} if name == "nf4" else {"quantization_config": CompressedTensorsConfig(dequantize=True)}
    )
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", **options
    )


def rows(options: argparse.Namespace) -> Iterator[list[str]]:
    tokenizer, len_ = AutoTokenizer.from_pretrained(options.model), options.windows * CONTEXT
    texts = [options.test.read_text(), Path(argparse.__file__).read_text(), chats()]
    tokens = (tokenizer(text[: 16 * len_], add_special_tokens=False).input_ids for text in texts)
    windows = [torch.tensor(own[:len_]).view(options.windows, 1, CONTEXT) for own in tokens]
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    references = [[model(window).logits.log_softmax(-1) for window in own] for own in windows]
    for name in options.recipes:
        folder = WORK / f"{Path(options.model).name}-{name}"
        spent = quantize(options.model, folder, recipes(options.calibration.resolve())[name])
        model, figures = load(name, folder), []
        for own, expected in zip(windows, references, strict=True):
            found = (model(window).logits.float().log_softmax(-1) for window in own)
            total = sum((p.exp() * (p - q)).sum() for p, q in zip(expected, found, strict=True))
            figures.append(f"{total / len_:.4f}")
        yield [name, *figures, *spent]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", type=Path)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--recipes", nargs="+", choices=recipes(Path()), default=recipes(Path()))
    torch.set_grad_enabled(False)
    WORK.mkdir(parents=True, exist_ok=True)
    print_table(["Recipe", "Test", "Code", "Chat", "Seconds", "Peak MB"], rows(parser.parse_args()))


if __name__ == "__main__":
    main()
