"""Has llama.cpp, and ModelOpt if it is installed, read what halfbyte writes.

It needs llama-completion, llama-tokenize, llama-perplexity and llama-quantize, and exits with 1 if
a check fails. The small random models come from the tests.
"""

import argparse
import ast
import importlib.util
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy
import torch
from harness import ROOT, SMALL, WORK, halfbyte, output, print_table
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TokenizersBackend

sys.path.insert(0, str(ROOT / "tests"))
import support

GPT2 = "openai-community/gpt2"
PROMPT = "The capital of France is"
CONTEXT = 512
# The positions whose predictions llama-perplexity saves.
SCORED = slice(CONTEXT // 2, -1)
AWKWARD = "It's  1234.5 naïve 🦀\n\n\tdef f(x):\n    return  42 <|endoftext|> 北京"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
FAMILIES: dict[str, tuple[str, dict[str, object]]] = {
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, llama3 RoPE": ("llama", {"rope_parameters": LLAMA3}),
    "llama, linear RoPE": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "gpt2": ("gpt2", {}),
}
failures: list[str] = []


def check(name: str, passes: bool, figure: object) -> list[object]:
    failures.extend([] if passes else [name])
    return [name, figure, "ok" if passes else "FAILED"]


def gguf(model: object, format: str, *flags: object) -> Path:
    halfbyte(
        "quantize", model, "-o", file := WORK / "served.gguf", "--force", "--format", format, *flags
    )
    return file


def same_tokens(tools: Path, file: Path, model: object, text: str) -> bool:
    (prompt := WORK / "prompt.txt").write_text(text)
    ids = output(tools / "llama-tokenize", "-m", file, "-f", prompt, "--ids", "--no-escape")
    # This class keeps every step of tokenizer.json, where the model's own may drop one.
    return bool(ast.literal_eval(ids) == TokenizersBackend.from_pretrained(model)(text).input_ids)


def perplexity(tools: Path, file: Path, text: Path, chunks: int, *flags: object) -> str:
    options = ["-m", file, "-f", text, "-c", CONTEXT, "--chunks", chunks, *flags]
    command = [str(part) for part in [tools / "llama-perplexity", *options]]
    return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)


def log_probabilities(tools: Path, file: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """A context of English tokens, and what a small model in llama.cpp predicts at `SCORED`."""
    saved = WORK / "logits"
    perplexity(tools, file, support.ENGLISH, 1, "--save-all-logits", saved, "--threads", 1)
    # After a header and the tokens, each row holds a step, an offset and 16-bit codes.
    tokens = torch.tensor(numpy.fromfile(saved, numpy.int32, CONTEXT, offset=20)).long()
    rows = torch.tensor(numpy.fromfile(saved, numpy.uint16, offset=20 + 4 * CONTEXT))
    rows = rows.view(-1, 4 + support.VOCABULARY)
    step, offset = rows[:, :4].contiguous().view(torch.float32).T[..., None]
    return tokens, rows[:, 4:].float() * step + offset


def real_models(tools: Path, text: Path) -> Iterator[list[object]]:
    for model, format in [(SMALL, "q4_0"), (SMALL, "q8_0"), (SMALL, "nvfp4"), (GPT2, "q8_0")]:
        file = gguf(model, format)
        name = f"{Path(model).name} {format}"
        yield check(
            f"{name}: ids", same_tokens(tools, file, model, text.read_text()[:3000] + AWKWARD), ""
        )
        options = ["-p", PROMPT, "-n", 12, "--temp", 0, "-no-cnv"]
        answer = output(tools / "llama-completion", "-m", file, *options).strip()
        yield check(
            f"{name}: text", "Paris" in answer or model == GPT2 and "French" in answer, repr(answer)
        )


def random_models(tools: Path) -> Iterator[list[object]]:
    """llama.cpp's log-probabilities beside those of the same weights in transformers."""
    for name, (kind, settings) in FAMILIES.items():
        widths = {} if kind == "gpt2" else {"intermediate_size": 128}
        folder = support.save_model(WORK / f"random-{kind}", kind, **widths, **settings)
        format = "nvfp4"
        dense = WORK / "dense"
        halfbyte(
            "quantize", folder, "-o", dense, "--force", "--format", format, "--layout", "dense"
        )
        tokens, found = log_probabilities(tools, file := gguf(folder, format))
        model = AutoModelForCausalLM.from_pretrained(dense, dtype=torch.float32)
        distance = support.kl(support.their_logits(model, tokens)[SCORED], found).mean()
        agrees = same_tokens(tools, file, folder, AWKWARD)
        yield check(f"{name}, {format}: ids and KL", agrees and distance < 0.01, f"{distance:.4f}")


def quality(tools: Path, reference: Path, text: Path, calibration: Path) -> Iterator[list[object]]:
    base, theirs = WORK / "base.kld", WORK / "theirs.gguf"
    perplexity(tools, reference, text, 8, "--kl-divergence-base", base)
    output(tools / "llama-quantize", reference, theirs, "Q4_0")
    ours = gguf(SMALL, "q4_0", "--calibrate", calibration)
    for name, file, limit in [("llama-quantize Q4_0", theirs, 1), ("q4_0 calibrated", ours, 0.09)]:
        report = perplexity(tools, file, text, 8, "--kl-divergence-base", base, "--kl-divergence")
        distance = float(re.findall(r"Mean +KLD: +([\d.]+)", report)[0])
        yield check(f"{name}: KL", distance <= limit, f"{distance:.4f}")


def modelopt() -> Iterator[list[object]]:
    if importlib.util.find_spec("modelopt") is None:
        yield ["ModelOpt", "not installed", "not run"]
        return
    # ModelOpt 0.49 imports names that torch 2.16 has dropped.
    torch.jit.__dict__.setdefault("script", lambda function: function)
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    halfbyte("quantize", SMALL, "-o", WORK / "modelopt", "--force", "--layout", "modelopt")
    halfbyte("convert", WORK / "modelopt", "-o", WORK / "dense", "--force", "--layout", "dense")
    packed, dense = (load_file(WORK / name / "model.safetensors") for name in ["modelopt", "dense"])
    equal = []
    for name in (name for name in dense if f"{name}_scale_2" in packed):
        scales = {"scale": packed[f"{name}_scale"], "double_scale": packed[f"{name}_scale_2"]}
        tensor = NVFP4QTensor(dense[name].shape, torch.bfloat16, packed[name])
        equal.append(tensor.dequantize(block_sizes={-1: 16}, **scales).equal(dense[name]))
    yield check("ModelOpt's dequantizer", any(equal) and all(equal), f"{sum(equal)} layers equal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ["tools", "test", "calibration"]:
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--reference", type=Path, help=f"{SMALL} as an F16 GGUF, to measure KL")
    options = parser.parse_args()
    header = ["Check", "Found", "Verdict"]
    torch.set_grad_enabled(False)
    print_table(header, random_models(options.tools))
    print_table(header, real_models(options.tools, options.test))
    print_table(header, modelopt())
    if options.reference:
        print_table(
            header,
            quality(options.tools, options.reference.resolve(), options.test, options.calibration),
        )
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
