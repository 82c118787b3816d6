"""The native decoder, which needs no torch."""

import json
import operator
import os
import random
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, overload

from halfbyte import _native

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Messages
CACHE_BITS = (4, 8, 16)


class Answer(str):
    """The text of an answer. `finish` is "stop", "max_tokens" or "context"."""

    finish: str
    tokens: int


class Score(float):
    """A continuation's log-probability. `is_greedy` says whether each token was the likeliest."""

    tokens: int
    is_greedy: bool


class NativePrompt(NamedTuple):
    text: str
    is_chat: bool


class Options(TypedDict):
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int
    stop: list[str]
    batch_size: int


class Engine:
    """A model on halfbyte's own decoder, as `halfbyte run` loads it.

    A prompt that is a string is continued as it is. One that is a list of messages goes through
    the chat template. Threads may share an engine.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        format: str | None = None,
        kv: int | tuple[int, int] = (8, 4),
        *,
        speculate: str | os.PathLike[str] = "lookup",
        batch_size: int = 8,
        revision: str | None = None,
        threads: int | None = None,
    ) -> None:
        bits = tuple(kv) if isinstance(kv, tuple | list) else (kv, kv)
        if len(bits) != 2 or any(half not in CACHE_BITS for half in bits):
            raise ValueError(f"kv is {kv!r}, but must be 4, 8 or 16, or a pair of those")
        self._batch_size = _whole("batch_size", batch_size, least=1)
        loading = {
            "model": os.fspath(model),
            "revision": revision,
            "format": None if format is None else str(format).lower(),
            "kv": tuple(map(int, bits)),
            "speculate": os.fspath(speculate),
            "threads": None if threads is None else _whole("threads", threads, least=1),
        }
        self._native = _native.Engine(loading)
        for notice in self._native.notices:
            warnings.warn(notice, stacklevel=2)

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer can have together."""
        return self._native.context

    @overload
    def generate(self, prompts: str | Messages, **options: Any) -> Answer: ...
    @overload
    def generate(self, prompts: Iterable[Prompt], **options: Any) -> list[Answer]: ...
    def generate(self, prompts: Prompt | Iterable[Prompt], **options: Any) -> Answer | list[Answer]:
        """The answer to one prompt, or those to several, which are decoded together.

        The options are `max_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `seed` and `stop`.
        Those that are not given are the model's own. Each prompt's seed is one above the last's.
        """
        listed, is_single = _list_prompts(prompts)
        steps = self._native.start(listed, self._options(**options))
        pieces: list[list[str]] = [[] for _ in listed]
        answers: list[Answer] = [Answer()] * len(listed)
        while (step := steps.step()) is not None:
            for index, text, ending in step:
                pieces[index].append(text)
                if ending:
                    answers[index] = answer = Answer("".join(pieces[index]))
                    answer.finish, answer.tokens = ending
        return answers[0] if is_single else answers

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """The pieces of an answer as they come. It takes the options of `generate`."""
        steps = self._native.start([_to_native(prompt)], self._options(**options))
        return (text for step in iter(steps.step, None) for _, text, _ in step if text)

    @overload
    def score(self, prompts: Prompt, continuations: str) -> Score: ...  # type: ignore[overload-overlap]
    @overload
    def score(
        self, prompts: Prompt | Iterable[Prompt], continuations: Iterable[str]
    ) -> list[Score]: ...
    def score(
        self, prompts: Prompt | Iterable[Prompt], continuations: str | Iterable[str]
    ) -> Score | list[Score]:
        """The log-probability of each continuation after its prompt, or after the only one.

        What the prompts of neighbours share is read once.
        """
        listed, is_single = _list_prompts(prompts)
        texts = [continuations] if isinstance(continuations, str) else list(continuations)
        if is_single:
            listed *= len(texts)
        if len(listed) != len(texts) or not all(isinstance(text, str) for text in texts):
            raise ValueError(f"continuations must be {len(listed)} strings, one for each prompt")
        scores = []
        for value, tokens, is_greedy in self._native.score(list(zip(listed, texts, strict=True))):
            scores.append(score := Score(value))
            score.tokens, score.is_greedy = tokens, is_greedy
        return scores[0] if is_single and isinstance(continuations, str) else scores

    def _options(
        self,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        seed: int | None = None,
        stop: str | Iterable[str] | None = None,
    ) -> Options:
        stops = [stop] if isinstance(stop, str) else list(stop or [])
        if not all(isinstance(text, str) for text in stops):
            raise ValueError(f"stop is {stop!r}, but must be a string or a list of strings")
        if temperature == 0 and (top_k, top_p, min_p) != (None, None, None):
            raise ValueError("top_k, top_p and min_p have no effect at temperature 0; drop them")
        return Options(
            max_tokens=None if max_tokens is None else _whole("max_tokens", max_tokens, least=1),
            temperature=_number("temperature", temperature),
            top_k=None if top_k is None else _whole("top_k", top_k),
            top_p=_number("top_p", top_p),
            min_p=_number("min_p", min_p),
            seed=random.getrandbits(64) if seed is None else _whole("seed", seed),
            stop=stops,
            batch_size=self._batch_size,
        )


def _list_prompts(prompts: Any) -> tuple[list[NativePrompt], bool]:
    """Also says whether there was one prompt, and no list of them."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [_to_native(prompts)], True
    items = list(prompts)
    if items and isinstance(items[0], Mapping):
        return [_to_native(items)], True
    return [_to_native(item, index) for index, item in enumerate(items)], False


def _to_native(prompt: Any, index: int = 0) -> NativePrompt:
    try:
        if isinstance(prompt, str):
            text = prompt
        elif isinstance(prompt, Sequence) and all(isinstance(turn, Mapping) for turn in prompt):
            text = json.dumps([dict(turn) for turn in prompt], ensure_ascii=False)
        else:
            raise TypeError(f"it must be a string or a list of messages, not {prompt!r:.60}")
        # Lone surrogates are no text.
        text.encode()
    except (TypeError, UnicodeError) as error:
        raise ValueError(f"prompt {index}: {error}") from None
    return NativePrompt(text, is_chat=not isinstance(prompt, str))


def _whole(name: str, value: Any, least: int = 0) -> int:
    is_whole = hasattr(value, "__index__") and not isinstance(value, bool)
    if not is_whole or not least <= operator.index(value) < 2**64:
        raise ValueError(f"{name} is {value!r}, but must be a whole number from {least} up")
    return operator.index(value)


def _number(name: str, value: Any) -> float | None:
    if value is not None and not hasattr(value, "__float__"):
        raise ValueError(f"{name} is {value!r}, but must be a number")
    return None if value is None else float(value)
