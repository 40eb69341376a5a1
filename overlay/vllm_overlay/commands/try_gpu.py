# SPDX-License-Identifier: Apache-2.0
"""`vllm-overlay try-gpu`: check and measure this GPU, for a report to the project."""

import getpass
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from vllm_overlay import __version__
from vllm_overlay.core import launch
from vllm_overlay.core.install import Install
from vllm_overlay.core.merge import current_merge
from vllm_overlay.core.output import announce
from vllm_overlay.harness.absent.cards import Card, local_card
from vllm_overlay.harness.gpu import require_gpu

COMMAND = (sys.executable, "-m", "vllm_overlay")
_ERROR_LINES = 20
# gpt-oss-20b, the smallest built-in model, takes 17 GiB.
_SERVES_FROM_GIB = 20
# As for the docs' figures. The benchmark's own warm-up compiles what it needs.
_NO_WARM_UP = '{"enable_jit_warmup":false,"enable_flashinfer_autotune":false}'


def try_gpu(minutes: int) -> int:
    current_merge()  # Report a broken patch set before anything runs.
    require_gpu()
    card = local_card()
    assert card
    print(_describe(card), flush=True)
    deadline, has_failed = time.monotonic() + 60 * minutes, False
    steps = list(_steps(card))
    for step in steps:
        announce(f"Running {step}")
        # A slow step leaves time for the others.
        share = 1 if step == steps[-1] else 0.5
        verdict, text = _run(shlex.split(step), share * (deadline - time.monotonic()))
        has_failed |= verdict == "failed"
        shown = textwrap.indent(without_private_names(text), "    ")
        print(f"\n`vllm-overlay {step}`: {verdict}\n\n{shown}".rstrip(), flush=True)
    return has_failed


def _describe(card: Card) -> str:
    architecture = card.amd_architecture or f"sm_{card.capability}"
    return (
        f"### {card.name}\n\n{architecture}, {card.processors} SMs, {card.memory_gib} "
        f"GiB. vllm-overlay {__version__}, vLLM {Install.find().version()}, torch "
        f"{version('torch')}. Weights are random."
    )


def _steps(card: Card) -> Iterator[str]:
    """The slowest come last."""
    if card.amd_architecture:
        yield from ("bench rocm", "check")
        return
    yield "bench linear --model qwen3-30b-int4"
    yield "bench moe-block --model qwen3-30b-int4 --m 1 4 16"
    if card.capability in (100, 103):
        yield "bench planner"
    yield "check --quick"
    if card.memory_gib >= _SERVES_FROM_GIB:
        yield (
            "bench serve gpt-oss-20b --batch 1 --input-tokens 896 --output-tokens 256 "
            f"-- --kernel-config '{_NO_WARM_UP}'"
        )


def _run(words: list[str], seconds: float) -> tuple[str, str]:
    """The verdict, and what to show of the output."""
    late = "out of time. Give more --minutes"
    if seconds <= 0:
        return late, ""
    with subprocess.Popen(
        [*COMMAND, *words],
        env=launch.environment(VLLM_OVERLAY_OTHER_GPUS="1"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        errors="replace",
        process_group=0,
    ) as process:
        try:
            output, errors = process.communicate(timeout=seconds)
        except subprocess.TimeoutExpired as expired:
            so_far = (
                (each or b"").decode(errors="replace")
                for each in (expired.stdout, expired.stderr)
            )
            return late, _with_last_errors(*so_far)
        finally:
            # A benchmark then stops its servers, which have groups of their own.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
    if process.returncode:
        return "failed", _with_last_errors(output, errors)
    return "done", output


def _with_last_errors(output: str, errors: str) -> str:
    return "\n".join([output, *errors.splitlines()[-_ERROR_LINES:]])


def without_private_names(text: str) -> str:
    """A path keeps its last part. The names of the user and the machine go."""
    for directory in (Path.cwd(), Path(sys.prefix), Path.home()):
        if directory.name:  # These may have spaces in them.
            text = text.replace(str(directory), "/...")
    text = re.sub(r"(?<![\w.])(?:/[^/\s]+)+/", ".../", text)
    names = map(re.escape, (getpass.getuser(), socket.gethostname()))
    return re.sub(rf"(?<![\w-])({'|'.join(names)})(?![\w-])", "...", text)
