"""The chat at a real terminal, and the options that reach a chat template."""

import json
import os
import re
import select
import signal
import subprocess

import pytest
import torch
from support import TEMPLATE, command, edit_json, edit_tensors, halfbyte, refused, results
from transformers import AutoTokenizer

fcntl, pty, termios = map(pytest.importorskip, ["fcntl", "pty", "termios"])

UP, LEFT, HOME, BACKSPACE, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x01", "\x7f", "\x03", "\x04"
# The editor writes this each time it starts to read.
READING = "\x1b[?2004h"
# Unrounded, so that a reused cache changes nothing.
BRIEF = ["--max-tokens", 4, "--format", "none", "--kv", 16]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": 1}}}]


class Terminal:
    def __init__(self, model, *options):
        self.keyboard, self.device = pty.openpty()
        termios.tcsetwinsize(self.device, (50, 200))
        self.process = subprocess.Popen(
            command("run", model, *options),
            **dict.fromkeys(["stdin", "stdout", "stderr"], self.device),
            env=os.environ | {"TERM": "xterm"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.set_blocking(self.keyboard, False)
        self.type("")

    def type(self, keys, until=READING):
        """Returns the screen up to the next prompt."""
        unsent, screen = keys.encode(), b""
        while unsent or until.encode() not in screen:
            ready = select.select([self.keyboard], [self.keyboard] * bool(unsent), [], 120)
            assert any(ready), screen
            if ready[0]:
                screen += os.read(self.keyboard, 1 << 16)
            if ready[1]:
                unsent = unsent[os.write(self.keyboard, unsent) :]
        return screen.decode(errors="replace")

    def ask(self, keys):
        [line] = re.findall(r'\{"text":.*"tokens_per_s":[^}]*\}', self.type(f"{keys}\r"))
        return json.loads(line)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)
        os.close(self.device)


@pytest.fixture
def terminal(llama):
    edit_json(llama / "config.json", max_position_embeddings=8000)
    with Terminal(llama, "--json", *BRIEF) as opened:
        yield opened


def count_tokens(model, *turns, **variables):
    """As transformers renders the turns, which are pairs of a role and a text."""
    messages = [dict(zip(["role", "content"], turn, strict=True)) for turn in turns]
    tokenizer = AutoTokenizer.from_pretrained(model)
    return len(
        tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables).input_ids
    )


def as_one_prompt(model, text, *options):
    [answer] = results("run", model, text, *BRIEF, *options)
    return answer["text"], answer["prompt_tokens"]


def outcome(answer):
    return answer["text"], answer["prompt_tokens"]


def test_keys_edit_a_line_and_bring_it_back(llama, terminal):
    expected = as_one_prompt(llama, "The License")
    assert outcome(terminal.ask(f"Licnsex{BACKSPACE}{LEFT * 3}e{HOME}The ")) == expected
    assert "forgotten" in terminal.type("/clear\r")
    assert outcome(terminal.ask(UP + UP)) == expected


def test_ctrl_c_clears_a_line(llama, terminal):
    terminal.type(f"never sent{CTRL_C}")
    assert outcome(terminal.ask("Hello")) == as_one_prompt(llama, "Hello")


def test_a_paste_is_one_message_of_any_length(llama, terminal):
    text = "/clear\nfirst line\n\n" + "the License " * 700 + "\n/bye"
    pasted = "\x1b[200~" + text.replace("\n", "\r") + "\x1b[201~"
    assert outcome(terminal.ask(pasted)) == as_one_prompt(llama, text)


def test_the_system_message_outlasts_clear(llama, terminal):
    assert "is set" in terminal.type("/system Be brief.\r")
    terminal.ask("Hi")
    terminal.type("/clear\r")
    assert outcome(terminal.ask("Hi")) == as_one_prompt(llama, "Hi", "--system", "Be brief.")
    assert "is removed" in terminal.type("/system\r")
    terminal.type("/clear\r")
    assert outcome(terminal.ask("Hi")) == as_one_prompt(llama, "Hi")


def test_help_lists_the_commands_and_other_slashes_are_text(llama, terminal):
    assert {"/clear", "/system", "/help", "/bye"} <= set(terminal.type("/help\r").split())
    assert "no such command" in terminal.type("/byee\r")
    for text in ["/usr/bin", "/no_think", " /byee"]:
        assert outcome(terminal.ask(text)) == as_one_prompt(llama, text)
        terminal.type("/clear\r")


@pytest.mark.parametrize(("keys", "code"), [("/bye\r", 0), (CTRL_D, 0), (None, 130)])
def test_every_way_out_leaves_the_terminal_as_it_was(terminal, keys, code):
    if keys is None:
        terminal.process.send_signal(signal.SIGTERM)
    else:
        os.write(terminal.keyboard, keys.encode())
    assert terminal.process.wait(60) == code
    assert termios.tcgetattr(terminal.keyboard)[3] & termios.ECHO


def test_an_answer_at_its_limit_is_marked(terminal):
    assert "cut off; raise --max-tokens" in terminal.type("Hello\r")


