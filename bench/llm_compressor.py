"""Has llm-compressor quantize a model's weights to NVFP4. calibration.py runs and judges it.

It needs an environment of its own, since it pins older versions of torch and transformers.
"""

import argparse
from pathlib import Path
from typing import Any

from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT = 512
METHODS = {"gptq": GPTQModifier, "autoround": AutoRoundModifier}


def windows(tokenizer: Any, text: str) -> Any:
    tokens = tokenizer(text, add_special_tokens=False).input_ids
    starts = range(0, len(tokens) - CONTEXT + 1, CONTEXT)
    rows = [tokens[start : start + CONTEXT] for start in starts]
    return Dataset.from_dict({"input_ids": rows, "attention_mask": [[1] * CONTEXT] * len(rows)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("model")
    parser.add_argument("sample", type=Path, help="text, all of which is used")
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    sample = windows(tokenizer, options.sample.read_text())
    oneshot(
        model=model,
        dataset=sample,
        recipe=METHODS[options.method](targets="Linear", scheme="NVFP4A16", ignore=["lm_head"]),
        max_seq_length=CONTEXT,
        num_calibration_samples=len(sample),
        shuffle_calibration_samples=False,
    )
    model.save_pretrained(options.output, save_compressed=True)
    tokenizer.save_pretrained(options.output)


if __name__ == "__main__":
    main()
