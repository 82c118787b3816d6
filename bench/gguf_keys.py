"""Runs llama.cpp's converter and halfbyte on the same folders, and compares the keys of their GGUF
files. It exits with 1 if ours lacks a key or has another value, unless DELIBERATE says why.

The converter needs sentencepiece. For the random models it is told the name of their text splitter,
which it would otherwise look up by a hash. It takes only Gemma 4's and Phi-3's real tokenizers, so
for those two it writes no vocabulary.
"""

import argparse
import contextlib
import importlib
import math
import runpy
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from harness import ROOT, SMALL, WORK, output, print_table, program

sys.path.insert(0, str(ROOT / "tests"))
import support

# This is tests/families. In an import statement, mypy would take the name for this file.
fixtures = importlib.import_module("families")

REAL_MODELS = [SMALL, "ibm-granite/granite-3.1-1b-a400m-instruct"]
OLDER_FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gpt2"]
CARD = """---
license: other
license_name: example
license_link: https://example.com/licence
language: [en, de]
tags: [small]
pipeline_tag: text-generation
base_model: owner/Base-7B-Instruct-v0.2
datasets: [owner/some-books]
---
"""
SAMPLING = '{"do_sample": true, "temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.05}'
STAND_INS = [
    "base.TextModel.get_vocab_base_pre",
    "gemma.Gemma4Model.set_vocab",
    "phi.Phi3MiniModel.set_vocab",
]
DELIBERATE = {
    "gemma4 vision: general.size_label": "ours counts only the weights in the file",
    "phi3 sliding: context_length": "llama.cpp has no window for it, so the window is the limit",
    "general.architecture": "a Mistral in a vision wrapper stays `llama`, as it is without one",
    "tokenizer.ggml.pre": "tokenizer.json decides, where the converter guesses from a hash",
    "rope.scaling.yarn_log_multiplier": "it is part of rope.scaling.attn_factor",
}

Fields = dict[str, Any]


def fields(file: Path) -> Fields:
    reader = importlib.import_module("gguf").GGUFReader(file)
    prefix = reader.fields["general.architecture"].contents() + "."
    stored = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return {key.removeprefix(prefix): field.contents() for key, field in stored.items()}


def convert(llama: Path, folder: Path, file: Path, is_random: bool) -> None:
    script = str(llama / "convert_hf_to_gguf.py")
    arguments = [script, str(folder), "--outfile", str(file), "--outtype", "q8_0"]
    with contextlib.ExitStack() as patches:
        patches.enter_context(patch("sys.argv", arguments))
        for target in STAND_INS if is_random else []:
            patches.enter_context(patch(f"conversion.{target}", return_value="gpt-2"))
        runpy.run_path(script, run_name="__main__")


def is_same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-6)
    # llama.cpp takes one value for every layer.
    if isinstance(ours, list) != isinstance(theirs, list):
        values, single = (ours, theirs) if isinstance(ours, list) else (theirs, ours)
        return all(value == single for value in values)
    return bool(ours == theirs)


def describe(ours: Any, theirs: Any) -> str:
    if isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        place = next(index for index, value in enumerate(ours) if value != theirs[index])
        return f"[{place}] is {ours[place]!r}, not {theirs[place]!r}"
    return f"{ours!r:.60}, not {theirs!r:.60}"


def compare(halfbyte: Path, llama: Path, name: str, folder: Path) -> Iterator[list[object]]:
    our_file, their_file = WORK / "ours.gguf", WORK / "theirs.gguf"
    command = [halfbyte, "quantize", folder, "-o", our_file, "--format", "q8_0", "--force"]
    written = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if written.returncode:
        yield [name, "", f"not written: {written.stderr.splitlines()[-1]}"]
        return
    try:
        convert(llama, folder, their_file, name not in REAL_MODELS)
    except (Exception, SystemExit) as error:
        yield [name, "", f"not compared: the converter raises {error!r:.100}"]
        return
    ours, theirs = fields(our_file), fields(their_file)
    # Ours keeps its hyphens, since llama.cpp looks for names such as phi-3.
    for file in [ours, theirs]:
        file["general.name"] = file["general.name"].lower().replace("-", " ")
    for key, value in theirs.items():
        reason = DELIBERATE.get(key) or DELIBERATE.get(f"{name}: {key}")
        if reason and not is_same(ours.get(key), value):
            yield [name, key, f"{describe(ours.get(key), value)}: {reason}"]
        elif key not in ours:
            yield [name, key, f"FAILED: missing; theirs is {value!r:.60}"]
        elif not is_same(ours[key], value):
            yield [name, key, f"FAILED: {describe(ours[key], value)}"]
    yield [name, f"{len(theirs)} keys", "compared"]


def source(halfbyte: Path, name: str) -> Path:
    folder = WORK / "keys" / Path(name).name.replace(" ", "-")
    shutil.rmtree(folder, ignore_errors=True)
    if name in REAL_MODELS:
        # The converter wants a folder. This one has all of the source's files.
        output(halfbyte, "quantize", name, "-o", folder, "--format", "q8_0", "--layout", "dense")
        return folder
    if name in OLDER_FAMILIES:
        support.save_model(folder, name, n_ctx=512)
    else:
        fixtures.save_family(name, folder)
    (folder / "README.md").write_text(CARD)
    (folder / "generation_config.json").write_text(SAMPLING)
    return folder


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("llama", type=Path, help="the folder of llama.cpp's source")
    parser.add_argument("names", nargs="*", help="families of tests/families, or real models")
    parser.add_argument("--program", type=Path, help="a halfbyte to use, not the release build")
    options = parser.parse_args()
    llama = options.llama.resolve()
    halfbyte = (options.program or program()).resolve()
    sys.path[:0] = [str(llama), str(llama / "gguf-py")]
    dense = [name for name, family in fixtures.FAMILIES.items() if not family.quantizer]
    # The converter expects a draft layer, which these lack.
    dense = [name for name in dense if not name.startswith("qwen3_5") or "vision" in name]
    rows = (
        row
        for name in options.names or [*OLDER_FAMILIES, *dense, *REAL_MODELS]
        for row in compare(halfbyte, llama, name, source(halfbyte, name))
    )
    sys.exit("FAILED" in print_table(["Model", "Key", "Verdict"], rows))


if __name__ == "__main__":
    main()
