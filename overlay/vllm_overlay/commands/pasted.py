# SPDX-License-Identifier: Apache-2.0
"""Read a `vllm serve` command as people paste it, and write one that measures it."""

import argparse
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import PurePath

from vllm_overlay.core.errors import OverlayError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# What may stand before the command, besides assignments.
_SHELL = ("--", "$", "&&", "env", "export")
# These are secret, or the benchmark sets its own.
_NOT_MEASURED = ("api-key", "hf-token", "host", "port", "uds")


def unpack(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """`explain`'s words in the form MODEL ... -- OPTIONS, and the command's variables.

    The command is several words, or one in quotes. Words with none stay as they are.
    """
    flat = [each for word in words for each in _split(word)]
    pairs = [(PurePath(word).name, after) for word, after in pairwise(flat)]
    if ("vllm", "serve") not in pairs:
        return list(words), {}
    start = pairs.index(("vllm", "serve"))
    own, variables = [], {}
    for word in flat[:start]:
        if assignment := _ASSIGNMENT.fullmatch(word):
            if word.startswith(("VLLM_", "HF_")):
                variables[assignment[1]] = assignment[2]
        elif word not in _SHELL:
            own.append(word)
    parser = argparse.ArgumentParser(
        "vllm-overlay explain", add_help=False, allow_abbrev=False
    )
    parser.add_argument("--model")
    parser.add_argument("--gpu")
    parser.add_argument("--json", action="store_true")
    found, options = parser.parse_known_args(flat[start + 2 :])
    model = found.model
    if options and not options[0].startswith("-"):
        model = options.pop(0)
    if not model:
        raise OverlayError(
            "the command names no model. Put it right after `vllm serve`."
        )
    own += [f"--gpu={found.gpu}"] * bool(found.gpu) + ["--json"] * found.json
    return [model, *own, "--", *options], variables


def _split(word: str) -> list[str]:
    if not re.search(r"\bvllm[\s\\]+serve\s", word):
        return [word]
    text = re.sub(r"(?m)^\s*#.*$", "", word)
    try:
        return shlex.split(re.sub(r"\\[ \t\r]*(\n|\Z)", " ", text))
    except ValueError as error:
        raise OverlayError(
            f"the command does not split into words ({error}). Paste it after "
            "`vllm-overlay explain` with no quotes around it."
        ) from None


def bench_command(
    model: str, options: Sequence[str], variables: Mapping[str, str]
) -> str:
    parser = argparse.ArgumentParser(add_help=False)
    for name in _NOT_MEASURED:
        parser.add_argument(*{f"--{name}", f"--{name.replace('-', '_')}"}, nargs="*")
    kept = parser.parse_known_args(options)[1]
    settings = [
        f"{name}={shlex.quote(value)}"
        for name, value in variables.items()
        if not name.endswith(("_KEY", "_TOKEN"))
    ]
    words = ["vllm-overlay", "bench", "serve", model, "--workload", "chat"]
    return " ".join([*settings, shlex.join([*words, "--", *kept] if kept else words)])
