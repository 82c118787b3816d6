"""The keys that a GGUF file takes from the files beside the weights. bench/gguf_keys.py compares
them with those of llama.cpp's converter."""

import json

import gguf
import pytest
from support import ENGLISH, edit_json, halfbyte, refused, save_model
from tokenizers import Tokenizer, processors

CARD = """---
license: apache-2.0
version: 1.10
language: [en, no]
tags:
\t- small
pipeline_tag: text-generation
base_model: owner/Base-7B-Instruct-v0.2
---
# A model
"""


def exported(folder, *flags):
    file = folder.with_suffix(".gguf")
    notes = halfbyte("quantize", folder, "-o", file, "--force", *(flags or ["--format", "q8_0"]))
    reader = gguf.GGUFReader(file)
    return {key: field.contents() for key, field in reader.fields.items()}, notes.stderr


@pytest.mark.parametrize(
    "saved", [CARD.encode(), CARD.replace("\n", "\r\n").encode("utf-8-sig"), CARD.encode("utf-16")]
)
def test_the_card(saved, llama):
    (llama / "README.md").write_bytes(saved)
    expected = {
        "license": "apache-2.0",
        "version": "1.10",
        "languages": ["en", "no"],
        "tags": ["small", "text-generation"],
        "base_model.count": 1,
        "base_model.0.name": "Base 7B Instruct v0.2",
        "base_model.0.version": "v0.2",
        "base_model.0.repo_url": "https://huggingface.co/owner/Base-7B-Instruct-v0.2",
    }
    fields, _ = exported(llama)
    assert {key: fields[f"general.{key}"] for key in expected} == expected


def test_a_card_that_does_not_parse_gets_a_note(llama):
    (llama / "README.md").write_text("---\nlicense: [mit\n---\n")
    fields, notes = exported(llama)
    assert "general.license" not in fields
    assert "README.md" in notes


def test_the_parts_of_a_name(llama):
    fields, _ = exported(llama.rename(llama.with_name("Tiny-Llama-120K-Chat-v1.1")))
    parts = [fields[f"general.{key}"] for key in ["basename", "size_label", "finetune", "version"]]
    assert parts == ["Tiny-Llama", "120K", "Chat", "v1.1"]


def test_sampling_defaults(llama):
    edit_json(llama / "generation_config.json", temperature=0.5, top_k=20, repetition_penalty=1.25)
    fields, _ = exported(llama)
    found = [fields[f"general.sampling.{key}"] for key in ["temp", "top_k", "penalty_repeat"]]
    assert found == [0.5, 20, 1.25]
    edit_json(llama / "generation_config.json", top_k="many")
    refused("quantize", llama, "-o", llama / "a.gguf", "--format", "q8_0", naming=["top_k"])


def test_an_appended_end_token_and_a_normalizer(llama):
    assert exported(llama)[0]["tokenizer.ggml.add_eos_token"] is False
    tokenizer, end = Tokenizer.from_file(str(llama / "tokenizer.json")), "<|endoftext|>"
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {end}", special_tokens=[(end, 0)])
    tokenizer.save(str(llama / "tokenizer.json"))
    edit_json(llama / "tokenizer.json", normalizer={"type": "NFC"})
    fields, _ = exported(llama)
    assert fields["tokenizer.ggml.add_eos_token"] is fields["tokenizer.ggml.normalizer.nfc"] is True


def test_named_templates_and_pooling(llama):
    for folder in ["additional_chat_templates", "1_Pooling"]:
        (llama / folder).mkdir()
    (llama / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools }}")
    modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
    (llama / "modules.json").write_text(json.dumps(modules))
    (llama / "1_Pooling" / "config.json").write_text('{"pooling_mode_lasttoken": true}')
    fields, _ = exported(llama)
    assert fields["tokenizer.chat_templates"] == ["tool_use"]
    assert fields["tokenizer.chat_template.tool_use"] == "{{ tools }}"
    assert fields["llama.pooling_type"] == gguf.PoolingType.LAST


def test_only_calibrated_inputs_may_be_rounded_to_4_bits(tmp_path):
    model = save_model(tmp_path / "model", intermediate_size=128)
    fields, _ = exported(model, "--format", "nvfp4")
    assert "blk.1.ffn_down.weight" in fields["general.tensor_extra.name"]
    assert fields["general.tensor_extra.prec_a4"] == [False] * 14
    sample = ["--calibrate", ENGLISH, "--calibration-windows", 1]
    fields, _ = exported(model, "--format", "nvfp4", "--activations", *sample)
    assert "general.tensor_extra.prec_a4" not in fields
