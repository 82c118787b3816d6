"""The tokenizer in a GGUF file. bench/families.py has llama.cpp read it."""

import json

import gguf
import pytest
from gguf import TokenType
from support import TEMPLATE, VOCABULARY, edit_json, halfbyte, refused
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORDS = [f"{LEAD}{UPPER}*{LOWER}+", f"{LEAD}{UPPER}+{LOWER}*"]
SYMBOLS, SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n]*", r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
DIGIT, DIGITS = r"\p{N}", r"\p{N}{1,3}"
# The alternatives of each pattern, but for those of whitespace.
LLAMA3 = [CONTRACTION, LEAD + r"\p{L}+", DIGITS, SYMBOLS]
QWEN2 = [CONTRACTION, LEAD + r"\p{L}+", DIGIT, SYMBOLS]
QWEN3_5 = [CONTRACTION, LEAD + r"[\p{L}\p{M}]+", DIGIT, r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"]
O200K = [*(f"{word}{CONTRACTION}?" for word in CASED_WORDS), DIGITS, SYMBOLS_AND_SLASHES]
TEKKEN = [*CASED_WORDS, DIGIT, SYMBOLS_AND_SLASHES]


def exported(folder):
    """The tokenizer's fields, with the type of each token under its text."""
    halfbyte("quantize", folder, "-o", file := folder.with_suffix(".gguf"), "--format", "q8_0")
    fields = {
        key.removeprefix("tokenizer.").removeprefix("ggml."): field.contents()
        for key, field in gguf.GGUFReader(file).fields.items()
        if key.startswith("tokenizer.")
    }
    assert len(fields["tokens"]) == VOCABULARY
    return fields | {"types": dict(zip(fields["tokens"], fields["token_type"], strict=True))}


def assert_refused(folder, why):
    file = folder.with_suffix(".gguf")
    refused("quantize", folder, "-o", file, "--format", "q8_0", naming=["tokenizer.json", why])


def save_tokenizer(folder, tokenizer, **config):
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def numbered(tokens):
    return {token: index for index, token in enumerate(tokens)}


def byte_level(alternatives, behavior="isolated", invert=False, ignore_merges=False):
    vocabulary = numbered([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b")], ignore_merges=ignore_merges))
    words = pre_tokenizers.Split(Regex("|".join([*alternatives, SPACES])), behavior, invert)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    return tokenizer


def pieces(markers):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *markers]
    bytes_ = [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = numbered([*special, *bytes_, "<table>", "▁", "a", "b", "▁▁", "▁a", "ab"])
    merges = [("▁", "▁"), ("a", "b"), ("▁", "a")]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ["<table>", "▁▁"]])
    return tokenizer


@pytest.mark.parametrize(
    ("name", "alternatives", "options"),
    [
        ("llama-bpe", LLAMA3, {"ignore_merges": True}),
        ("dbrx", LLAMA3, {"behavior": "removed", "invert": True}),
        ("qwen2", QWEN2, {}),
        ("qwen35", QWEN3_5, {}),
        ("gpt-4o", O200K, {}),
        ("tekken", TEKKEN, {"ignore_merges": True}),
    ],
)
def test_splitters_are_named(name, alternatives, options, llama):
    save_tokenizer(llama, byte_level(alternatives, **options))
    fields = exported(llama)
    assert (fields["model"], fields["pre"], fields["merges"]) == ("gpt2", name, ["a b"])
    assert fields["add_bos_token"] is False
    assert fields["types"][f"[PAD{VOCABULARY - 1}]"] == TokenType.UNUSED


@pytest.mark.parametrize(
    ("alternatives", "behavior"), [([r"\S+"], "isolated"), (LLAMA3, "merged_with_next")]
)
def test_other_splitters_are_refused(alternatives, behavior, llama):
    save_tokenizer(llama, byte_level(alternatives, behavior))
    assert_refused(llama, "split text differently")


def test_harmony(llama):
    tokenizer, ends = byte_level(O200K), ["<|return|>", "<|endoftext|>", "<|call|>"]
    tokenizer.add_special_tokens(["<|startoftext|>", "<|end|>", *ends])
    tokenizer.add_tokens(["<think>", "<|fim_prefix|>"])
    save_tokenizer(llama, tokenizer, bos_token="<|startoftext|>", eos_token="<|return|>")
    stops = [tokenizer.token_to_id(token) for token in ends]
    edit_json(llama / "generation_config.json", eos_token_id=stops)
    fields = exported(llama)
    # llama.cpp knows the other two by their text, and which of them ends a turn.
    assert fields["eos_token_id"] == stops[0]
    assert "eot_token_id" not in fields
    assert fields["types"]["<|end|>"] == fields["types"]["<|fim_prefix|>"] == TokenType.CONTROL
    assert fields["types"]["<think>"] == TokenType.USER_DEFINED


def test_end_tokens_that_llama_cpp_does_not_know_get_keys(llama):
    tokenizer, ends = byte_level(O200K), ["<stop>", "<|end_of_text|>", "<over>", "<out>"]
    tokenizer.add_special_tokens(ends)
    save_tokenizer(llama, tokenizer, eos_token="<stop>")
    edit_json(llama / "generation_config.json", eos_token_id=[*map(tokenizer.token_to_id, ends)])
    fields = exported(llama)
    named = [fields["tokens"][fields[f"{key}_token_id"]] for key in ["eos", "eot", "eom"]]
    assert named == ["<stop>", "<over>", "<out>"]


def test_gemma3(llama):
    tokenizer = pieces(["<end_of_turn>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", 2)]
    )
    filling = VOCABULARY - tokenizer.get_vocab_size()
    tokenizer.add_tokens([f"<unused{index}>" for index in range(filling)])
    tokenizer.add_special_tokens(["<image_soft_token>"])
    save_tokenizer(llama, tokenizer, tokenizer_class="GemmaTokenizer")
    edit_json(llama / "generation_config.json", eos_token_id=[1, 5])
    fields = exported(llama)
    assert (fields["model"], fields["add_space_prefix"]) == ("llama", False)
    assert (fields["add_bos_token"], fields["bos_token_id"]) == (True, 2)
    assert fields["eos_token_id"] == 1
    scores = dict(zip(fields["tokens"], fields["scores"], strict=True))
    assert scores["▁▁"] > scores["ab"] > scores["▁a"]
    expected = {
        "▁▁": TokenType.NORMAL,
        "<table>": TokenType.USER_DEFINED,
        "<end_of_turn>": TokenType.CONTROL,
        "<unk>": TokenType.UNKNOWN,
        "<0x0A>": TokenType.BYTE,
    }
    assert {token: fields["types"][token] for token in expected} == expected
    assert "<image_soft_token>" not in fields["tokens"]


