"""Has llm-compressor quantize a model's weights to NVFP4. calibration.py runs and judges it.

It needs an environment of its own, since it pins older versions of torch and transformers.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from auto_round.schemes import QuantizationScheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.autoround import AutoRoundModifier
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT = 512


class WeightOnlyAutoRound(AutoRoundModifier):  # type: ignore[misc]
    """For NVFP4A16, llm-compressor 0.15 names a type that AutoRound lacks."""

    def _mapping_config_to_autoround(self) -> Any:
        return QuantizationScheme(bits=4, group_size=16, sym=True, data_type="nv_fp", act_bits=16)


METHODS: dict[str, Any] = {
    "gptq": GPTQModifier,
    "autoround": WeightOnlyAutoRound,
    # The settings of its own command `auto-round-light`.
    "autoround-light": partial(WeightOnlyAutoRound, iters=50, lr=5e-3),
}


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
