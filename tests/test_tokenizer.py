"""Tokens and chat templates against transformers'."""

import json
import shutil
import subprocess

import pytest
from huggingface_hub import hf_hub_download
from support import ENGLISH, GPT2, SMOL, TEMPLATE, edit_json, programs, refused
from tokenizers import Tokenizer, decoders, models, normalizers, processors, trainers
from transformers import AutoTokenizer, TokenizersBackend

TEXTS = [
    "Why is the sky blue?",
    "  two spaces, a\ttab and 12345 digits \n\n345\r\n",
    "I'M sure they've met: naïve cafe\u0301 日本語 🦀🇫🇷",
    "<|endoftext|> mid<|im_start|>word</s> after <s>",
    "<bos>नमस्ते<start_of_image> <mask>",
    ENGLISH.read_text(),
]
CHATS = [
    [["user", "Hello"]],
    [["system", "Be <brief> & kind."], ["user", " a\n"], ["assistant", 'é "b"'], ["user", "c"]],
]
TEMPLATES = [
    "{{ bos_token }}{% for m in messages %}\n  {% if m['role'] == 'system' %}\n"
    "[{{ m.content | trim }}]\n  {% else %}\n{{ m.content.strip().split('a')[-1] + eos_token }}\n"
    "  {% endif %}\n{% endfor %}\n{%- if add_generation_prompt and tools is none %}go{% endif %}\n",
    "{{ messages | tojson }} {{ messages[-1] | tojson(indent=2) }} {{ strftime_now('%Y') }}",
    "{% set ns = namespace(last=-1) %}{% for m in messages[::-1] %}"
    "{% if m.role.startswith('ass') %}{% set ns.last = loop.index0 %}{% break %}{% endif %}"
    "{% endfor %}{{ ns.last }} {{ enable_thinking is defined }} {{ add_generation_prompt }}"
    "{% for m in messages %}\n  {%- generation %}\n{{ m.role.title() }}{% endgeneration -%}\n"
    "{% endfor %}",
    "{% for value in [tools, messages, 'a', 1] %}{{ value is iterable }}{% endfor %}",
    "{% for m in messages %}{{ m.content | indent }}|{{ m.content | indent(2, first=true) }}|"
    "{{ m.content | indent('>', true, blank=true) }}{% endfor %}",
]
NEWER_MODEL_TYPES = [
    *["smollm3", "granite", "granitemoe", "gpt_oss", "phi3", "lfm2"],
    *["mixtral", "mistral3", "ministral3", "gemma3", "gemma3_text", "gemma4", "gemma4_text"],
    *["qwen3_moe", "qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"],
]


def our_tokens(model, items):
    command = [programs()["tokens"], model]
    return json.loads(subprocess.check_output(command, input=json.dumps(items), text=True))


def assert_same_tokens(model, chats=(), judge=AutoTokenizer):
    ours = our_tokens(model, [*TEXTS, *chats])
    tokenizer = judge.from_pretrained(model)
    theirs = [tokenizer(text).input_ids for text in TEXTS]
    for chat in chats:
        messages = [{"role": role, "content": content} for role, content in chat]
        theirs.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids)
    assert ours == theirs


def test_real_tokenizers():
    # This class takes tokenizer.json as it is. SmolLM2's own drops the splitting of digits.
    assert_same_tokens(SMOL, CHATS, TokenizersBackend)
    assert_same_tokens(GPT2)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer", "PreTrainedTokenizerFast"])
def test_byte_level_classes(kind, name, llama):
    for file in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copyfile(hf_hub_download(SMOL, file), llama / file)
    edit_json(llama / "config.json", model_type=kind)
    edit_json(llama / "tokenizer_config.json", tokenizer_class=name)
    assert_same_tokens(llama, CHATS, TokenizersBackend)
    # A file that has no step of its own gets those of the class.
    edit_json(llama / "tokenizer.json", pre_tokenizer=None)
    assert_same_tokens(llama, CHATS)


