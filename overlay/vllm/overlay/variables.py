# SPDX-License-Identifier: Apache-2.0
"""Declare an environment variable of a fast path."""

import os
from collections.abc import Callable
from dataclasses import dataclass

_ON, _OFF = ("on", "true", "yes"), ("off", "false", "no")
_SYNONYMS = dict.fromkeys(_ON, "auto") | dict.fromkeys(_OFF, "off")


@dataclass(frozen=True, kw_only=True)
class Variable:
    name: str
    # Returns the value. For text that it cannot parse, it raises a ValueError.
    read: Callable[[], object]
    # Whether graphs that torch.compile cached under another value must not be reused.
    affects_compile_cache: bool
    # Whether a Ray driver passes it on, and ranks that differ in it refuse to start.
    ranks_must_agree: bool
    # If the variable names a directory, then `read` gives a digest of its contents.
    # The digest counts for the cache and between ranks, and the location does not.
    is_directory: bool = False

    def registrations(self) -> dict[str, Callable[[], object]]:
        """Its entries in `vllm.envs`, each of which is part of the compile cache key.

        A variable with no entry would fail `--fail-on-environ-validation`.
        """
        read = self.read if self.affects_compile_cache else lambda: None
        if self.is_directory:
            return {self.name: lambda: None, f"{self.name}_DIGEST": read}
        return {self.name: read}

    def describe(self) -> str:
        """The value as text that is equal on ranks that agree, however it was typed."""
        value = self.read()
        if self.is_directory:
            return f"files with the digest {value}"
        return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def parsed(
    name: str,
    default: str,
    parse: Callable[[str], object | None],
    fix: str,
    **uses: bool,
) -> Variable:
    """`parse` returns None for text that it rejects, and `fix` says what to give."""

    def read() -> object:
        text = os.environ.get(name, "").strip().lower() or default
        if (value := parse(text)) is None and text in _SYNONYMS:
            value = parse(_SYNONYMS[text])
        if value is None:
            raise ValueError(f"{name} is {os.environ[name]!r}. {fix}.")
        return value

    # Report a typo at import, not minutes later when the weights have loaded.
    read()
    return Variable(name=name, read=read, **uses)


def choice(name: str, choices: tuple[str, ...], **uses: bool) -> Variable:
    """The default is the first choice."""
    known = dict(zip(choices, choices, strict=True))
    if "1" in choices:
        known |= dict.fromkeys(_ON, "1") | dict.fromkeys(_OFF, "0")
    return parsed(
        name, choices[0], known.get, f"Use one of {', '.join(choices)}", **uses
    )


def whole_number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None
