"""Renders each chat template in a folder, such as llama.cpp's models/templates, here and in
transformers, and compares the text. It exits with 1 if any differs in more than HTML escapes.

A conversation that transformers refuses is not compared.
"""

import argparse
import html
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import ROOT, WORK, print_table

sys.path.insert(0, str(ROOT / "tests"))
import support

Variables = dict[str, Any]


def turn(role: str, content: object, **more: object) -> Variables:
    return {"role": role, "content": content, **more}


PLACE = {"type": "string", "description": "A town, such as Zürich <CH>", "enum": ["Zürich", "Oslo"]}
DAYS = {"type": "integer", "description": "How far ahead", "default": 1}
PARAMETERS = {"type": "object", "properties": {"place": PLACE, "days": DAYS}, "required": ["place"]}
FUNCTION = {"name": "forecast", "description": "Tomorrow's weather", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"place": "Zürich", "days": 2, "exact": True, "step": 0.5, "skip": [None, "it's"]}
CALL = {
    "id": "abcdef123",
    "type": "function",
    "function": {"name": "forecast", "arguments": ARGUMENTS},
}
QUESTION = turn("user", ' Is it "cold" & wet in Zürich?\n')
ANSWER = turn("assistant", "<think>\nIt's winter.\n</think>\n\nYes. 🌧")
HISTORY = [QUESTION, ANSWER, turn("user", "Why?")]
RESULT = turn("tool", '{"celsius": 3}', name="forecast", tool_call_id=CALL["id"])

CONVERSATIONS: dict[str, Variables] = {
    "one turn": {"messages": [QUESTION]},
    "system": {"messages": [turn("system", "Be brief."), *HISTORY]},
    "finished": {"messages": [QUESTION, ANSWER], "add_generation_prompt": False},
    "thinking": {"messages": HISTORY, "enable_thinking": True},
    "no thinking": {"messages": HISTORY, "enable_thinking": False},
    "reasoning": {
        "messages": [QUESTION, turn("assistant", "Yes.", reasoning_content="It's winter.")],
        "add_generation_prompt": False,
    },
    "parts": {"messages": [turn("user", [{"type": "text", "text": "Hello"}])]},
    "tools": {"messages": [QUESTION], "tools": TOOLS},
    "call": {
        "messages": [QUESTION, turn("assistant", "", tool_calls=[CALL]), RESULT],
        "tools": TOOLS,
    },
}


def theirs(tokenizer: Any, template: str, variables: Variables) -> str | None:
    options = dict(variables)
    messages = options.pop("messages")
    try:
        text = tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, **options
        )
    except Exception:
        return None
    return str(text)


def first_difference(expected: str, found: str) -> str:
    pairs = enumerate(zip(expected, found, strict=False))
    place = next((index for index, (a, b) in pairs if a != b), min(len(expected), len(found)))
    window = slice(max(place - 20, 0), place + 40)
    return f"{found[window]!r}, not {expected[window]!r}"


def compare(files: list[Path]) -> Iterator[list[object]]:
    folder = support.save_model(WORK / "templates")
    tokenizer = support.small_tokenizer()
    tokenizer.bos_token = tokenizer.eos_token
    tokenizer.save_pretrained(folder)
    cases = [{"add_generation_prompt": True} | case for case in CONVERSATIONS.values()]
    compared = 0
    for file in files:
        template = file.read_text(encoding="utf-8")
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        command = [support.programs()["tokens"], folder]
        ours = json.loads(subprocess.check_output(command, input=json.dumps(cases), text=True))
        for name, case, found in zip(CONVERSATIONS, cases, ours, strict=True):
            expected = theirs(tokenizer, template, case)
            if expected is None:
                continue
            compared += 1
            if "error" in found:
                yield [file.stem, name, "FAILED: " + found["error"].split(": ", 1)[1]]
            elif found["text"] != expected and found["text"] == html.unescape(expected):
                yield [file.stem, name, "differs: transformers escapes HTML beside a safe string"]
            elif found["text"] != expected:
                yield [file.stem, name, "FAILED: " + first_difference(expected, found["text"])]
    yield [f"{len(files)} templates", f"{compared} compared", "all others are the same"]


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("folder", type=Path, help="a folder of .jinja files")
    files = sorted(parser.parse_args().folder.glob("*.jinja"))
    if not files:
        parser.error("the folder has no .jinja file")
    sys.exit("FAILED" in print_table(["Template", "Conversation", "Verdict"], compare(files)))


if __name__ == "__main__":
    main()
