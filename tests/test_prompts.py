"""Where `run` gets its prompt, and the limits on prompts, templates and tokenizers."""

import os

import pytest
from support import ENGLISH, edit_json, halfbyte, limited, refused, results

ONE_TOKEN = ["--raw", "--max-tokens", 1]


def refused_within_a_cap(model, *arguments, **options):
    refused("run", model, *arguments, "--threads", 1, **limited(AS=10**9, CPU=60), **options)


def test_files_and_pipes_join_the_prompt(llama, tmp_path):
    (file := tmp_path / "a.txt").write_bytes("one\r\ntwo\r\n".encode("utf-16"))
    joined = results("run", llama, "Say", "--file", file, "--file", "-", *ONE_TOKEN, input="3\n")
    assert joined == results("run", llama, "Say\n\none\ntwo\n\n3", *ONE_TOKEN)
    refused("run", llama, "--file", tmp_path / "absent", naming=["absent"])
    refused("run", llama, "Say", "--file", "-", naming=["--file -", "empty"])


def test_a_pipe_beside_a_prompt_is_noted_but_never_awaited(llama):
    reader, writer = os.pipe()
    silent = halfbyte("run", llama, "Hi", *ONE_TOKEN, input=None, stdin=reader)
    assert "--file" not in silent.stderr
    os.write(writer, b"More text")
    assert "--file -" in halfbyte("run", llama, "Hi", *ONE_TOKEN, input=None, stdin=reader).stderr
    assert os.read(reader, 99) == b"More text"
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize(("copies", "words"), [(9, "context holds 512"), (3000, "32 MB")])
def test_a_huge_prompt(copies, words, llama):
    refused_within_a_cap(llama, input=ENGLISH.read_text() * copies, naming=[words])


def repeated(start, step):
    return (
        f"{{% set ns = namespace(x={start}) %}}{{% for _ in range(99999) %}}"
        f"{{% set ns.x = {step} %}}{{% endfor %}}{{{{ ns.x }}}}"
    )


ENDLESS = {
    "loops": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "calls": "{% macro f(n) %}{{ f(n-1) ~ f(n-1) if n }}{% endmacro %}{{ f(60) }}",
    "recursion": "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "output": "{% set x = 'a' * 999999 %}{% for a in range(99999) %}{{ x }}{% endfor %}",
    "product": "{{ 'a' * 99999999999 }}",
    "list product": "{{ ([1] * 9999999999) | list }}",
    "sums": repeated("'a'", "ns.x + ns.x"),
    "concatenation": repeated("'a'", "ns.x ~ ns.x"),
    "lists": repeated("[1]", "ns.x + ns.x"),
    "tree": repeated("[1]", "[ns.x, ns.x]"),
    "replace": repeated("'a'", "ns.x.replace('a', 'a' * 9999)"),
    "join": repeated("'a'", "range(999) | join(ns.x)"),
    "escapes": repeated("'\"'", "ns.x | tojson"),
    "indent": "{{ 'a\\nb' | indent(99999999999) }}",
    "json indent": "{{ [[1]] | tojson(indent=99999999999) }}",
    "width": "{{ '%99999999999s' | format('a') }}",
    "cycle": "{% set ns = namespace() %}{% set ns.x = ns %}{{ ns | tojson }}",
    "brackets": "{{ " + "(" * 99999 + "1" + ")" * 99999 + " }}",
}


@pytest.mark.parametrize("name", ENDLESS)
def test_a_template_that_runs_or_grows_without_end(name, llama):
    (llama / "chat_template.jinja").write_text(ENDLESS[name])
    refused_within_a_cap(llama, "Hi", naming=["chat_template.jinja", "--raw"])


@pytest.mark.parametrize(
    "damage",
    [
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}},
        {"normalizer": {"type": "Precompiled", "precompiled_charsmap": "AAAAAA=="}},
        {"model": {"type": "BPE", "vocab": {"a": 0}, "merges": [["a", "b"]]}},
        {
            "post_processor": {
                "type": "TemplateProcessing",
                "single": [{"SpecialToken": {"id": "<absent>", "type_id": 0}}],
                "pair": [],
                "special_tokens": {},
            }
        },
    ],
)
def test_a_damaged_tokenizer(damage, llama):
    edit_json(llama / "tokenizer.json", **damage)
    refused_within_a_cap(llama, "Hi", "--raw", naming=["tokenizer.json"])