def test_a_full_context_drops_the_oldest_turns(llama):
    edit_json(llama / "config.json", max_position_embeddings=200)
    with Terminal(llama, "--json", "--max-tokens", 4, "--system", "Be brief.") as terminal:
        turns, text = [], "the License " * 5
        while "oldest" not in (screen := terminal.type(f"{text}\r")):
            answer = json.loads(re.search(r'\{"text":.*\}', screen)[0])
            assert answer["finish"] != "context"
            turns += [("user", text), ("assistant", answer["text"])]
        kept = turns[int(re.search(r"oldest (\d+) turns", screen)[1]) :]
        expected = count_tokens(llama, ("system", "Be brief."), *kept, ("user", text))
        assert 0 < len(kept) < len(turns)
        assert f'"prompt_tokens":{expected},' in screen
        # A message that cannot fit costs no turn.
        screen = terminal.type("~" * 300 + "\r")
        assert "context holds 200" in screen
        assert "oldest" not in screen


def make_recite(model, words, is_special):
    """Has the model answer any prompt with these words, and then stop."""
    tokenizer = AutoTokenizer.from_pretrained(model)
    start = tokenizer("<assistant>", add_special_tokens=False).input_ids[-1]
    tokenizer.add_tokens([word for word in words if word[0] != "<"])
    tokenizer.add_tokens([word for word in words if word[0] == "<"], special_tokens=is_special)
    tokenizer.save_pretrained(model)
    chain = [start, *tokenizer.convert_tokens_to_ids(words), 0]
    edit_json(model / "config.json", vocab_size=len(tokenizer))

    def rewire(tensors):
        for name in filter(re.compile("o_proj|down_proj").search, tensors):
            tensors[name].zero_()
        tensors["model.norm.weight"].fill_(1)
        embeddings, head = torch.zeros(2, len(tokenizer), 64)
        for channel, (token, following) in enumerate(zip(chain, chain[1:], strict=False)):
            embeddings[token, channel] = head[following, channel] = 1
        tensors["model.embed_tokens.weight"], tensors["lm_head.weight"] = embeddings, head

    edit_tensors(model, rewire)


@pytest.mark.parametrize("is_special", [False, True])
def test_thinking_is_shown_apart_and_not_kept(llama, is_special):
    make_recite(llama, ["<think>", "Pondering", "</think>", "Verdict"], is_special)
    refusal = "{% if 'Pondering' in m.content %}{{ raise_exception('kept') }}{% endif %}"
    (llama / "chat_template.jinja").write_text(TEMPLATE.replace("%}<{{", f"%}}{refusal}<{{{{"))
    with Terminal(llama, "--format", "none") as terminal:
        for _ in range(2):
            screen = terminal.type("Why?\r")
            assert "\x1b[2mPondering\x1b[0m" in screen
            assert "\x1b[0mVerdict\r\n" in screen
            assert "think>" not in screen
    piped = halfbyte("run", llama, "Why?", "--format", "none").stdout
    assert piped == ("PonderingVerdict\n" if is_special else "<think>Pondering</think>Verdict\n")


@pytest.mark.parametrize("switch", ["enable_thinking", "thinking"])
def test_options_set_the_variables_of_the_template(llama, switch):
    ending = (
        f"{{% if {switch} is false %}}at once{{% elif {switch} %}}slowly, in steps{{% endif %}}"
    )
    (llama / "chat_template.jinja").write_text(TEMPLATE + ending + "{{ mood * 3 if mood }}")
    cases = [
        ([], {}),
        (["--think"], {switch: True}),
        (["--no-think"], {switch: False}),
        (["--template-arg", f"{switch}=False"], {switch: False}),
        (["--template-arg", "mood=7"], {"mood": 7}),
        (["--template-arg", "mood=a=b"], {"mood": "a=b"}),
    ]
    counts = [as_one_prompt(llama, "Hi", *options)[1] for options, _ in cases]
    assert counts == [count_tokens(llama, ("user", "Hi"), **variables) for _, variables in cases]
    assert len(set(counts[:3])) == 3


def test_an_option_that_the_template_ignores_is_refused(llama):
    refused("run", llama, "Hi", "--no-think", naming=["drop --no-think"])
    refused("run", llama, "Hi", "--template-arg", "mood=1", naming=["`mood`", "--template-arg"])
    for options in [["--think", "--no-think"], ["--think", "--raw"], ["--template-arg", "mood"]]:
        halfbyte("run", llama, "Hi", *options, code=2)
    line = json.dumps({"prompt": "Hi", "tools": TOOLS})
    assert "`tools`" in halfbyte("run", llama, "--batch", "-", input=line, code=1).stdout


def test_a_batch_renders_tools_and_their_calls_as_transformers_does(llama):
    calls = "{% for m in messages if m.tool_calls %}{{ m.tool_calls | tojson }}{% endfor %}"
    (llama / "chat_template.jinja").write_text("{{ tools | tojson }}" + calls + TEMPLATE)
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    messages = [
        {"role": "user", "content": "Add."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "3", "tool_calls": None},
    ]
    lines = [
        {"messages": messages, "tools": TOOLS},
        {"prompt": "Add.", "tools": TOOLS},
        {"prompt": "Add."},
    ]
    options = ["--batch", "-", "--max-tokens", 1]
    printed = halfbyte("run", llama, *options, input="\n".join(map(json.dumps, lines))).stdout
    tokenizer = AutoTokenizer.from_pretrained(llama)
    for line, answer in zip(lines, map(json.loads, printed.splitlines()), strict=True):
        turns = line.get("messages", messages[:1])
        expected = tokenizer.apply_chat_template(
            turns, line.get("tools"), add_generation_prompt=True
        )
        assert answer["prompt_tokens"] == len(expected.input_ids)
