# SPDX-License-Identifier: Apache-2.0
"""What users send: a built-in workload, given lengths, or the lines of a file."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_overlay.core.errors import OverlayError
from vllm_overlay.core.text import split_lines, text_of


@dataclass(frozen=True)
class Request:
    # Token ids, text, or a chat's messages.
    prompt: list[int] | str | list[dict[str, Any]]
    output_tokens: int

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt[0], dict)


@dataclass(frozen=True)
class Lengths:
    """Random tokens, after a prefix that all requests share."""

    name: str
    input_tokens: int
    output_tokens: int
    cached_tokens: int = 0
    # Input and output vary evenly by this share, up and down.
    spread: float = 0

    @property
    def longest_uncached(self) -> int:
        return self._range(self.input_tokens)[-1] + self._range(self.output_tokens)[-1]

    def prefix(self, vocabulary: int) -> list[int]:
        return random.Random("prefix").choices(range(vocabulary), k=self.cached_tokens)

    def requests(self, count: int, vocabulary: int) -> list[Request]:
        generator, prefix, requests = random.Random(0), self.prefix(vocabulary), []
        for _ in range(count):
            new = generator.choice(self._range(self.input_tokens))
            output = generator.choice(self._range(self.output_tokens))
            prompt = prefix + generator.choices(range(vocabulary), k=new)
            requests.append(Request(prompt, output))
        return requests

    def _range(self, mean: int) -> range:
        most = int(mean * self.spread)
        return range(mean - most, mean + most + 1)


CHAT = Lengths("chat", 1500, 300, spread=0.5)
WORKLOADS = {each.name: each for each in (CHAT, Lengths("agent", 300, 150, 8000))}


@dataclass(frozen=True)
class Dataset:
    name: str
    lines: list[Request]

    @classmethod
    def read(cls, path: Path, output_tokens: int | None) -> "Dataset":
        requests: list[Request] = []
        for number, line in enumerate(split_lines(text_of(path.read_bytes())), 1):
            if not line.strip():
                continue
            try:
                request = _parse(line, output_tokens)
                if requests and request.is_chat != requests[0].is_chat:
                    raise ValueError("the file has both prompts and messages")
            except ValueError as error:
                raise OverlayError(
                    f"{path}, line {number}: {error}. Write UTF-8, with one object a "
                    'line, such as {"prompt": "Hello", "output_tokens": 100}.'
                ) from None
            requests.append(request)
        if not requests:
            raise OverlayError(f"{path} is empty. Write one request on each line.")
        return cls(path.name, requests)

    def prefix(self, vocabulary: int) -> list[int]:
        return []

    def requests(self, count: int, vocabulary: int) -> list[Request]:
        """None comes twice, since it would be served from the prefix cache."""
        return self.lines[:count]


Workload = Lengths | Dataset


def _parse(line: str, output_tokens: int | None) -> Request:
    fields = json.loads(line.encode())
    if not isinstance(fields, dict):
        raise ValueError("it is not an object")
    prompt: Any = fields.get("messages", fields.get("prompt"))
    kinds = set(map(type, prompt)) if isinstance(prompt, list | str) else set()
    if "messages" in fields:
        if kinds != {dict}:
            raise ValueError("`messages` is not a list of objects")
    elif kinds != {str if isinstance(prompt, str) else int}:
        raise ValueError("it has no `messages`, and no `prompt` of text or token ids")
    tokens = output_tokens or fields.get("output_tokens", CHAT.output_tokens)
    if type(tokens) is not int or tokens < 1:
        raise ValueError("`output_tokens` is not a whole number above 0")
    return Request(prompt, tokens)


def choose(
    names: list[str] | None,
    dataset: Path | None,
    input_tokens: int | None,
    output_tokens: int | None,
    cached_tokens: int | None,
) -> list[Workload]:
    lengths = input_tokens or cached_tokens or (output_tokens and not dataset)
    if sum(map(bool, (names, dataset, lengths))) > 1:
        raise OverlayError(
            "--workload, --dataset and lengths each say what to send. Give one of them."
        )
    if dataset:
        return [Dataset.read(dataset, output_tokens)]
    if lengths:
        new, out = (
            input_tokens or CHAT.input_tokens,
            output_tokens or CHAT.output_tokens,
        )
        name = (f"{cached_tokens} cached, " if cached_tokens else "") + f"{new} in"
        return [Lengths(f"{name}, {out} out", new, out, cached_tokens or 0)]
    if unknown := set(names or ()) - WORKLOADS.keys():
        raise OverlayError(
            f"there is no workload {min(unknown)!r}. Use {' or '.join(WORKLOADS)}."
        )
    return [WORKLOADS[name] for name in dict.fromkeys(names or WORKLOADS)]
