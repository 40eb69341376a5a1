# SPDX-License-Identifier: Apache-2.0
"""Keep what a first start has measured in vLLM's cache, and share it among ranks."""

import gc
import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch

import vllm.envs as envs
from vllm.distributed import get_tp_group
from vllm.overlay.files import write_file
from vllm.overlay.timing import DISTURBED, Stopwatch

_Result = TypeVar("_Result")


def path_for(name: str, settings: object, *sources: Path) -> Path:
    """Another card, version or source file in these directories gives another name."""
    versions = [version(each) for each in ("vllm", "torch", "triton")]
    key = settings, torch.cuda.get_device_name(), versions
    digest = hashlib.sha256(repr(key).encode())
    for directory in sources:
        for source in sorted([*directory.glob("*.py"), *directory.glob("*.cuh")]):
            digest.update(source.read_bytes())
    return Path(
        envs.VLLM_CACHE_ROOT, "overlay", f"{name}-{digest.hexdigest()[:16]}.json"
    )


def load(path: Path, parse: Callable[[Any], _Result]) -> _Result | None:
    """None if the file is missing or damaged. It is then measured again."""
    try:
        return parse(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError, LookupError, OverflowError, RecursionError):
        return None


def save(path: Path, result: object, stopwatch: Stopwatch) -> str:
    """Say how it went, for the log."""
    if stopwatch.is_disturbed:
        return f"not saved ({DISTURBED})"
    try:
        write_file(path, json.dumps(result, indent=2).encode())
    except OSError as error:
        return f"not saved ({error}). Set VLLM_CACHE_ROOT to keep it"
    return f"saved in {path}"


@contextmanager
def outside_memory_peak() -> Iterator[None]:
    """Or vLLM would withhold a trial's scratch memory from the KV cache for good."""
    try:
        from vllm.utils.mem_utils import active_peak_tracker

        tracker = active_peak_tracker.get()
    except ImportError:  # An older release sizes the cache before any trial.
        tracker = None
    before = tracker.allocated_peak() if tracker else 0
    yield
    if tracker:
        gc.collect()
        tracker.exclude_since(before)


def of_all_ranks(own: _Result) -> list[_Result]:
    """Every rank of the tensor-parallel group has to call this, whatever it found."""
    try:
        group = get_tp_group()
    except AssertionError:  # There is no group, as in vLLM's own tests of the worker.
        return [own]
    ranks = [own] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(ranks, own, group.cpu_group)
    return ranks


def on_any_rank(reason: str | None) -> str | None:
    """This rank's reason to run stock, or else another's. All ranks call this."""
    theirs = next(filter(None, of_all_ranks(reason)), None)
    return reason or (theirs and f"on another rank, {theirs}")
