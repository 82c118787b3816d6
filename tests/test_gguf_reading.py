"""GGUF files as sources. bench/mixes.py reads llama.cpp's own."""

import random
import struct

import gguf
import numpy
import pytest
import torch
from families import FAMILIES, load_family, save_family
from support import (
    ENGLISH,
    SMOL,
    contents,
    halfbyte,
    kl,
    our_logits,
    random_tokens,
    refused,
    results,
    save_model,
    their_logits,
)
from test_tokenizer import CHATS, TEXTS, our_tokens, save_pieces

TOKENS = random_tokens(90)
# llama.cpp has no keys for the settings of the first two, and the others differ only in storage.
LEFT_OUT = ["llama yarn", "dense layers", "fp8", "apart", "gemma3 vision", "phi3 sliding"]
NAMES = [name for name in FAMILIES if not any(part in name for part in LEFT_OUT)]
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def exported(folder, format="q8_0", *flags):
    file = folder.with_suffix(".gguf")
    halfbyte("quantize", folder, "-o", file, "--format", format, "--force", *flags)
    return file


def rewritten(file, target, keys=None, tensors=None, **options):
    """A copy by gguf's own writer. `tensors` maps a name and values to new ones and their type."""
    reader = gguf.GGUFReader(file)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents(), **options)
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            value = (keys or {}).get(key, field.contents())
            writer.add_key_value(key, value, field.types[0], field.types[-1])
    for tensor in reader.tensors:
        kept = (tensor.name, tensor.data, tensor.tensor_type)
        name, data, kind = tensors(*kept) if tensors else kept
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.mark.parametrize("name", NAMES)
def test_every_family_computes_as_its_source_does(name, out):
    folder = save_family(name, out)
    found = our_logits(exported(folder), TOKENS, "stored")
    # A gain that was stored as 1 + w may differ in its last bit, and so move a rounding.
    assert kl(our_logits(folder, TOKENS, "q8_0"), found).median() < 1e-3


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {}),
        ("qwen2", {}),
        ("llama", {"attention_bias": True, "tie_word_embeddings": True}),
        ("llama", {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 8192}}),
    ],
)
@pytest.mark.parametrize("format", ["q4_0", "nvfp4", "mxfp4"])
def test_codes_are_kept(kind, settings, format, out):
    widths = {} if kind == "gpt2" else {"intermediate_size": 128}
    folder = save_model(out, kind, **widths, **settings)
    file = exported(folder, format)
    assert torch.equal(our_logits(file, TOKENS, "stored"), our_logits(folder, TOKENS, format))
    halfbyte("convert", file, "-o", again := out / "again.gguf")
    pairs = zip(gguf.GGUFReader(file).tensors, gguf.GGUFReader(again).tensors, strict=True)
    assert all(numpy.array_equal(first.data, second.data) for first, second in pairs)


@pytest.mark.parametrize("name", ["gemma4 mixture", "gpt_oss", "qwen3_5_moe vision"])
def test_transformers_loads_a_conversion(name, tmp_path, out):
    file = exported(save_family(name, tmp_path / "model"), "nvfp4")
    halfbyte("convert", file, "-o", out, "--layout", "dense")
    [found] = results("inspect", file)
    assert (found["layout"], found["faults"]) == ("gguf", [])
    model = load_family(out) if "qwen" not in name else None
    expected = their_logits(model, TOKENS) if model else our_logits(out, TOKENS)
    assert kl(expected, our_logits(file, TOKENS, "stored")).median() < 0.01


def test_an_f16_file_is_an_original_and_may_be_split(llama, tmp_path, out):
    def widen(name, data, kind):
        values = gguf.dequantize(data, kind)
        return name, values.astype(numpy.float16) if values.ndim > 1 else values, None

    file = exported(llama)
    wide = rewritten(file, tmp_path / "wide.gguf", tensors=widen)
    [quality] = results("eval", file, "--against", wide, "--text", ENGLISH, "--windows", 1)
    assert quality["kl"] < 0.01
    assert results("quantize", wide, "-o", out)[0]["layers"] == 14
    rewritten(wide, tmp_path / "part.gguf", split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("part-*.gguf"))
    halfbyte("quantize", second, "-o", tmp_path / "joined")
    assert contents(tmp_path / "joined") == contents(out)
    third.unlink()
    refused("run", first, "Hi", naming=[third.name])
    refused("run", first.rename(tmp_path / "lone.gguf"), "Hi", naming=["split.count"])
    refused("convert", file, "-o", file, "--force", naming=["source"])


def test_a_real_tokenizer_and_template_come_back(tmp_path):
    halfbyte("quantize", SMOL, "-o", file := tmp_path / "a.gguf", "--format", "q8_0")
    assert our_tokens(file, [*TEXTS, *CHATS]) == our_tokens(SMOL, [*TEXTS, *CHATS])
    answer = halfbyte("run", file, "What is the capital of France?", "--temperature", 0).stdout
    assert "Paris" in answer


def test_sentencepiece_comes_back_from_its_scores(tmp_path):
    model = save_model(tmp_path / "model", vocab_size=640)
    save_pieces(model)
    (model / "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
    texts = ["Licensed under the Apache License", " the Work, 日本語 </s> and  any"]
    assert our_tokens(exported(model), texts) == our_tokens(model, texts)


@pytest.mark.parametrize(
    ("keys", "rename", "words"),
    [
        ({"llama.attention.value_length": 8}, None, "llama.attention.value_length"),
        ({"llama.feed_forward_length": 64}, None, "blk.0.ffn_gate.weight"),
        ({}, "blk.1.attn_q.weight", "missing"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(keys, rename, words, llama, tmp_path):
    def change(name, data, kind):
        return "other.weight" if name == rename else name, data, kind

    file = rewritten(exported(llama), tmp_path / "b.gguf", keys, change)
    refused("run", file, "Hi", naming=[file, words])


def test_an_unknown_type_is_refused_by_name(llama, tmp_path):
    def change(name, data, kind):
        two_bits = numpy.zeros((4, 84), numpy.uint8), gguf.GGMLQuantizationType.Q2_K
        return (name, *two_bits) if name == "output.weight" else (name, data, kind)

    file = rewritten(exported(llama), tmp_path / "b.gguf", tensors=change)
    refused("inspect", file, naming=["output.weight", "Q2_K"])


def test_damaged_headers_give_one_line(llama):
    file, rng = exported(llama), random.Random(0)
    sound, reader = file.read_bytes(), gguf.GGUFReader(file)
    counts = [8, 16, *(field.offset for field in reader.fields.values() if field.offset > 16)]
    counts += [tensor.field.offset for tensor in reader.tensors]
    for _ in range(40):
        place, huge = rng.choice(counts), struct.pack("<Q", 1 << rng.choice([31, 40, 63]))
        damaged = sound[:place] + huge + sound[place + 8 :]
        file.write_bytes(rng.choice([damaged, sound[: rng.randrange(len(sound) - 32)]]))
        refused("run", file, "Hi", naming=[file])