@pytest.mark.parametrize("kind", NEWER_MODEL_TYPES)
def test_the_model_type_may_overrule_the_class(kind, llama):
    # Marks join letters under Qwen3.5's rule alone, and this merge shows where they do.
    stored = json.loads((llama / "tokenizer.json").read_text())
    letter_end, mark_start = "¸", "à"
    stored["model"]["vocab"][letter_end + mark_start] = len(stored["model"]["vocab"])
    stored["model"]["merges"].append([letter_end, mark_start])
    stored["pre_tokenizer"] = None
    (llama / "tokenizer.json").write_text(json.dumps(stored))
    (llama / "config.json").write_text(json.dumps({"model_type": kind}))
    for name in ["GPT2Tokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer", "TokenizersBackend"]:
        edit_json(llama / "tokenizer_config.json", tokenizer_class=name)
        assert_same_tokens(llama)
    if not kind.startswith("gemma3"):
        edit_json(llama / "tokenizer_config.json", remove=["tokenizer_class"])
        assert_same_tokens(llama)


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer"])
def test_a_normalizer_that_the_class_would_drop_is_kept(name, llama):
    edit_json(llama / "tokenizer.json", normalizer={"type": "Lowercase"})
    edit_json(llama / "tokenizer_config.json", tokenizer_class=name)
    upper, lower = our_tokens(llama, ["THE SKY", "the sky"])
    assert upper == lower
    assert_same_tokens(llama, judge=TokenizersBackend)


def save_pieces(folder):
    """A tokenizer.json as converted from SentencePiece."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(steps)
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=special, show_progress=False)
    tokenizer.train([str(ENGLISH)], trainer)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    stored = json.loads(tokenizer.to_str())
    stored["added_tokens"] = stored["added_tokens"][:3]
    (folder / "tokenizer.json").write_text(json.dumps(stored))


@pytest.mark.parametrize("kind", ["llama", "mistral", "mixtral", "phi3"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_sentencepiece_style(kind, settings, llama):
    save_pieces(llama)
    config = {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (llama / "tokenizer_config.json").write_text(json.dumps(config | settings))
    edit_json(llama / "config.json", model_type=kind)
    assert_same_tokens(llama, CHATS)


@pytest.mark.parametrize(
    ("kind", "name"),
    [("gemma3", "GemmaTokenizer"), ("gemma3_text", None), ("gemma4", "GemmaTokenizerFast")],
)
def test_gemma(kind, name, llama):
    save_pieces(llama)
    stored = json.loads((llama / "tokenizer.json").read_text())
    # Gemma puts no space before a text.
    stored["normalizer"] = stored["normalizer"]["normalizers"][1]
    pieces = stored["model"]["vocab"]
    for token in ["<pad>", "<eos>", "<bos>", "<mask>", "<start_of_image>"]:
        pieces[token] = len(pieces)
    (llama / "tokenizer.json").write_text(json.dumps(stored))
    config = {"tokenizer_class": name, "extra_special_tokens": {"boi_token": "<start_of_image>"}}
    (llama / "tokenizer_config.json").write_text(json.dumps(config))
    (llama / "config.json").write_text(json.dumps({"model_type": kind}))
    (llama / "chat_template.jinja").write_text("{{ bos_token }}{{ boi_token }}" + TEMPLATE)
    assert_same_tokens(llama, CHATS)


@pytest.mark.parametrize("template", TEMPLATES)
def test_template_language(template, llama):
    (llama / "chat_template.jinja").write_text(template)
    edit_json(llama / "tokenizer_config.json", bos_token="<|endoftext|>")
    assert_same_tokens(llama, CHATS)


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_goes_by_each_of_its_names(key, llama):
    template = "{{ messages[0].thinking }}|{{ messages[0].reasoning_content }}"
    (llama / "chat_template.jinja").write_text(template)
    messages = [{"role": "assistant", "content": "Yes", key: "Hm"}]
    expected = AutoTokenizer.from_pretrained(llama).apply_chat_template(messages, tokenize=False)
    assert our_tokens(llama, [{"messages": messages}]) == [{"text": expected}]


def test_named_templates_and_added_tokens(llama):
    (llama / "chat_template.jinja").unlink()
    named = [{"name": "tools", "template": "no"}, {"name": "default", "template": TEMPLATES[1]}]
    added = {"400": {"content": "<|im_start|>", "special": True, "lstrip": True}}
    edit_json(llama / "tokenizer_config.json", chat_template=named, added_tokens_decoder=added)
    assert_same_tokens(llama, CHATS)


def test_a_template_that_only_the_processor_has(llama):
    expected = our_tokens(llama, CHATS)
    (llama / "chat_template.jinja").unlink()
    (llama / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    assert our_tokens(llama, CHATS) == expected


def test_a_template_that_raises_is_quoted(llama):
    (llama / "chat_template.jinja").write_text("{{ raise_exception('No system role') }}")
    refused("run", llama, "Hi", naming=["chat_template.jinja", "No system role", "--raw"])
