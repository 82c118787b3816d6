"""Text and data sets as people have them, for `eval --text` and `--calibrate` alike."""

import bz2
import gzip
import json
import lzma

import pytest
from support import ENGLISH, contents, halfbyte, limited, refused, results

WORDS = ENGLISH.read_text().split()
PAIRS = [(" ".join(WORDS[i : i + 9]), " ".join(WORDS[i + 9 : i + 30])) for i in range(0, 900, 30)]
SCORE = ["--windows", 2, "--context", 128]
SAMPLE = ["--calibration-windows", 2]


def turns(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


CHATS = [{"messages": turns(*pair)} for pair in PAIRS]
TEXTS = [{"text": " ".join(pair)} for pair in PAIRS]


@pytest.fixture
def outcome(pristine_llama, tmp_path):
    """What both commands make of a file."""

    def run(name, data):
        (file := tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        out = tmp_path / "out"
        halfbyte("quantize", pristine_llama, "-o", out, "--force", "--calibrate", file, *SAMPLE)
        [score] = results("eval", pristine_llama, "--text", file, *SCORE)
        return contents(out), score["perplexity"]

    return run


def test_chat_and_instruction_shapes_are_one_conversation(outcome):
    shapes = [
        lambda q, a: {
            "conversations": [{"from": "human", "value": q}, {"from": "gpt", "value": a}]
        },
        lambda q, a: {"instruction": q, "input": "", "output": a},
        lambda q, a: {"prompt": q, "completion": a, "id": 7},
        lambda q, a: {"Question": q, "Answer": a},
        lambda q, a: {"prompt": turns(q, a)[:1], "completion": turns(q, a)[1:]},
        lambda q, a: {"prompt": q, "chosen": turns(q, a), "rejected": turns(q, "No.")},
        lambda q, a: {"messages": turns([{"type": "image"}, {"type": "text", "text": q}], a)},
        turns,
    ]
    expected = outcome("a.jsonl", lines(CHATS))
    assert expected[1] != outcome("a.jsonl", lines(TEXTS))[1]
    for shape in shapes[:-1]:
        assert outcome("a.jsonl", lines(shape(*pair) for pair in PAIRS)) == expected
    assert outcome("a.json", json.dumps([shapes[-1](*pair) for pair in PAIRS])) == expected


def test_containers_marks_and_spacing_make_no_difference(outcome):
    clean, indented = lines(TEXTS), json.dumps(TEXTS, indent=2)
    halves = [gzip.compress(lines(half).encode()) for half in [TEXTS[:9], TEXTS[9:]]]
    expected = outcome("a.jsonl", clean)
    for name, data in [
        ("a.json", indented),
        ("a.json", json.dumps([row["text"] for row in TEXTS])),
        ("a.json", clean.rstrip()),
        ("a.jsonl", "".join(json.dumps(row, indent=1) for row in TEXTS)),
        ("a.txt", "\ufeff\n " + clean.replace("\n", " \r\n\r\n")),
        ("a.jsonl", clean.replace("\n", "\r")),
        ("a", indented.encode("utf-16")),
        ("a.jsonl.gz", b"".join(halves)),
        ("packed", gzip.compress(indented.encode())),
    ]:
        assert outcome(name, data) == expected, name


def test_plain_text_may_be_packed(outcome):
    text = ENGLISH.read_bytes()
    assert outcome("a.txt.gz", gzip.compress(text.replace(b"\n", b"\r\n"))) == outcome("a", text)


def test_rows_without_text_are_skipped_and_counted(outcome, llama, tmp_path, out):
    rows = [TEXTS[0], {"text": ""}, {"text": None}, {"label": 1}, {"messages": []}, *TEXTS[1:]]
    assert outcome("a.jsonl", lines(rows))[1] == outcome("b.jsonl", lines(TEXTS))[1]
    file = tmp_path / "a.jsonl"
    for arguments in [
        ["eval", "--text", file, *SCORE],
        ["quantize", "-o", out, "--calibrate", file],
    ]:
        notes = halfbyte(arguments[0], llama, *arguments[1:]).stderr
        assert "skipped 4 without text; the first is on line 2" in notes


def test_chats_that_the_template_refuses_are_counted(llama, tmp_path):
    template = llama / "chat_template.jinja"
    guard = "{% if messages[0].role != 'user' %}{{ raise_exception('User first') }}{% endif %}"
    template.write_text(guard + template.read_text())
    (file := tmp_path / "a.jsonl").write_text(lines([{"messages": turns("a", "b")[1:]}, *CHATS]))
    notes = halfbyte("eval", llama, "--text", file, *SCORE).stderr
    assert "skipped 1 that the chat template refuses" in notes
    assert "User first" in notes
    template.unlink()
    assert "no chat template" in halfbyte("eval", llama, "--text", file, *SCORE).stderr


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.jsonl", b"PAR1\x15\x04", "Parquet"),
        ("a.arrow", b"\xff\xff\xff\xff\x10\x01", "Arrow"),
        ("a.txt", bz2.compress(b"text"), "bzip2"),
        ("a.txt", lzma.compress(b"text"), "xz"),
        ("a.gz", gzip.compress(b"PAR1\x15"), "Parquet"),
        ("a.gz", gzip.compress(ENGLISH.read_bytes())[:500], "gzip data is damaged"),
        ("a.csv", b"text,label\nHello,1\n", "CSV"),
        ("a.jsonl", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("a.jsonl", b'{"sentence": "Hello"}\n', "`sentence`"),
        ("a.json", b"[]", "no rows"),
        ("a.json", b'{"text": "' + b"a" * 16_200_000 + b'"}', "at most 16 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_refused_by_its_name(name, data, words, pristine_llama, tmp_path, out):
    (file := tmp_path / name).write_bytes(data)
    refused("eval", pristine_llama, "--text", file, naming=[file, words])
    refused("quantize", pristine_llama, "-o", out, "--calibrate", file, naming=[file, words])


@pytest.mark.parametrize("data", [b"", b" \n\n"])
def test_a_blank_file(data, pristine_llama, tmp_path, out):
    (file := tmp_path / "a.txt").write_bytes(data)
    refused("eval", pristine_llama, "--text", file, naming=[file, "one window"])
    refused("quantize", pristine_llama, "-o", out, "--calibrate", file, naming=[file, "no text"])


@pytest.mark.parametrize("name", ["a.txt.gz", "a.jsonl.gz"])
def test_a_file_may_be_larger_than_memory(name, pristine_llama, tmp_path, out):
    piece = ENGLISH.read_text() * 90 if "txt" in name else lines([{"text": " ".join(WORDS)}] * 99)
    megabyte = gzip.compress(piece.encode())
    capped = limited(DATA=120 << 20)
    (file := tmp_path / name).write_bytes(megabyte * 130)
    halfbyte("eval", pristine_llama, "--text", file, *SCORE, "--threads", 1, **capped)
    flags = ["--calibrate", file, *SAMPLE, "--threads", 1]
    halfbyte("quantize", pristine_llama, "-o", out, *flags, **capped)