def test_gemma4(llama):
    tokenizer = pieces(["<turn|>", "<|channel>", '<|"|>'])
    save_tokenizer(llama, tokenizer, tokenizer_class="GemmaTokenizer")
    fields = exported(llama)
    assert (fields["model"], fields["merges"]) == ("gemma4", ["▁ ▁", "a b", "▁ a"])
    assert (fields["add_bos_token"], fields["bos_token_id"]) == (True, 2)
    assert fields["types"]["<turn|>"] == TokenType.CONTROL
    assert fields["types"]["<|channel>"] == fields["types"]['<|"|>'] == TokenType.USER_DEFINED


def test_phi3_puts_a_space_before_the_text(llama):
    tokenizer = pieces(["<|end|>"])
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    save_tokenizer(llama, tokenizer)
    fields = exported(llama)
    assert fields["model"] == "llama"
    assert (fields["add_space_prefix"], fields["add_bos_token"]) == (True, False)


def test_the_template_of_a_processor_is_written(llama):
    (llama / "chat_template.jinja").unlink()
    (llama / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert exported(llama)["chat_template"] == TEMPLATE


def test_a_plain_token_without_an_embedding_is_refused(llama):
    vocabulary = numbered(["a", *(f"word{index}" for index in range(VOCABULARY))])
    save_tokenizer(llama, Tokenizer(models.BPE(vocabulary, [])))
    assert_refused(llama, f"token {VOCABULARY} has no embedding")
