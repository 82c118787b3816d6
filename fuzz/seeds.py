"""Writes the inputs from which each fuzz target starts, and the model that two of them use."""

import gzip
import json
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
import families  # noqa: E402
import support  # noqa: E402

CORPUS = ROOT / "fuzz" / "corpus"
CARD = """---
license: mit
language: [en, no]
base_model: owner/Base-7b1-Instruct-v0.2
datasets:
  - name: Books
    version: 1.10
---
"""
ROWS = [
    {"text": 'a "b" é'},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}], "tools": []},
    {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]},
    {"instruction": "a", "input": "b", "output": "c"},
]
HEADERS = ['</a?page=2>; rel="next"', '"api";r=0;t=5', "bytes 1-2/3", "//b.test/c"]


def checkpoints() -> list[bytes]:
    seeds = []
    for fixture in sorted((ROOT / "crates/halfbyte-model/tests/fixtures").iterdir()):
        file = (fixture / "model.safetensors").read_bytes()
        end = 8 + int.from_bytes(file[:8], "little")
        seeds.append(b"\0".join([(fixture / "config.json").read_bytes(), file[8:end], file[end:]]))
    # Without its tensors, a family's config is still read in full.
    header = b'{"a":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}}'
    for family in families.FAMILIES.values():
        config = json.dumps(families.COMMON | family.config).encode()
        seeds.append(b"\0".join([config, header, bytes(4)]))
    return seeds


def data_sets() -> list[bytes]:
    texts = ["one\r\ntwo é", json.dumps(ROWS, indent=1), "\n".join(map(json.dumps, ROWS))]
    encoded = [text.encode(encoding) for text in texts for encoding in ["utf-8", "utf-16"]]
    return [*encoded, gzip.compress(encoded[-2])]


def metadata() -> list[bytes]:
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    model = support.save_model(CORPUS / "model", **sizes)
    (model / "README.md").write_text(CARD)
    support.edit_json(model / "generation_config.json", do_sample=True, top_p=0.9, top_k=5)
    files = [file for file in sorted(model.iterdir()) if file.suffix != ".safetensors"]
    return [file.name.encode() + b"\n" + file.read_bytes() for file in files]


def gguf_files() -> list[bytes]:
    """Of the model that `metadata` has saved."""
    file, seeds = CORPUS / "model.gguf", []
    for format in ["q4_0", "iq4_nl", "q5_1", "mxfp4"]:
        support.halfbyte("quantize", CORPUS / "model", "-o", file, "--format", format, "--force")
        seeds.append(file.read_bytes())
    return seeds


def main() -> None:
    headers = [f"http://a.test/b?c\n{value}".encode() for value in HEADERS]
    targets = {
        "checkpoint": checkpoints(),
        "dataset": data_sets(),
        "hub_headers": headers,
        "metadata": metadata(),
        "gguf": gguf_files(),
    }
    for target, seeds in targets.items():
        (CORPUS / target).mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(seeds):
            (CORPUS / target / f"seed-{index}").write_bytes(seed)


if __name__ == "__main__":
    main()
