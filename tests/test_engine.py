"""`halfbyte.Engine`, against the command line and transformers."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Timer

import pytest
import torch
from support import GPT2, edit_json, load, needs_unix, results, small_tokenizer, their_logits

from halfbyte import Engine

CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def engine(pristine_llama):
    return Engine(pristine_llama, batch_size=2)


def test_answers_are_the_command_lines(engine, pristine_llama):
    def run(*arguments):
        [answer] = results("run", pristine_llama, *arguments, "--max-tokens", 30)
        return answer["text"], answer["finish"], answer["tokens"]

    answers = engine.generate(["License", CHAT, "Work"], max_tokens=30)
    expected = [run("License", "--raw"), run("Hello"), run("Work", "--raw")]
    assert [(answer, answer.finish, answer.tokens) for answer in answers] == expected
    assert engine.generate(CHAT, max_tokens=30) == answers[1]
    assert engine.generate([]) == []
    sampled = engine.generate(CHAT, max_tokens=30, temperature=1.5, top_k=9, seed=2)
    assert sampled == run("Hello", "--temperature", 1.5, "--top-k", 9, "--seed", 2)[0]


def test_streams_and_stop_strings(engine):
    whole = engine.generate("License", max_tokens=40)
    first, second = (engine.stream("License", max_tokens=40) for _ in range(2))
    pieces = list(zip(first, second, strict=True))
    assert len(pieces) > 5
    assert ["".join(side) for side in zip(*pieces, strict=True)] == [whole] * 2
    stop = whole[20:24]
    stopped = engine.generate("License", max_tokens=40, stop=stop)
    assert (stopped, stopped.finish) == (whole[: whole.index(stop)], "stop")


def test_a_stop_string_may_be_a_special_token(quantized_smol):
    engine, prompt = Engine(quantized_smol), "<|im_start|>user\nHi<|im_end|>\n"
    assert engine.generate(prompt, max_tokens=3).tokens == 3
    stopped = engine.generate(prompt, max_tokens=3, stop="<|im_start|>")
    assert (stopped, stopped.finish) == ("", "stop")


def test_copies_differ_and_threads_share_an_engine(engine):
    def sample(_):
        return engine.generate(["Work"] * 4, max_tokens=20, temperature=1, seed=0)

    with ThreadPoolExecutor(3) as threads:
        first, *others = threads.map(sample, range(3))
    assert others == [first] * 2
    assert len(set(first)) == 4


def test_scores_match_transformers(pristine_llama):
    engine, model = Engine(pristine_llama, "none", kv=16), load(pristine_llama)
    tokenizer, long = small_tokenizer(), " of the Work" * 70

    def expected(prompt, continuation):
        start = max(1, len(tokenizer.encode(prompt)))
        tokens = torch.tensor([0] * (not prompt) + tokenizer.encode(prompt + continuation))
        log_probabilities = their_logits(model, tokens).log_softmax(-1)[start - 1 : -1]
        return log_probabilities.gather(1, tokens[start:, None]).sum().item()

    pairs = [("the", " License"), ("the", long), ("the", ""), ("", "Work"), (long, " or not")]
    pairs += [(f"{long} or", " not"), (f"{long} or not", " it"), (f"{long[:120]} and", " it")]
    scores = engine.score(*zip(*pairs, strict=True))
    assert scores == pytest.approx([expected(*pair) for pair in pairs], rel=1e-3)
    assert engine.score("the", [" License", long]) == pytest.approx(scores[:2], rel=1e-5)
    assert engine.score(CHAT, " it") == pytest.approx(
        expected("<user>Hello\n<assistant>", " it"), rel=1e-3
    )


def test_a_score_says_whether_it_is_greedy(quantized_smol):
    right, wrong = Engine(quantized_smol).score("One, two, three,", [" four, five", " four, nine"])
    assert (right.is_greedy, wrong.is_greedy, right.tokens) == (True, False, 3)
    assert wrong < right < 0


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda engine: engine.generate(["Hi", ""]), "prompt 1: the prompt has no tokens"),
        (lambda engine: engine.generate(["Hi", "~" * 600]), "prompt 1: .* context holds 512"),
        (lambda engine: engine.generate([[{"role": "user"}]]), "message 0"),
        (lambda engine: engine.generate(["Hi", None]), "prompt 1: it must be a string"),
        (lambda engine: engine.generate(["Hi", "\ud800"]), "prompt 1: .* surrogates"),
        (lambda engine: engine.generate("Hi", max_tokens=0), "max_tokens"),
        (lambda engine: engine.generate("Hi", temperature=float("nan")), "temperature"),
        (lambda engine: engine.generate("Hi", temperature=0, top_p=0.5), "no effect"),
        (lambda engine: engine.generate("Hi", top_p="high"), "top_p"),
        (lambda engine: engine.generate("Hi", beams=2), "beams"),
        (lambda engine: engine.stream("Hi", stop=[""]), "stop"),
        (lambda engine: engine.score(["a", "b"], ["c"]), "one for each prompt"),
        (lambda engine: engine.score("a", "~" * 600), "context holds"),
    ],
)
def test_bad_calls_are_refused(call, words, engine):
    with pytest.raises((ValueError, TypeError), match=words):
        call(engine)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"format": "int1"}, "format"),
        ({"kv": 5}, "kv"),
        ({"batch_size": 0}, "batch_size"),
        ({"speculate": GPT2}, "vocabulary"),
    ],
)
def test_bad_options_are_refused(options, words, pristine_llama):
    with pytest.raises(ValueError, match=words):
        Engine(pristine_llama, **options)


def test_notices_become_warnings(llama):
    edit_json(llama / "config.json", tie_word_embeddings=True)
    with pytest.warns(UserWarning, match="ties the head"):
        Engine(llama)


INTERRUPTED = """
import sys
sys.modules["torch"] = None
import halfbyte
engine = halfbyte.Engine(sys.argv[1], threads=1)
before = engine.generate("Once", max_tokens=3)
# Each call would take far longer than the test waits.
calls = [
    lambda: engine.generate(["1, 2, 3, 4,"] * 400, max_tokens=8000),
    lambda: engine.score([str(index) + " a" * 8000 for index in range(40)], ["a"] * 40),
]
for call in calls:
    try:
        print("busy", flush=True)
        call()
    except KeyboardInterrupt:
        assert engine.generate("Once", max_tokens=3) == before
        print("stopped", flush=True)
"""


@needs_unix
def test_it_needs_no_torch_and_ctrl_c_stops_it(quantized_smol):
    arguments = [sys.executable, "-c", INTERRUPTED, quantized_smol]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        watchdog = Timer(120, process.kill)
        watchdog.start()
        for _ in range(2):
            assert process.stdout.readline() == "busy\n"
            time.sleep(2)
            process.send_signal(signal.SIGINT)
            assert process.stdout.readline() == "stopped\n"
        watchdog.cancel()
    assert process.returncode == 0
